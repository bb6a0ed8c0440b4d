"""Limits, rates, paces and narrow breakers in a snapshot, and how processes' views are joined.

    "rates":        [{"amount", "seconds", "used"}]
    "tenant_rates": [{"tenant", "amount", "seconds", "used"}], the fullest first
    "paces":        [{"tenant", "skill", "rate", "source"}]
    "scopes":       [{"kind", "peer", "tenant", "skill", "cause", "seconds"}]

A pace's `rate` is in calls a second, and its `source` is "429s" or "headers". A scope's `kind` is
"breaker" or "rest", and `seconds` is the time to its next probe or its end: 0 if that has come. A
`tenant` or `skill` of None stands for all, and a `tenant` of "" for calls that have none.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from heapq import nlargest
from itertools import islice
from operator import itemgetter

from seawall._config.limits import PRIORITIES
from seawall._config.values import public_url
from seawall._engine.api import DependencyState, Pacing
from seawall._policy.balancing.router import Router
from seawall._policy.blame_scope import WHOLE, BlameScope
from seawall._policy.limits.window import Window
from seawall._services.monitoring.counts import Json

#: The most rows in each list.
MAX_ROWS = 20
#: Rates are read for this many of the tenants that called last.
_LOOKED_AT = 256
#: A rest is listed for this long after its end, since most are over before anyone looks.
_LINGERS = 60.0
SKILL_LENGTH = 100

#: For the snapshots of a release that has none of this.
DEFAULTS: Json = {
    **dict.fromkeys(("rates", "tenant_rates", "paces", "scopes"), ()),
    "scope_counts": {"breaker": 0, "rest": 0},
    "waiting_by_priority": {},
    "held": 0,
    "rate_pinned": False,
}


def of_load(dep: DependencyState, at: float) -> Json:
    """Under the dependency's lock."""
    admission, router = dep.admission, dep.admission.router
    tenants = islice(reversed(admission.tenant_rates.tenants.items()), _LOOKED_AT)
    own = ({"tenant": name} | _use(window, at) for name, windows in tenants for window in windows)
    paces = [
        _named(WHOLE if router.scopes.is_everyone(scope) else scope)
        | {"rate": rate, "source": source}
        for scope, rate, source in dep.extension(Pacing).rates(at)
    ]
    scopes = list(_scopes(router, at))
    in_force = Counter(row["kind"] for row in scopes if row["seconds"] or row["kind"] == "breaker")
    return {
        "limit": router.overload.total_limit(at),
        "held": admission.line.held,
        "waiting_by_priority": dict(zip(PRIORITIES, admission.line.by_priority(), strict=True)),
        "rates": [_use(window, at) for window in admission.rate.windows],
        "rate_pinned": dep.overridden.rate is not None,
        "tenant_rates": nlargest(MAX_ROWS, (row for row in own if row["used"]), key=share_used),
        "paces": nlargest(MAX_ROWS, paces, key=_widest("rate")),
        "scopes": _some_of_each(scopes),
        "scope_counts": {kind: in_force[kind] for kind in ("breaker", "rest")},
    }


def by_limit(shed: Counter[tuple[str, int]]) -> Json:
    """A count of refusals as {LIMIT: {PRIORITY: calls}}."""
    nested: Json = {}
    for (limit, priority), count in shed.items():
        nested.setdefault(limit, {})[PRIORITIES[priority]] = count
    return nested


def by_priority(shed: Json) -> dict[str, int]:
    return {name: sum(own.get(name, 0) for own in shed.values()) for name in PRIORITIES}


def share_used(row: Json) -> float:
    return float(row["used"] / row["amount"])


def _use(window: Window, at: float) -> Json:
    window.expire(at)
    return {"used": window.used, **window.rate._asdict()}


def _named(scope: BlameScope) -> Json:
    return {"tenant": scope.tenant, "skill": scope.skill and scope.skill[:SKILL_LENGTH]}


def _scopes(router: Router, at: float) -> Iterator[Json]:
    rested = dict(router.scopes.rested)
    for peer in router.peers:
        url = public_url(peer.url)
        for scope, breaker in peer.throttles.open_breakers():
            state = {"cause": breaker.cause, "seconds": max(0.0, breaker.until - at)}
            yield {"kind": "breaker", "peer": url} | _named(scope) | state
        for tenant, skill, rest in peer.throttles.rests.items():
            if rest.until > at:
                rested[peer.url, BlameScope(tenant, skill)] = rest
    for (url, scope), rest in rested.items():
        if at < rest.until + _LINGERS:
            state = {"cause": rest.why, "seconds": max(0.0, rest.until - at)}
            yield {"kind": "rest", "peer": public_url(url)} | _named(scope) | state


def _widest(then: str) -> Callable[[Json], tuple[bool, bool, float]]:
    return lambda row: (not row["tenant"], row["skill"] is None, row[then])


def _some_of_each(scopes: Sequence[Json]) -> list[Json]:
    of_kind = ([row for row in scopes if row["kind"] == kind] for kind in ("breaker", "rest"))
    return [row for rows in of_kind for row in nlargest(MAX_ROWS, rows, key=_widest("seconds"))]


def joined(parts: Sequence[Json]) -> Json:
    """Of several processes. Each has the fleet's count of a rate, and paces of its own."""

    def rows(name: str) -> Iterator[Json]:
        return (row for part in parts for row in part[name])

    paces: dict[Hashable, Json] = {}
    for part in parts:
        # In one process, paces for the same calls all apply, so the slowest counts.
        own = _most(part["paces"], lambda row: -row["rate"], "tenant", "skill")
        for row in own:
            known = paces.get(key := (row["tenant"], row["skill"]), {"rate": 0.0})
            paces[key] = row | {"rate": row["rate"] + known["rate"]}
    of_tenants = _most(rows("tenant_rates"), share_used, "tenant", "seconds")
    scopes = _most(rows("scopes"), itemgetter("seconds"), "kind", "peer", "tenant", "skill")
    return {
        "rates": sorted(_most(rows("rates"), share_used, "seconds"), key=itemgetter("seconds")),
        "rate_pinned": any(part["rate_pinned"] for part in parts),
        "tenant_rates": nlargest(MAX_ROWS, of_tenants, key=share_used),
        "paces": nlargest(MAX_ROWS, paces.values(), key=_widest("rate")),
        "scopes": _some_of_each(scopes),
        "scope_counts": {
            kind: max(part["scope_counts"][kind] for part in parts) for kind in ("breaker", "rest")
        },
    }


def _most(rows: Iterable[Json], measure: Callable[[Json], float], *same: str) -> list[Json]:
    """Of the rows that agree in these keys, the one that measures most."""
    kept: dict[Hashable, Json] = {}
    for row in rows:
        key = itemgetter(*same)(row)
        kept[key] = max(kept.get(key, row), row, key=measure)
    return list(kept.values())
