"""The demo in a terminal of 80 by 24: two sides live, then a table."""

from collections.abc import Callable
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from seawall._drill.demo.scenario import (
    BUDGET,
    COMPLETE,
    FAILED,
    PARTIAL,
    PHASES,
    SLOW,
    TRIPS_A_SECOND,
    USUAL,
    Demo,
    Side,
    Trip,
)
from seawall._drill.demo.unwalled import POOL_SIZE

STORY = {
    "before": f"All is well: hotels answers in {USUAL['hotels']:g} s.",
    "fault": f"Fault: hotels now takes {SLOW:g} s.",
    "after": f"Recovered: hotels is back to {USUAL['hotels']:g} s.",
}

_WIDTH, _CELLS, _BAR = 80, 36, 8
_LOOKS = {FAILED: ("x", "red"), PARTIAL: ("▄", "yellow"), COMPLETE: ("█", "green")}
_TOTAL = sum(PHASES.values())


def introduction(speed: float) -> str:
    scale = (
        "Time is real."
        if speed == 1
        else f"Time is scaled: waits pass up to {speed:g}× faster than real ones.\n"
        "The clock counts waits and this program's CPU time, so other load does not show."
    )
    return (
        f"A travel orchestrator asks three A2A agents: {TRIPS_A_SECOND} trips a second, "
        f"{BUDGET:g} s for each.\n{scale}"
    )


def live(demo: Demo) -> RenderableType:
    status = demo.walled.wall.status()
    walls = [
        _gauge(name, status[name].in_flight, status[name].slots, status[name].waiting)
        for name in USUAL
    ]
    state = status["hotels"].breaker.value
    colour = "green" if state == "closed" else "yellow"
    walls.append(Text.assemble("hotels breaker: ", (state.replace("_", "-"), colour)))
    pool = [_gauge("pool", demo.pool.running, POOL_SIZE, demo.pool.waiting), Text("\n\n")]
    sides = Table.grid()
    sides.add_row(
        _panel("With Seawall", demo.walled, walls),
        _panel(f"One shared pool of {POOL_SIZE}", demo.unwalled, pool),
    )
    clock = f"{len(demo.walled.trips) / TRIPS_A_SECOND:3.0f} of {_TOTAL} s  "
    story = (STORY[demo.phase], "bold red" if demo.phase == "fault" else "bold green")
    return Group(Text.assemble("\n", clock, story), sides)


def _gauge(name: str, used: int, size: int, waiting: int) -> Text:
    filled = min(_BAR, -(-used * _BAR // size))
    return Text.assemble(
        f"{name:8}",
        ("■" * filled, "red" if used >= size else "cyan"),
        ("·" * (_BAR - filled), "dim"),
        f" {used}/{size}" + (f", {waiting} waiting" if waiting else ""),
    )


def _strip(trips: list[Trip]) -> Text:
    """The whole run from left to right. A cell shows the worst of its trips."""
    strip, total = Text(), _TOTAL * TRIPS_A_SECOND
    for cell in range(_CELLS):
        own = trips[cell * total // _CELLS : (cell + 1) * total // _CELLS]
        results = {trip.result for trip in own}
        strip.append(*next((_LOOKS[r] for r in _LOOKS if r in results), ("·", "dim")))
    return strip


def _panel(title: str, side: Side, gauges: list[Text]) -> Panel:
    results, ended = side.results(), [trip for trip in side.trips if trip.result]
    lines = [_strip(side.trips)]
    for word, label in ((COMPLETE, "complete"), (PARTIAL, "with a note"), (FAILED, "failed")):
        lines.append(Text.assemble(_LOOKS[word], f" {results[word]:3} trips {label}"))
    lines += [Text(), *gauges]
    lines += [Text(f"tasks running at hotels: {side.agents['hotels'].running}"), Text()]
    if ended:
        lines.append(_latest(ended[-1]))
    return Panel(Group(*lines), title=title, width=_WIDTH // 2, height=17)


def _latest(trip: Trip) -> Text:
    parts = ", ".join(name for name in USUAL if name in trip.answer) or "no answer"
    note = trip.answer.get("note", "").partition(". Tell")[0]
    colour = _LOOKS[trip.result or FAILED][1]
    return Text.assemble((f"Latest: {parts}, {trip.seconds:.1f} s\n", colour), (note, "dim"))


def _change(name: str) -> Callable[[dict[str, Any]], str]:
    def words(side: dict[str, Any]) -> str:
        before, during = (side[phase]["p99_s"][name] or 0 for phase in ("before", "fault"))
        gave_up = "≥ " if side["fault"]["failed"] else ""
        return f"{before:.2f} s → {gave_up}{during:.2f} s"

    return words


def _share(phase: str, key: str) -> Callable[[dict[str, Any]], str]:
    return lambda side: f"{side[phase][key]} of {side[phase]['trips']}"


def _breaker(side: dict[str, Any]) -> str:
    changes = side.get("hotels_breaker", {}).get("changes", [])
    opened = next((change["at_s"] for change in changes if change["state"] == "open"), None)
    if opened is None:
        return "none" if "hotels_breaker" not in side else "never opened"
    last = changes[-1]
    return f"open {opened:.0f} s to " + (
        f"{last['at_s']:.0f} s" if last["state"] == "closed" else "end"
    )


_ROWS: dict[str, Callable[[dict[str, Any]], object]] = {
    "Fault: flights and FX in budget": _share("fault", "with_flights_and_fx_in_budget"),
    "Fault: with a note about hotels": _share("fault", "with_note_about_hotels"),
    "Fault: trips with no answer": _share("fault", "failed"),
    "After: trips with no answer": _share("after", "failed"),
    "Flights p99, before → fault": _change("flights"),
    "FX p99, before → fault": _change("fx"),
    "Most tasks running at hotels": lambda side: side["hotels_agent"]["most_running"],
    "Tasks left running at the end": lambda side: side["hotels_agent"]["left_running"],
    "Hotels breaker": _breaker,
}


def summary(figures: dict[str, Any]) -> RenderableType:
    start = PHASES["before"]
    table = Table(
        f"Hotels slow from {start} s to {start + PHASES['fault']} s",
        "With Seawall",
        "Shared pool",
        box=box.ROUNDED,
        width=_WIDTH,
    )
    for label, cell in _ROWS.items():
        table.add_row(label, str(cell(figures["with_walls"])), str(cell(figures["without_walls"])))
    return table
