"""`seawall drill`: a drill of a real app, or a game day on a config's walls."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import click
from pydantic import TypeAdapter, ValidationError

from seawall._cli.common import (
    DEFAULT_CONFIG,
    UsageProblem,
    check_report_path,
    config_option,
    console,
    duration,
    json_option,
    print_json,
    write_new,
    write_report,
)
from seawall._cli.drill_matrix import PIPED_WIDTH, matrix
from seawall._config.problems import nearest
from seawall._config.reader import load_config, read_toml
from seawall._config.values import Url
from seawall._content.quoting import printable
from seawall._drill.app import spec
from seawall._drill.app.draft import draft
from seawall._drill.app.faults import Fault
from seawall._drill.gameday import drill, reports
from seawall._drill.gameday.judging import BREACH, INCONCLUSIVE, PASSED, Finding
from seawall._drill.gameday.script import load_script

_FILE = click.Path(path_type=Path, dir_okay=False)
_STYLES = {BREACH: "red", INCONCLUSIVE: "red", "warning": "yellow"}
_ON_WALLS = {kind.value: kind for kind in drill.FAULTS}
_ON_APPS = {fault.value: fault for fault in Fault} | {"latency": Fault.SLOW}
_Fault = TypeVar("_Fault")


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
@click.option("--init", is_flag=True, help="Draft FILE [drill.toml], from the config if it exists.")
@click.option("--only", multiple=True, metavar="NAME", help="Strike this backend alone.")
@click.option(
    "--fault",
    "kinds",
    multiple=True,
    metavar="FAULT",
    type=click.Choice(list(dict.fromkeys((*_ON_APPS, *_ON_WALLS))), case_sensitive=False),
    help="Inject this fault alone. Like --only, it may be repeated. "
    f"On an app: {', '.join(fault.value for fault in Fault)}. On a config: {', '.join(_ON_WALLS)}.",
)
@click.option(
    "--duration", "seconds", type=duration, help="Of a round.  [default: 8s; on a config, 10s]"
)
@click.option("--allow-remote", is_flag=True, help="Let real traffic go to other machines.")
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
    init: bool,
    only: tuple[str, ...],
    kinds: tuple[str, ...],
    seconds: float | None,
    allow_remote: bool,
    gateway: str | None,
    admin: str | None,
    junit: Path | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Break one backend at a time under load, and check that the rest does not notice.

    If FILE has an [app], the drill runs that app with a fault proxy before each backend. Start
    with --init.

    Otherwise it drills the config's walls, with FILE's sample requests: on stand-ins that contact
    nothing, or on a --gateway.

    Exit status: 0 passed, 1 any other verdict, 2 bad usage or config, or an app that won't start.
    """
    if init:
        _draft(file or Path("drill.toml"), config)
        return
    if (gateway is None) != (admin is None):
        raise UsageProblem("--gateway and --admin go together")
    for target in filter(None, (junit, html)):
        check_report_path(target, config, file)
    output = partial(_output, junit, html, as_json)

    if file is not None and spec.describes_an_app(data := read_toml(file)):
        if gateway is not None:
            raise UsageProblem(
                f"--gateway takes a file of [[sample]] requests; {file} has an [app]"
            )
        app = spec.parse(data, file, duration=seconds, allow_remote=allow_remote)
        backends, faults = _chosen(only, app.backend), _faults(kinds, _ON_APPS, "an app")
        from seawall._cli import drill_app  # These two need the `drill` extra.
        from seawall._drill.app import reports as app_reports

        drilled = drill_app.run(app, file, backends, faults)
        output(drilled, app_reports, drill_app.show)
        context.exit(128 + drilled.stopped_by if drilled.stopped_by else _status(drilled.verdict))

    if file is None and not config.exists():
        raise UsageProblem(
            f"{config}: no such file. To drill your app, name a drill file, which "
            "`seawall drill --init` drafts; to drill a config, `seawall init` writes one"
        )
    script = load_script(load_config(config), file, seconds)
    if gateway is not None and not (script := script.only_described()).samples:
        raise UsageProblem("a drill on a gateway needs a FILE with [[sample]] requests")
    victims = _chosen(only, script.samples)
    strikes = _faults(kinds, _ON_WALLS, "a config") or drill.FAULTS

    log = logging.getLogger("seawall")  # Every round trips breakers, on purpose.
    context.call_on_close(partial(log.setLevel, log.level))
    log.setLevel(logging.CRITICAL)
    if gateway is None or admin is None:
        done = drill.on_stand_ins(script, victims, strikes, lambda _: None)
    else:
        done = asyncio.run(drill.on_gateway(script, victims, strikes, _tell, (gateway, admin)))
        drill.add_controls(done, script)
    output(done, reports, _print)
    context.exit(_status(done.verdict))


def _status(verdict: str) -> int:
    return 0 if verdict == PASSED else 1


def _chosen(only: Sequence[str], known: Collection[str]) -> list[str]:
    for name in only:
        if name not in known:
            raise UsageProblem(f"the drill has no {name!r}{nearest(name, known)}")
    return list(dict.fromkeys(only or known))


def _faults(names: Sequence[str], known: Mapping[str, _Fault], ground: str) -> list[_Fault]:
    for name in names:
        if name not in known:
            raise UsageProblem(
                f"a drill of {ground} has no fault {name!r}, only {', '.join(known)}"
            )
    return list(dict.fromkeys(known[name] for name in names))


def _draft(file: Path, config: Path) -> None:
    has_config = config != DEFAULT_CONFIG or config.exists()
    write_new(file, draft(load_config(config) if has_config else None, file))
    click.echo(f"Wrote {file}. Edit it, then run: seawall drill {file}")


def _output(
    junit: Path | None,
    html: Path | None,
    as_json: bool,
    done: Any,
    formats: ModuleType,
    show: Callable[[Any], None],
) -> None:
    """Reports either kind of drill, by its own module of `formats`."""
    if as_json:
        print_json(formats.as_json(done))
    else:
        show(done)
    for path, render in ((junit, formats.as_junit), (html, formats.as_html)):
        if path is not None:
            write_report(path, render(done))


def _tell(finding: Finding) -> None:
    """A drill in real time takes minutes."""
    where = f"{finding.dependency}, " if finding.dependency else ""
    click.echo(printable(f"{where}{finding.fault}: {finding.verdict}"), err=True)


def _print(done: drill.Drill) -> None:
    out = console(PIPED_WIDTH)
    rows = reports.rows(done, 2 if out.is_terminal else 5)
    table = matrix(reports.HEADER, rows, _STYLES, "green")
    out.print(printable(f"On {done.ground}."), soft_wrap=True)
    if table.rows:
        out.print(table)
    for kind, text in reports.remarks(done):
        out.print(printable(f"{kind}: {text}"), style=_STYLES[kind], soft_wrap=True)
    out.print(reports.summary(done), style="bold", soft_wrap=True)
