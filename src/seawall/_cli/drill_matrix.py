"""The table in which both kinds of drill show their rounds."""

from collections.abc import Iterable, Mapping, Sequence

from rich.table import Table
from rich.text import Text

from seawall._content.quoting import printable

PIPED_WIDTH = 200


def matrix(
    header: Iterable[str], rows: Iterable[Sequence[str]], styles: Mapping[str, str], otherwise: str
) -> Table:
    """Each row begins with what was broken, which is shown once, and ends with its verdict."""
    table, previous = Table(box=None, pad_edge=False), None
    for name in header:
        table.add_column(name, overflow="fold")
    for name, *cells, verdict in rows:
        toned = Text(printable(verdict), styles.get(verdict, otherwise))
        table.add_row("" if name == previous else printable(name), *map(printable, cells), toned)
        previous = name
    return table
