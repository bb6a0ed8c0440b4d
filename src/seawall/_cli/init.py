"""`seawall init`: write a commented configuration to start from."""

from importlib.resources import files
from pathlib import Path

import click

from seawall._cli.common import UsageProblem, config_option


@click.command("init")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@config_option
def command(file: Path | None, config: Path) -> None:
    """Write a commented configuration file. An existing one is never overwritten."""
    path = file or config
    text = files("seawall._cli").joinpath("starter.toml").read_text(encoding="utf-8")
    try:
        with path.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except FileExistsError:
        raise UsageProblem(f"{path} exists already; move it, or name another file") from None
    except OSError as error:
        raise UsageProblem(f"cannot write {path}: {error.strerror}") from None
    click.echo(f"Wrote {path}. Edit it, then run: seawall check {path}")
