"""What the commands share: options, exit codes and safe output."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from rich.console import Console

from seawall._config.values import parse_duration
from seawall._content.quoting import printable

DEFAULT_CONFIG = Path("seawall.toml")

config_option: Callable[[Any], Any] = click.option(
    "--config",
    type=click.Path(path_type=Path),
    default=DEFAULT_CONFIG,
    show_default=True,
    metavar="FILE",
    help="The configuration file.",
)
json_option: Callable[[Any], Any] = click.option(
    "--json", "as_json", is_flag=True, help="Print JSON instead of text."
)


class UsageProblem(click.ClickException):
    """Bad usage or config: one message and exit status 2."""

    exit_code = 2

    def format_message(self) -> str:
        return "\n".join(map(printable, self.message.split("\n")))


def duration(value: object) -> float:
    """A Click type for seconds, or text with a unit."""
    return parse_duration(value)


def was_given(option: str) -> bool:
    """Whether the user gave one of the running command's options, even with its default value."""
    return click.get_current_context().get_parameter_source(option) is not ParameterSource.DEFAULT


def check_report_path(path: Path, *inputs: Path | None) -> None:
    """Before the work that the report is of, which may take minutes."""
    if not path.absolute().parent.is_dir():
        raise UsageProblem(f"cannot write {path}: there is no such folder")
    for own in map(Path.expanduser, filter(None, inputs)):
        is_linked = path.exists() and own.exists() and path.samefile(own)
        if is_linked or path.resolve() == own.resolve():
            raise UsageProblem(f"{path} is an input, which the report would overwrite")


def write_report(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageProblem(f"cannot write {path}: {error.strerror}") from None


def write_new(path: Path, text: str, *, mode: int = 0o666) -> None:
    """Writes a file that does not exist yet. The umask applies to `mode`."""
    try:
        with open(path, "x", encoding="utf-8", opener=partial(os.open, mode=mode)) as stream:
            stream.write(text)
    except FileExistsError:
        raise UsageProblem(f"{path} exists already; move it, or name another file") from None
    except OSError as error:
        raise UsageProblem(f"cannot write {path}: {error.strerror}") from None


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))


def console(piped_width: int | None = None) -> Console:
    """Markup is off, so a name such as "[red]" stays text. Pass peers' text through `printable`.

    A table that is piped, as to a CI log, can scroll sideways: give it a `piped_width`.
    """
    out = Console(markup=False, highlight=False, emoji=False)
    if piped_width is not None and not out.is_terminal:
        out.width = piped_width
    return out
