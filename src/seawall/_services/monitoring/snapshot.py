"""One process's state as JSON: the one format that status, metrics, alerts and the dashboard read.

    {"process": {"id", "host", "pid", "group", "uptime", "loop_lag", "store", "preloader"},
     "dependencies": {NAME: {gauges..., "counts", "recent", "peers": [...], "tenants": {...}}}}

NAME is "dependency/cell" for a cell; a dependency with cells appears only as its cells. `counts`
are totals since the process began, and `recent` is what the last minute added to them. Every time
is a duration in seconds, so no reader compares two hosts' clocks. There are no payloads or secrets.

Releases in one fleet read each other's snapshots. So a field is never removed or given a new
meaning, and a new one needs a default in `with_defaults`.
"""

from __future__ import annotations

import math
import os
import socket
import threading
from collections import Counter, deque
from dataclasses import asdict, fields
from functools import reduce
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from seawall._config.values import public_url
from seawall._engine.api import Event, PeerStatus, couplings_of, slowdowns_of, status_of
from seawall._policy.alerts import ERRORS
from seawall._policy.balancing.peer import Peer
from seawall._policy.counters import Histogram
from seawall._policy.coupling import Coupling
from seawall._policy.slowdowns import latest_latency
from seawall._services.monitoring import load, usage
from seawall._services.monitoring.counts import ENOUGH, SLOW_ENOUGH, Json, calls_in, minus, plus
from seawall._services.monitoring.lag import Lag
from seawall._services.monitoring.sickness import Record, mark_sick
from seawall._services.monitoring.tenants import RecentTenants
from seawall._store import new_token
from seawall._util.clock import now

if TYPE_CHECKING:
    from seawall._engine.api import DependencyState, Runtime

RECENT = 60.0
MAX_TENANTS = 100
#: A stretch with a larger share of errors says nothing of how long calls usually take.
_TROUBLED = 0.05
#: The peak rate is the highest over any stretch of this length.
_STEP = 5.0
#: How many running calls of a peer, and how many waiters, are looked at for tenants and skills.
_LOOKED_AT = 256
_TENANTS_KEPT = 900.0
_SLOW_CALL = 1.0
_MAX_SKILLS = 8
#: A slowdown is reported once it has lasted this long.
_LASTING = 3.0

#: What the first release's snapshots lack.
_PROCESS_DEFAULTS = {"preloader": False, "lost": False}
_DEPENDENCY_DEFAULTS: Json = {
    "cancelling": 0,
    "coupling": (),
    "forwards_credentials": False,
    "models": {},
    "spend_limits": (),
    "withheld": 0,
    "pinned": False,
    "unanswered": 0.0,
    **load.DEFAULTS,
}
_COUNT_DEFAULTS: Json = {
    **{key: {} for key in ("spend_refused", "shed", "would_shed", "scoped")},
    **dict.fromkeys(("denied", "unserved", "busy_cancelling", "held"), 0),
}
_PEER_DEFAULTS: Json = {"slowdown": None, "streaks": {}, "faults": ()}


def with_defaults(snapshot: Json) -> Json:
    """Give an older release's snapshot the fields that it lacks, in place."""
    snapshot["process"] = _PROCESS_DEFAULTS | snapshot["process"]
    for part in snapshot["dependencies"].values():
        is_calling = part["in_flight"] or calls_in(part["recent"])
        part |= {"quiet": 0.0 if is_calling else None} | _DEPENDENCY_DEFAULTS | part
        for key in ("counts", "recent"):
            part[key] = _COUNT_DEFAULTS | {"apart": {"busy": part[key]["capped"]}} | part[key]
        part.setdefault("limit", part["capacity"] - part["withheld"])
        part["peers"] = [_PEER_DEFAULTS | peer for peer in part["peers"]]
        for peer in part["peers"]:
            peer["counts"].setdefault("requests_failed", {})
    return snapshot


class _Memory:
    """What is kept of one dependency or cell between snapshots."""

    def __init__(self, began: float) -> None:
        self.began = began
        self.past: deque[tuple[float, Json]] = deque()
        self.peak_rate = 0.0
        self.usual = _histogram(Histogram())
        self._errors = self._ok_at_last_error = 0
        self._activity, self._active_at = 0, -math.inf
        self._busy = self._busy_cancelling = 0
        self._was_cancelling = False
        self.peers: dict[str, Record] = {}
        #: When each was last seen, oldest first, and how often it has been refused.
        self.tenants: dict[str, tuple[float, int]] = {}
        self.slow_skills: deque[str] = deque(maxlen=_MAX_SKILLS)

    def recent(self, counts: Json, at: float) -> Json:
        past = self.past
        if not past:
            past.append((self.began, minus(counts, counts)))
        last_at, last = past[-1]
        if at - last_at >= _STEP:
            calls = calls_in(counts) - calls_in(last)
            self.peak_rate = max(self.peak_rate, calls / (at - last_at))
            if counts["errors"] - last["errors"] < calls * _TROUBLED:
                self.usual = plus(self.usual, minus(counts["latency"], last["latency"]))
            past.append((at, counts))
        while len(past) > 1 and at - past[1][0] >= RECENT:
            past.popleft()
        return {**minus(counts, past[0][1]), "seconds": max(at - past[0][0], 1.0)}

    def latest(self, latency: Json) -> Any:
        """The times of the last few calls. A minute's would hide a slowdown behind faster ones."""
        most = sum(latency["counts"]) - ENOUGH
        earlier = (counts["latency"] for _, counts in reversed(self.past))
        start = next((one for one in earlier if sum(one["counts"]) <= most), None)
        return minus(latency, start or self.past[0][1]["latency"])

    def clean(self, counts: Json) -> int:
        """Successes since an error was last seen."""
        ok: int = counts["outcomes"]["ok"]
        if counts["errors"] != self._errors:
            self._errors, self._ok_at_last_error = counts["errors"], ok
        return ok - self._ok_at_last_error

    def quiet(self, activity: int, in_flight: int, at: float) -> float | None:
        """Seconds since anything was asked of it. `activity` is a count that rises with that."""
        if in_flight or activity != self._activity:
            self._activity, self._active_at = activity, at
        return at - self._active_at if self._activity or in_flight else None

    def busy_cancelling(self, busy: int, is_cancelling: bool) -> int:
        """The busy refusals so far that came while cancelled calls held most of the slots."""
        if is_cancelling or self._was_cancelling:
            self._busy_cancelling += busy - self._busy
        self._busy, self._was_cancelling = busy, is_cancelling
        return self._busy_cancelling

    def saw(self, tenant: str, at: float, refused: int = 0) -> None:
        self.tenants[tenant] = at, self.tenants.pop(tenant, (at, 0))[1] + refused
        if len(self.tenants) > MAX_TENANTS:
            del self.tenants[next(iter(self.tenants))]


class Recorder:
    """Takes snapshots of a wall, from any thread. It adds nothing to a call."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._began = self._taken = now()
        self.renew()

    def renew(self) -> None:
        """Take a new identity, as a forked child must."""
        self.id = new_token()
        self.tenants = RecentTenants()
        self._lag = Lag()
        self._lock = threading.Lock()
        self._memories: dict[str, _Memory] = {}
        self._refused: deque[tuple[str, str]] = deque(maxlen=10_000)
        self._calls_at_fork: int | None = None

    def forked(self) -> None:
        """This process has become a parent. If it makes no more calls, it only loaded the app."""
        if self._calls_at_fork is None:
            self._calls_at_fork = self._calls()

    def _calls(self) -> int:
        tallies = (dep.counters.calls for dep in self._runtime.deps())
        return sum(tally.ok + sum(tuple(tally.failed.values())) for tally in tallies)

    def heard(self, event: Event) -> None:
        if event.kind == "refused" and event.tenant is not None:
            self._refused.append((event.dependency, event.tenant))

    def take(self) -> Json:
        runtime, at = self._runtime, now()
        fleet = runtime.services.get("fleet")
        with self._lock:
            leaves = [dep for dep in runtime.deps() if not dep.cells]
            known, since, self._taken = self._memories, self._taken, at
            self._memories = {p.name: known.get(p.name) or _Memory(since) for p in leaves}
            refused = Counter(self._refused.popleft() for _ in range(len(self._refused)))
            for (name, tenant), times in refused.items():
                if name in self._memories:
                    self._memories[name].saw(tenant, at, times)
                    self.tenants.saw(name, [tenant], at)
            affects, coupled = _affected(runtime), couplings_of(leaves, at)
            parts: dict[str, Json] = {
                p.name: self._of(p, at)
                | {"affects": affects.get(p.dependency, []), "coupling": _coupling(p, coupled, at)}
                for p in leaves
            }
        process = {
            "id": self.id,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "group": fleet.group.name if fleet and fleet.group else self.id,
            "uptime": at - self._began,
            "loop_lag": self._lag.read(),
            "store": runtime.storage and asdict(runtime.storage.health()),
            "preloader": self._calls_at_fork is not None
            and self._calls_at_fork == self._calls()
            and not any(part["in_flight"] or calls_in(part["recent"]) for part in parts.values()),
            "lost": False,
        }
        return {"process": process, "dependencies": parts}

    def _of(self, dep: DependencyState, at: float) -> Json:
        admission, settings = dep.admission, dep.settings
        memory, alerts = self._memories[dep.name], self._runtime.config.alerts
        with admission.lock:
            status = status_of(dep, at)
            own = admission.router.peers
            peers = [_of_peer(*pair, at) for pair in zip(status.peers, own, strict=True)]
            counts, models = _counts(dep, peers), usage.of_models(dep.usage)
            limits = load.of_load(dep, at)
            running = [pair for peer in own for pair in islice(peer.running.items(), _LOOKED_AT)]
            waiting = [waiter.call.tenant for waiter in islice(admission.line.waiters, _LOOKED_AT)]
            callers, admission.callers = admission.callers, set()
            cancelling = sum(getattr(held, "cancelling", False) for held, _ in running)
            awaited = [began for peer in own for began in peer.awaited(-math.inf)[-1:]]
        busy = counts["faults"].get("busy", 0)
        counts["busy_cancelling"] = memory.busy_cancelling(busy, 2 * cancelling >= len(running) > 0)
        asked = calls_in(counts) + sum(sum(p["counts"]["requests_failed"].values()) for p in peers)
        memory.peers = mark_sick(peers, memory.peers, alerts.costlier)
        calls = [(at - began, *_labels(held)) for held, began in running]
        for age, skill, _ in calls:
            if age >= _SLOW_CALL and skill not in memory.slow_skills:
                memory.slow_skills.append(skill)
        oldest = max(calls, key=lambda call: call[0], default=None)
        tenants = _tenants(memory, Counter(call[2] for call in calls), Counter(waiting), at)
        self.tenants.saw(dep.name, callers, at)
        return {
            "dependency": dep.dependency,
            "cell": dep.name[len(dep.dependency) + 1 :],
            "draining": getattr(settings, "draining", False),
            "mode": status.mode,
            "slots": status.slots,
            "capacity": status.slots * len(peers),
            "withheld": status.slots * len(peers) - limits["limit"],
            **limits,
            "pinned": dep.overridden.limit is not None,
            "queue": settings.queue,
            "adaptive": settings.adapts,
            "stated_rate": [str(rate) for rate in settings.rate],
            "wait": settings.wait,
            "timeout": settings.attempt_timeout,
            "objective": alerts.objective_of(dep.dependency),
            "fallback": _fallback(settings.fallback),
            "held_open": dep.overridden.breaker == "open",
            "breaker": status.breaker.value,
            "in_flight": status.in_flight,
            "waiting": status.waiting,
            "abandoned": status.abandoned,
            "cancelling": cancelling,
            "quiet": memory.quiet(asked, status.in_flight, at),
            "forwards_credentials": bool(settings.forward_credentials),
            "oldest": oldest and dict(zip(("seconds", "skill", "tenant"), oldest, strict=True)),
            "unanswered": at - min(awaited, default=at),
            "slow_skills": list(memory.slow_skills),
            "counts": counts,
            "recent": memory.recent(counts, at),
            "usual_latency": memory.usual,
            "latest_latency": memory.latest(counts["latency"]),
            "clean": memory.clean(counts),
            "peak_rate": memory.peak_rate,
            "models": models,
            "spend_limits": usage.of_limits(dep, at),
            "peers": peers,
            "tenants": tenants,
        }


def _histogram(histogram: Histogram) -> Json:
    counts, sums = histogram.read()
    return {"counts": counts, "sums": sums}


def _counts(dep: DependencyState, peers: list[Json]) -> Json:
    counters = dep.counters
    review_service = dep.runtime.services.get("review")
    # One judge serves all the cells of a dependency; the first of them reports it.
    whole = dep.runtime.dep(dep.dependency, last_resort=True)
    is_first = next(iter(whole.cells.values()), whole) is dep
    sampler = review_service and is_first and review_service.samplers.get(dep.dependency)
    # Callers whose own credentials are forwarded, and refused, have made their own mistake.
    denied = 0 if dep.settings.forward_credentials else counters.denied
    failed = sum(counters.faults[fault] for fault in ERRORS) - counters.excused
    return {
        "outcomes": counters.calls.by_status(),
        "faults": dict(counters.faults),
        "errors": failed + denied + counters.unserved,
        "denied": denied,
        "unserved": counters.unserved,
        "spend_refused": dict(dep.usage.refused),
        "refused": counters.refused,
        "capped": counters.capped,
        "apart": dict(counters.apart),
        "scoped": dict(dep.admission.router.scopes.blamed),
        "held": counters.held,
        "shed": load.by_limit(counters.shed),
        "would_shed": load.by_limit(counters.would_shed),
        "observed": {status.value: count for status, count in counters.observed.items()},
        "judged": dict(sampler.counts) if sampler else {},
        "retries": counters.retries,
        "hedges": counters.hedges,
        "fallbacks": counters.fallbacks,
        "abandoned": counters.abandoned_total,
        "waits": _histogram(counters.waits),
        "latency": reduce(plus, (peer["counts"]["latency"] for peer in peers)),
    }


def _of_peer(status: PeerStatus, peer: Peer, at: float) -> Json:
    slowdown = _slowdown(peer, at)  # First, as it brings the peer's histogram up to date.
    data = {field.name: getattr(status, field.name) for field in fields(status)}
    counts = {key: data.pop(key) for key in ("ejections", "spared")}
    counts |= {"outcomes": dict(data.pop("outcomes")), "latency": _histogram(peer.latency)}
    counts["requests_failed"] = dict(peer.streaks.totals)
    changed, streaks = peer.breaker.since, peer.streaks.running(peer.attempts.ok)
    return data | {
        "url": public_url(status.url),
        "breaker": status.breaker.value,
        "changed": None if changed is None else max(0.0, at - changed),
        "factors": dict(status.factors),
        # The router's estimate starts from the pool's latency, and so flatters a slow peer.
        "latency": latest_latency(peer.health.latencies, is_slow=status.concern == "slow"),
        "counts": counts,
        "slowdown": slowdown,
        "faults": list(peer.streaks.faults),
        "streaks": {
            kind: {"count": one.count, "fault": one.fault, "reason": one.reason}
            for kind, one in streaks.items()
            if at - one.at < RECENT or status.resting
        },
    }


def _slowdown(peer: Peer, at: float) -> Json | None:
    """How it is slower than its own past, if it is. `takes` is None while no slow call ends."""
    run = next((run for run in slowdowns_of(peer, at) if run.is_current), None)
    if run is None or run.until - run.began < _LASTING or run.takes < SLOW_ENOUGH:
        return None
    answered = latest_latency(peer.health.latencies, is_slow=False)
    waited = at - min(peer.awaited(-math.inf), default=at)
    takes = answered if answered and answered > 2 * run.usual else None
    takes = run.takes if takes is None and waited < run.takes else takes
    return {"takes": takes, "waited": waited, "usual": run.usual, "seconds": at - run.began}


def _coupling(dep: DependencyState, coupled: dict[str, list[Coupling]], at: float) -> list[Json]:
    return [
        {
            "source": one.source,
            "times": one.times,
            "began": at - one.theirs.began,
            "lag": max(0.0, one.ours.began - one.theirs.began),
            "theirs": {"usual": one.theirs.usual, "takes": one.theirs.takes},
            "ours": {"usual": one.ours.usual, "takes": one.ours.takes},
            "is_current": one.ours.is_current,
            "is_mutual": any(back.source == dep.name for back in coupled.get(one.source, ())),
        }
        for one in coupled.get(dep.name, ())
    ]


def _labels(attempt: Any) -> tuple[str, str | None]:
    return attempt.skill[: load.SKILL_LENGTH], attempt.tenant


def _tenants(memory: _Memory, running: Counter[Any], waiting: Counter[Any], at: float) -> Json:
    for tenant, _ in reversed((running + waiting).most_common(MAX_TENANTS)):
        if tenant is not None:
            memory.saw(tenant, at)
    memory.tenants = {name: t for name, t in memory.tenants.items() if at - t[0] < _TENANTS_KEPT}
    return {
        name: {"in_flight": running[name], "waiting": waiting[name], "refused": refused}
        for name, (_, refused) in memory.tenants.items()
    }


def _fallback(fallback: object) -> str | None:
    return fallback if fallback is None or isinstance(fallback, str) else "a function"


def _affected(runtime: Runtime) -> dict[str, list[str]]:
    """What leans on each dependency, as far as the configuration tells."""
    config = runtime.config
    affected: dict[str, list[str]] = {}
    for name, words in chain(
        ((b, f"plan {n} ({role})") for n, p in config.plan.items() for b, role in p.roles.items()),
        ((n, f"tools {', '.join(d.tools)}") for n, d in config.dependency.items() if d.tools),
        ((d.fallback, f"the fallback of {n}") for n, d in config.dependency.items()),
    ):
        if isinstance(name, str):
            affected.setdefault(name, []).append(words)
    return affected
