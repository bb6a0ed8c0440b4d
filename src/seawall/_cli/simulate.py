"""`seawall simulate`: the user's config under a scenario, on virtual time."""

from pathlib import Path

import click
from rich import box
from rich.table import Table

from seawall._cli.common import UsageProblem, config_option, console, json_option, print_json
from seawall._config.reader import load_config
from seawall._content.quoting import printable
from seawall._drill import simulation_report as shown
from seawall._sim.scenario import load_scenario
from seawall._sim.simulation import Overloaded, simulate
from seawall._sim.summary import summarise

#: In a pipe or a file nothing is wrapped, so the output is the same in any terminal.
_UNWRAPPED = 1000


@click.command()
@click.argument("scenario", type=click.Path(path_type=Path))
@click.option("--seed", type=click.IntRange(min=0), help="In place of the scenario's own.")
@click.option(
    "--html",
    type=click.Path(path_type=Path, dir_okay=False),
    metavar="FILE",
    help="Also write a report with plots over time.",
)
@config_option
@json_option
def command(
    scenario: Path, seed: int | None, html: Path | None, config: Path, as_json: bool
) -> None:
    """Run your config against simulated traffic and faults.

    SCENARIO is a TOML file of arrival rates, latencies and timed faults. The real engine runs on
    virtual time, and nothing is sent anywhere. The same seed gives the same output.
    """
    settings = load_config(config)
    plan = load_scenario(scenario, settings)
    if html is not None:
        _check_target(html, scenario, config)
    try:
        summary = summarise(simulate(settings, plan, seed))
    except Overloaded as error:
        raise UsageProblem(f"{scenario}: {error}; lower a `rate` or a `timeout`") from None
    if as_json:
        print_json(summary)
    else:
        _print(summary)
    if html is not None:
        try:
            html.write_text(shown.page(summary, f"Simulation of {scenario.name}"), "utf-8")
        except OSError as error:
            raise UsageProblem(f"{html}: cannot be written: {error.strerror}") from None
        click.echo(f"Wrote {printable(str(html))}", err=True)


def _check_target(html: Path, *inputs: Path) -> None:
    if not html.absolute().parent.is_dir():
        raise UsageProblem(f"{html}: cannot be written: there is no such folder")
    if html.exists() and any(html.samefile(file.expanduser()) for file in inputs):
        raise UsageProblem(f"{html}: the report would overwrite this input")


def _print(summary: shown.Summary) -> None:
    out = console()
    if not out.is_terminal:
        out.width = _UNWRAPPED
    out.print(shown.subtitle(summary))
    for each in shown.tables(summary):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, name in enumerate(each.header):
            number = index in each.numbers
            table.add_column(name, justify="right" if number else "left", overflow="fold")
        for row in each.rows:
            table.add_row(*map(printable, row))
        out.print(f"\n{each.title}", style="bold")
        out.print(table)
    for note in summary["not_simulated"]:
        out.print(printable(note))
