"""`seawall drill`: the game day as a command."""

import asyncio
import logging
from functools import partial
from pathlib import Path

import click
from pydantic import TypeAdapter, ValidationError
from rich.table import Table
from rich.text import Text

from seawall._cli.common import (
    UsageProblem,
    config_option,
    console,
    duration,
    json_option,
    print_json,
)
from seawall._config.problems import nearest
from seawall._config.reader import load_config
from seawall._config.values import Url
from seawall._content.quoting import printable
from seawall._drill.gameday import drill, reports
from seawall._drill.gameday.judging import BREACH, INCONCLUSIVE, PASSED, Finding
from seawall._drill.gameday.script import load_script
from seawall._sim.faults import Kind

_FILE = click.Path(path_type=Path, dir_okay=False)
_STYLES = {BREACH: "red", INCONCLUSIVE: "red", "warning": "yellow"}


def _url(value: str) -> str:
    try:
        url = TypeAdapter(Url).validate_python(value if "://" in value else f"http://{value}")
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    if not url.startswith(("http://", "https://")):
        raise ValueError("expected an http:// or https:// URL")
    return url


@click.command("drill")
@click.argument("file", type=_FILE, required=False)
@config_option
@click.option("--only", multiple=True, metavar="NAME", help="Strike this dependency alone.")
@click.option(
    "--fault",
    "kinds",
    multiple=True,
    type=click.Choice([kind.value for kind in drill.FAULTS], case_sensitive=False),
    help="Inject this fault alone. Like --only, it may be repeated.",
)
@click.option("--duration", "seconds", type=duration, help="Of each round.  [default: 10s]")
@click.option("--gateway", type=_url, metavar="URL", help="A gateway started with --allow-chaos.")
@click.option("--admin", type=_url, metavar="URL", help="That gateway's admin port.")
@click.option("--junit", type=_FILE, help="Write a JUnit report here.")
@click.option("--html", type=_FILE, help="Write an HTML report here.")
@json_option
@click.pass_context
def command(
    context: click.Context,
    file: Path | None,
    config: Path,
    only: tuple[str, ...],
    kinds: tuple[str, ...],
    seconds: float | None,
    gateway: str | None,
    admin: str | None,
    junit: Path | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Break one dependency at a time under load, and check that the others do not notice.

    FILE holds sample requests. Without --gateway the backends are stand-ins on virtual time, and
    nothing is contacted. Exit status: 0 passed, 1 a breach or inconclusive, 2 bad usage or config.
    """
    if (gateway is None) != (admin is None):
        raise UsageProblem("--gateway and --admin go together")
    for target in filter(None, (junit, html)):
        if not target.absolute().parent.is_dir():
            raise UsageProblem(f"{target}: there is no such folder")
        if target.resolve() in (config.resolve(), file and file.resolve()):
            raise UsageProblem(f"{target} is an input: write the report elsewhere")
    script = load_script(load_config(config), file, seconds)
    if gateway is not None and not (script := script.only_described()).samples:
        raise UsageProblem("a drill on a gateway needs a FILE with [[sample]] requests")
    for name in only:
        if name not in script.samples:
            raise UsageProblem(f"the drill has no {name!r}{nearest(name, script.samples)}")
    victims = list(dict.fromkeys(only or script.samples))
    faults = list(dict.fromkeys(map(Kind, kinds))) or drill.FAULTS

    log = logging.getLogger("seawall")  # Every round trips breakers, on purpose.
    context.call_on_close(partial(log.setLevel, log.level))
    log.setLevel(logging.CRITICAL)
    if gateway is None or admin is None:
        done = drill.on_stand_ins(script, victims, faults, lambda _: None)
    else:
        done = asyncio.run(drill.on_gateway(script, victims, faults, _tell, (gateway, admin)))
        drill.add_controls(done, script)

    if as_json:
        print_json(reports.as_json(done))
    else:
        _print(done)
    for path, render in ((junit, reports.as_junit), (html, reports.as_html)):
        try:
            if path is not None:
                path.write_text(render(done), encoding="utf-8")
        except OSError as error:
            raise UsageProblem(f"cannot write {path}: {error.strerror}") from None
    context.exit(0 if done.verdict == PASSED else 1)


def _tell(finding: Finding) -> None:
    """A drill in real time takes minutes."""
    where = f"{finding.dependency}, " if finding.dependency else ""
    click.echo(printable(f"{where}{finding.fault}: {finding.verdict}"), err=True)


def _print(done: drill.Drill) -> None:
    out, table, previous = console(), Table(box=None, pad_edge=False), None
    if not out.is_terminal:
        out.width = 200  # A CI log scrolls sideways.
    for name in reports.HEADER:
        table.add_column(name, overflow="fold")
    for name, *cells, verdict in reports.rows(done, 2 if out.is_terminal else 5):
        toned = Text(verdict, _STYLES.get(verdict, "green"))
        table.add_row("" if name == previous else name, *map(printable, cells), toned)
        previous = name
    out.print(printable(f"On {done.ground}."), soft_wrap=True)
    if table.rows:
        out.print(table)
    for kind, text in reports.remarks(done):
        out.print(printable(f"{kind}: {text}"), style=_STYLES[kind], soft_wrap=True)
    out.print(reports.summary(done), style="bold", soft_wrap=True)
