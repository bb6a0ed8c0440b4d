"""`seawall simulate`: the user's config under a scenario or recorded traffic, on virtual time."""

import math
import re
import time
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import click
from rich import box
from rich.table import Table

from seawall._cli.common import (
    UsageProblem,
    check_report_path,
    config_option,
    console,
    json_option,
    print_json,
    write_report,
)
from seawall._config.reader import load_config, read_toml
from seawall._config.root import Config
from seawall._config.values import parse_duration
from seawall._content.quoting import printable
from seawall._drill import simulation_report as shown
from seawall._sim.replay import what_if
from seawall._sim.replay.player import Profile
from seawall._sim.replay.recording import load_recording
from seawall._sim.scenario import parse_scenario, with_names
from seawall._sim.simulation import Overloaded, simulate
from seawall._sim.summary import compared, not_compared, summarise

#: In a pipe or a file nothing is wrapped, so the output is the same in any terminal.
_UNWRAPPED = 1000
_TAKES_A_WHILE = 20_000
_PATH = click.Path(path_type=Path)
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY = re.compile(r"(last )?([a-z]{3,9})(?:,? (?:at )?(\d\d?):(\d\d)(?::(\d\d))?)?")


def moment(text: str) -> float:
    """A Click type for a date and time, local unless it names a zone, or for so long ago."""
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromisoformat(text.strip()).timestamp()
    with suppress(ValueError):
        return time.time() - parse_duration(text.strip().removesuffix("ago"))
    with suppress(ValueError):
        return _on_a_day(" ".join(text.lower().split()), datetime.now()).timestamp()
    raise ValueError(
        'expected a time such as "2026-03-17 09:30" or "tuesday 09:30", or how long ago, as "2h"'
    )


def _on_a_day(text: str, today: datetime) -> datetime:
    """A weekday is the latest one, which may be today unless it is called "last"."""
    if not (found := _DAY.fullmatch(text)):
        raise ValueError
    last, day, *clock = found.groups("")
    if day in ("today", "yesterday"):
        back = int(day == "yesterday")
    else:
        weekday = [name.startswith(day) for name in _WEEKDAYS].index(True)
        back = (today.weekday() - weekday) % 7 or (7 if last else 0)
    hour, minute, second = (int(part or 0) for part in clock)
    return today.replace(hour=hour, minute=minute, second=second, microsecond=0) - timedelta(back)


@click.command()
@click.argument("scenario", type=_PATH, required=False)
@click.option("--replay", type=_PATH, metavar="FOLDER", help="Replay the traffic recorded there.")
@click.option("--from", "start", type=moment, metavar="TIME", help="The start of the replay.")
@click.option("--until", type=moment, metavar="TIME", help="The end of the replay.")
@click.option(
    "--with",
    "others",
    type=_PATH,
    multiple=True,
    metavar="FILE",
    help="Another config, to show side by side. May be repeated.",
)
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
    scenario: Path | None,
    replay: Path | None,
    start: float | None,
    until: float | None,
    others: tuple[Path, ...],
    seed: int | None,
    html: Path | None,
    config: Path,
    as_json: bool,
) -> None:
    """Run your config against simulated or recorded traffic, and faults.

    SCENARIO is a TOML file of arrival rates, latencies and timed faults. With --replay it is
    optional, and changes what was recorded. The real engine runs on virtual time, and nothing is
    sent anywhere. The same seed gives the same output.
    """
    configs, subject = (config, *others), replay or scenario
    if subject is None:
        raise UsageProblem("give a SCENARIO file, or --replay with a recording's folder")
    if replay is None and (start, until) != (None, None):
        raise UsageProblem("--from and --until are for --replay")
    if start is not None and until is not None and until <= start:
        raise UsageProblem("--until must be later than --from; a day alone means its start")
    if replay is None and subject.is_dir():
        raise UsageProblem(f"{subject} is a folder; for a recording, use --replay {subject}")
    if html is not None:
        check_report_path(html, scenario, replay, *configs)
    try:
        if replay is None:
            summary = _simulated(subject, configs, seed)
        else:
            span = start or 0.0, math.inf if until is None else until
            summary = _replayed(replay.expanduser(), span, scenario, configs, seed)
    except Overloaded as error:
        raise UsageProblem(f"{subject}: {error}; lower a `rate` or a `timeout`") from None
    if as_json:
        print_json(summary)
    else:
        _print(summary)
    if html is not None:
        write_report(html, shown.page(summary, f"Simulation of {subject.name}"))
        click.echo(f"Wrote {printable(str(html))}", err=True)


def _simulated(scenario: Path, files: tuple[Path, ...], seed: int | None) -> shown.Summary:
    """The last config's summary, with the others' figures beside it."""
    configs, data = _configs(files), read_toml(scenario)
    plans = [(config, parse_scenario(data, config, source=str(scenario))) for config in configs]
    summaries = [summarise(simulate(config, plan, seed)) for config, plan in plans]
    if len(files) == 1:
        return summaries[0]
    runs = zip(_labels(files), summaries, strict=True)
    rows = [compared(label, own["dependencies"]) for label, own in runs]
    notes = [*not_compared(configs, summaries[-1]["dependencies"])]
    notes += (note for summary in summaries for note in summary["not_simulated"])
    return summaries[-1] | {"compared": rows, "not_simulated": list(dict.fromkeys(notes))}


def _replayed(
    folder: Path,
    span: tuple[float, float],
    scenario: Path | None,
    files: tuple[Path, ...],
    seed: int | None,
) -> shown.Summary:
    """The present config is first replayed as it is, which shows how well the model fits."""
    configs = list(zip(_labels(files), _configs(files), strict=True))
    data, source = (read_toml(scenario), str(scenario)) if scenario else ({}, "the scenario")
    profile = Profile.of(load_recording(folder, *span))
    plans = [
        (f"{n} + {scenario.name}" if scenario else n, what_if.prepared(profile, own, data, source))
        for n, own in configs
    ]
    if scenario is not None:
        label, present = configs[0]
        plans.insert(0, (label, what_if.prepared(profile, present, {})))
    runs, count = [], len(profile.recording.requests)
    for label, plan in plans:
        if count > _TAKES_A_WHILE:
            click.echo(f"Replaying {count:,} calls with {printable(label)}", err=True)
        runs.append((label, what_if.replay(profile, *plan, seed)))
    real, (_, first), (_, last) = what_if.recorded(profile), runs[0], runs[-1]
    notes = [*what_if.misfits(real, first["dependencies"])]
    notes += not_compared([config for _, config in configs], real)
    notes += (note for _, summary in runs for note in summary["not_simulated"])
    rows = [compared("recorded", real), *(compared(n, own["dependencies"]) for n, own in runs)]
    about = {"recording": what_if.described(profile), "not_simulated": list(dict.fromkeys(notes))}
    return last | about | {"compared": rows}


def _configs(files: tuple[Path, ...]) -> list[Config]:
    """One scenario serves them all, so it may name a dependency that only another defines."""
    configs = list(map(load_config, files))
    names = [name for config in configs for name in config.dependency]
    return [with_names(config, names) for config in configs]


def _labels(files: tuple[Path, ...]) -> list[str]:
    names = [file.name for file in files]
    return names if len(set(names)) == len(names) else list(map(str, files))


def _print(summary: shown.Summary) -> None:
    out = console(_UNWRAPPED)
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
