"""`seawall drill` on a file that describes a real app."""

import asyncio
import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from seawall._cli.common import UsageProblem, console
from seawall._cli.drill_matrix import PIPED_WIDTH, matrix
from seawall._content.quoting import printable
from seawall._drill.app.faults import Fault
from seawall._drill.app.spec import AppDrill
from seawall._extras import needs_extra

with needs_extra("drill"):
    from seawall._drill.app import drill, reports
    from seawall._drill.app.programs import CannotStart

_STYLES = {"passed": "green", "inconclusive": "yellow", "note": "none"}


def run(
    spec: AppDrill, file: Path, backends: Sequence[str], faults: Sequence[Fault]
) -> drill.Drill:
    """After Ctrl-C or SIGTERM, it returns the rounds so far, if there are any."""
    done = drill.Drill(spec)

    def terminate(task: asyncio.Task[None]) -> None:
        done.stopped_by = signal.SIGTERM
        task.cancel()

    async def main() -> None:
        task = asyncio.create_task(drill.run(done, file.absolute().parent, backends, faults, _tell))
        if threading.current_thread() is threading.main_thread():
            with suppress(NotImplementedError):  # on Windows
                asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminate, task)
        await task

    try:
        asyncio.run(main())
    except CannotStart as error:
        raise UsageProblem(str(error)) from None
    except (KeyboardInterrupt, asyncio.CancelledError):
        _tell("interrupted; the app has been stopped")
        done.stopped_by = done.stopped_by or signal.SIGINT
        if not done.rounds:
            raise click.exceptions.Exit(128 + done.stopped_by) from None
    return done


def _tell(progress: str) -> None:
    click.echo(printable(progress), err=True)


def show(done: drill.Drill) -> None:
    out, table = console(PIPED_WIDTH), matrix(reports.HEADER, reports.rows(done), _STYLES, "red")
    if table.rows:
        out.print()
        out.print(table)
        out.print(reports.LEGEND, style="dim", soft_wrap=True)
    for kind, where, (first, *more) in reports.remarks(done):
        out.print()
        style = _STYLES.get(kind, "red")
        out.print(printable(f"{kind}: {where}: {first}"), style=style, soft_wrap=True)
        for line in more:
            out.print(f"  {printable(line)}", soft_wrap=True)
    out.print(f"\n{reports.summary(done)}", style="bold", soft_wrap=True)
