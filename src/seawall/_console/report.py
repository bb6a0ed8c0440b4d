"""The report that `status`, `why` and the dashboard show: merged snapshots, with their meaning."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from pydantic import ValidationError

from seawall._config.problems import nearest
from seawall._config.values import Section
from seawall._services.monitoring import outbox
from seawall._services.monitoring.causes import STATES, diagnose
from seawall._services.monitoring.counts import Json, calls_in, quantile, requests_in
from seawall._services.monitoring.overrides import ALL
from seawall._services.monitoring.presence import (
    fleet_view,
    running,
    trouble_in,
    trouble_words,
    workers,
)
from seawall._services.monitoring.watch import COLUMNS, alerting
from seawall._services.monitoring.words import span

S = TypeVar("S", bound=Section)

#: An event loop that lags by this much delays every call and deadline in its process.
_STALLED = 1.0
_NAMED = 5


class Refusal(Exception):
    """A request that can't be met. The message is for the person who made it."""


def checked(model: type[S], data: Json) -> S:
    """Unlike the config's reader, this does not expand ${NAME}, which would reveal secrets."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        words = (*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, "))
        raise Refusal(": ".join(words)) from None


def report(
    snapshots: Sequence[Json], watched: Json, age: float, overrides: list[Json], review: int | None
) -> Json:
    """`watched` is a watch's state, `age` seconds after its last round. The worst comes first."""
    at, kept = watched["at"] + age, watched["dependencies"]
    parts = {
        name: _explained(name, part, kept.get(name, {}), at, overrides)
        for name, part in fleet_view(snapshots).items()
    }
    alerts = [
        {"alert": alert, "name": name, "seconds": at - entry["since"]}
        | {key: entry[key] for key in ("severity", "summary")}
        for name, own in alerting(watched)
        for alert, entry in own["alerts"].items()
    ]
    snapshots = workers(snapshots)
    processes = [snapshot["process"] for snapshot in running(snapshots)]
    lost = [s["process"] | {"saw": trouble_in(s)} for s in snapshots if s["process"]["lost"]]
    lost.sort(key=lambda process: (not process["saw"], process["age"]))
    order = sorted(parts, key=lambda name: (*_rank(parts[name]), name))
    return {
        "processes": processes,
        "lost": lost,
        "warnings": [*_losses(lost), *_warnings(processes), *outbox.warnings(watched)],
        "alerts": sorted(alerts, key=lambda alert: (alert["severity"], alert["name"])),
        "overrides": overrides,
        "open_reviews": review,
        "dependencies": {name: parts[name] for name in order},
    }


def _rank(part: Json) -> tuple[int, float]:
    """The share of errors is rounded, so that a list on a screen mostly stays still."""
    return STATES.index(part["state"]), -round(part["error_share"], 1) if part["cause"] else 0.0


def _explained(name: str, part: Json, own: Json, at: float, overrides: list[Json]) -> Json:
    diagnosis, recent = diagnose(name, part), part["recent"]
    calls = calls_in(recent)
    since = at - own["since"] if own.get("state") == diagnosis["state"] else None
    changes = [peer["changed"] for peer in part["peers"] if peer["breaker"] != "closed"]
    if diagnosis["state"] == "down" and not part["held_open"]:
        opened = min(filter(None, changes), default=0.0) + (part["stale"] or 0.0)
        since = max(since or 0.0, opened)
    slowdowns = [peer["slowdown"]["seconds"] for peer in part["peers"] if peer["slowdown"]]
    if diagnosis["state"] == "degraded" and slowdowns:
        since = max(since or 0.0, *slowdowns)
    history = [[round(point[0] - at, 1), *point[1:]] for point in own.get("history", ())]
    return {
        **part,
        **diagnosis,
        "since": since,
        "rate": calls / recent["seconds"],
        "error_share": min(1.0, recent["errors"] / max(1, requests_in(recent))),
        "p50": quantile(recent["latency"], 0.5),
        "p99": quantile(recent["latency"], 0.99),
        "burn": dict(zip(("5m", "1h"), own.get("burn", (0.0, 0.0)), strict=True)),
        "overrides": [row for row in overrides if row["name"] in (ALL, part["dependency"], name)],
        "history": {key: [point[i] for point in history] for i, key in enumerate(COLUMNS)},
    }


def _losses(lost: list[Json]) -> list[str]:
    warnings = [
        f"{process['host']} pid {process['pid']} is lost: it last reported "
        f"{span(process['age'])} ago, and saw {trouble_words(process['saw'])}."
        for process in lost[:_NAMED]
    ]
    if len(lost) > _NAMED:
        warnings.append(f"So are {len(lost) - _NAMED} more processes.")
    return warnings


def _warnings(processes: list[Json]) -> list[str]:
    stalled = [process for process in processes if (process["loop_lag"] or 0) >= _STALLED]
    warnings = [
        f"The event loop of {p['host']} pid {p['pid']} has been blocked for {span(p['loop_lag'])}. "
        "Its async calls and their deadlines wait for it: look for blocking code."
        for p in stalled[:_NAMED]
    ]
    if len(stalled) > _NAMED:
        warnings.append(f"So have those of {len(stalled) - _NAMED} more processes.")
    for store in filter(None, (process["store"] for process in processes)):
        if store["state"] == "down":
            warnings.append(
                f"The store is down, so this shows one process only, and {store['spooled']:,} "
                f"records wait on its disk: {store['error']}"
            )
        warnings += store["warnings"]
    return list(dict.fromkeys(warnings))


def without_history(parts: dict[str, Json]) -> dict[str, Json]:
    return {name: {k: v for k, v in part.items() if k != "history"} for name, part in parts.items()}


def named(parts: Mapping[str, Json], name: str) -> dict[str, Json]:
    """The dependency or cell of this name, or all the cells of the dependency."""
    found = {key: part for key, part in parts.items() if name in (key, part["dependency"])}
    if not found:
        known = {*parts, *(part["dependency"] for part in parts.values())}
        raise Refusal(f"no running process has a dependency named {name!r}{nearest(name, known)}")
    return found
