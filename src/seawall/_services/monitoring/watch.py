"""What is remembered from one round of snapshots to the next: alerts, states and a short history.

All of it is one JSON value, so that any process can take the next round and a deploy loses nothing.
Its clock is the sum of the seconds between rounds.
"""

import math
import time
from collections.abc import Iterator, Sequence

from seawall._config.alerts import Alerts
from seawall._policy.alerts import (
    KEY_REFUSED,
    PAGE_WINDOWS,
    SLOW,
    TICKET_WINDOWS,
    Alert,
    Ledger,
    alerts_of,
    is_crowded,
    is_slow,
    unreplaced,
)
from seawall._services.monitoring.calls import timestamp
from seawall._services.monitoring.causes import diagnose
from seawall._services.monitoring.counts import Json, minus, plus, quantile, requests_in
from seawall._services.monitoring.packing import pack, unpack
from seawall._services.monitoring.presence import (
    fleet_view,
    running,
    trouble_in,
    trouble_words,
    workers,
)
from seawall._services.monitoring.remedies import CAUSES
from seawall._services.monitoring.sickness import key_refused
from seawall._services.monitoring.words import counted
from seawall._store import ABSENT, Store

WATCH = "watch.1"
#: The columns of a history.
COLUMNS = ("at", "in_flight", "calls", "refused", "failed", "p50", "p99")
_POINTS = 180
#: Only this many dependencies have a history: the unwell, and then the busiest.
_MAX_HISTORIES = 60
_KEPT = 2 * TICKET_WINDOWS[1]
#: How long a process that has gone quiet is remembered, and the longest gap that is filled in.
_PATIENCE = 600.0
#: A condition must be gone for this long before its alert ends, so a borderline one pages once.
_CALM = 120.0
_TOLD = ("cause", "evidence", "remedy", "findings", "coupled_with")
_TRACKED = ("errors", "refused", "latency")
#: Whoever has had one of these alerts needs none of those that follow it as well.
_COVERS = {"SeawallFastBurn": ("SeawallSlowBurn", SLOW.name), "SeawallSlowBurn": (SLOW.name,)}
_NAMED = 5


def blank() -> Json:
    return {"at": 0.0, "processes": {}, "dependencies": {}}


def advance(state: Json, snapshots: Sequence[Json], seconds: float, settings: Alerts) -> list[Json]:
    """Move `state` on by `seconds`. Returns the alerts that began or ended."""
    at = state["at"] = round(state["at"] + seconds, 3)
    added = _added(state, running(snapshots), seconds)
    parts, kept, changes = fleet_view(snapshots), state["dependencies"], []
    for name in {**kept, **parts}:
        if name not in kept:
            kept[name] = {"ledger": Ledger.begun(at - seconds).samples, "alerts": {}, "history": []}
        own = kept[name]
        part, new, ledger = parts.get(name), added.get(name), Ledger(own["ledger"])
        if part is not None:
            diagnosis = diagnose(name, part)
            own["diagnosis"] = {key: diagnosis[key] for key in _TOLD}
            if own.get("state") != diagnosis["state"]:
                own["state"], own["since"] = diagnosis["state"], at
            own |= {key: part[key] for key in ("dependency", "cell", "affects")} | {"seen": at}
            own["history"] = [*own["history"][1 - _POINTS :], _point(at, part, new, seconds)]
        is_stale = part is not None and part["stale"] is not None
        peers = part["peers"] if part and not is_stale and seconds < _PATIENCE else []
        crowded = is_crowded(sum(peer["sick"] for peer in peers), len(peers), settings)
        ledger.add(at, new["calls"] if new else 0, new["errors"] if new else 0, crowded=crowded)
        objective = settings.objective_of(own["dependency"])
        own["ledger"] = ledger.samples
        own["burn"] = [round(ledger.burn(window, objective), 2) for window in PAGE_WINDOWS]
        alerts = [*alerts_of(ledger, objective, settings)]
        alerts += [KEY_REFUSED] if any(map(key_refused, peers)) else []
        alerts += [SLOW] if is_slow(list(map(_slow_for, peers))) else []
        if is_stale and own["alerts"] and own["diagnosis"]["cause"] != "lost":
            for entry in own["alerts"].values():
                entry["held"] = at  # Nobody has seen the trouble end.
        else:
            changes += _judge(name, own, alerts, at)
        if at - own["seen"] > _PATIENCE and not own["alerts"]:
            del kept[name]
    ranked = sorted(kept.values(), key=lambda own: (-own["burn"][0], -own["ledger"][-1][1]))
    for own in ranked[_MAX_HISTORIES:]:
        own["history"] = []
    return changes + _judge_processes(state, workers(snapshots))


def _slow_for(peer: Json) -> float:
    """Half of the processes that call it must find fault with it."""
    some, every = peer["concerned"]
    return peer["slowdown"]["seconds"] if peer["slowdown"] and 2 * some >= every else 0.0


def _judge_processes(state: Json, snapshots: Sequence[Json]) -> list[Json]:
    """The fleet's own alert is kept as a dependency's is, under the empty name."""
    blank = {"dependency": "", "cell": "", "affects": [], "alerts": {}}
    own = state["fleet"] = blank | state.get("fleet", {})
    own["alerts"] = {name: dict(entry) for name, entry in own["alerts"].items()}
    lost = [snapshot for snapshot in snapshots if snapshot["process"]["lost"]]
    uptimes = [snapshot["process"]["uptime"] for snapshot in running(snapshots)]
    alerts = []
    if missing := unreplaced([snapshot["process"]["age"] for snapshot in lost], uptimes):
        lost.sort(key=lambda snapshot: snapshot["process"]["age"])
        cause = CAUSES["lost"]
        evidence = "; ".join(map(_last_words, lost[:_NAMED]))
        finding = {"cause": "lost", "evidence": evidence, "remedy": cause.remedy}
        own["diagnosis"] = finding | {"findings": [finding | {"label": cause.label, "peers": []}]}
        summary = f"has lost {counted(missing, 'process', 'processes')} that none has replaced"
        alerts.append(Alert("SeawallProcessLost", "ticket", summary))
    return _judge("", own, alerts, state["at"])


def _last_words(snapshot: Json) -> str:
    process = snapshot["process"]
    return f"{process['host']} pid {process['pid']} saw {trouble_words(trouble_in(snapshot))}"


def alerting(state: Json) -> Iterator[tuple[str, Json]]:
    """Each dependency or cell by its name, and the fleet itself as "", with what is kept of it."""
    yield from state["dependencies"].items()
    if "fleet" in state:
        yield "", state["fleet"]


def firing(state: Json, since: float = -math.inf) -> list[Json]:
    """The message of each alert that began after `since` and goes on, with today's diagnosis."""
    return [
        _message(name, own, alert, "firing", state["at"])
        for name, own in alerting(state)
        for alert, entry in own["alerts"].items()
        if entry["since"] > since
    ]


def _added(state: Json, snapshots: Sequence[Json], seconds: float) -> Json:
    """What each dependency's totals have gained, whichever processes came and went."""
    at, added = state["at"], dict[str, Json]()
    known = {id: last for id, last in state["processes"].items() if at - last["at"] < _PATIENCE}
    for snapshot in snapshots:
        process = snapshot["process"]
        totals = {
            name: {key: part["counts"][key] for key in _TRACKED}
            | {"calls": requests_in(part["counts"])}
            for name, part in snapshot["dependencies"].items()
            if requests_in(part["counts"])
        }
        # The totals of an old process that is new here could be from any time.
        unknown = {} if process["uptime"] < seconds + 30 else totals
        added = plus(added, minus(totals, known.get(process["id"], {"totals": unknown})["totals"]))
        known[process["id"]] = {"at": at, "totals": totals}
    state["processes"] = known
    return added


def _point(at: float, part: Json, new: Json | None, seconds: float) -> list[float | None]:
    if part["stale"] is not None:
        return [at, 0, 0, 0, 0, None, None]
    if new is None or seconds <= 0:
        return [at, part["in_flight"], 0, 0, 0, None, None]
    failed = max(0, new["errors"] - new["refused"])
    rates = [round(count / seconds, 3) for count in (new["calls"], new["refused"], failed)]
    latencies = [quantile(new["latency"], share) for share in (0.5, 0.99)]
    return [at, part["in_flight"], *rates, *(value and round(value, 5) for value in latencies)]


def _judge(name: str, own: Json, alerts: list[Alert], at: float) -> list[Json]:
    firing, changes = own["alerts"], []
    found = {alert.name: alert for alert in alerts}
    for lesser in [lesser for name in found for lesser in _COVERS.get(name, ())]:
        if lesser not in firing:
            found.pop(lesser, None)
    for alert in found.values():
        is_new = alert.name not in firing
        entry = firing.setdefault(alert.name, {"since": at})
        summary = f"{name or 'The fleet'} {alert.summary}"
        entry |= {"severity": alert.severity, "summary": summary, "held": at}
        if is_new:
            changes.append(_message(name, own, alert.name, "firing", at))
    for ended in [key for key, entry in firing.items() if at - entry["held"] >= _CALM]:
        changes.append(_message(name, own, ended, "resolved", at))
        del firing[ended]
    return changes


def _message(name: str, own: Json, alert: str, status: str, at: float) -> Json:
    entry, diagnosis, zero = own["alerts"][alert], own["diagnosis"], time.time() - at
    text = f"[{entry['severity'] if status == 'firing' else status}] {entry['summary']}."
    # The first release kept one finding, in place of a list.
    findings = diagnosis.get("findings", [diagnosis] if diagnosis["cause"] else [])
    for finding in findings if status == "firing" else ():
        text += f" Cause: {finding['cause']} ({finding['evidence']}). {finding['remedy']}"
    return {
        "alert": alert,
        "status": status,
        "key": f"{alert}:{name}",
        "started": timestamp(zero + entry["since"]),
        "ended": None if status == "firing" else timestamp(zero + entry["held"]),
        **{key: entry[key] for key in ("severity", "summary")},
        **{key: own[key] for key in ("dependency", "cell", "affects")},
        **{key: diagnosis[key] for key in ("cause", "evidence", "remedy")},
        "findings": findings,
        "coupled_with": diagnosis.get("coupled_with", []),
        "text": text,
    }


def load(store: Store) -> tuple[Json, float | None, str]:
    """The fleet's state, the seconds since its last round, and its version."""
    entry = store.get(WATCH, "state")
    if entry is None:
        return blank(), None, ABSENT
    return unpack(entry.value), max(0.0, _KEPT - entry.ttl), entry.version


def save(store: Store, state: Json, version: str) -> bool:
    """False if another process has taken this round."""
    return store.put(WATCH, "state", pack(state), ttl=_KEPT, expect=version) is not None
