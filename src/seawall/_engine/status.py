"""Frozen snapshots of a wall's state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING

from seawall._policy.breaker import CLOSED, HALF_OPEN, OPEN, BreakerState
from seawall._policy.peer import Peer

if TYPE_CHECKING:
    from seawall._engine.partition import Partition


@dataclass(frozen=True, slots=True, kw_only=True)
class PeerStatus:
    """Times are in seconds, counted from the moment of the snapshot."""

    url: str | None
    in_flight: int
    breaker: BreakerState
    #: Why the breaker is not closed, and when it will let a probe through.
    cause: str
    next_probe: float | None
    resting: float
    oldest_call: float
    outcomes: Mapping[str, int]


@dataclass(frozen=True, slots=True, kw_only=True)
class DependencyStatus:
    """`slots` is for one peer; the other numbers cover all peers and cells."""

    name: str
    mode: str
    slots: int
    in_flight: int
    waiting: int
    #: Threads and remote tasks that still hold a slot after their caller has had its answer.
    abandoned: int
    breaker: BreakerState
    #: Calls by status, before any fallback.
    outcomes: Mapping[str, int]
    #: What observe mode would have refused or cut, by status.
    observed: Mapping[str, int]
    retries: int
    hedges: int
    fallbacks: int
    peers: tuple[PeerStatus, ...]


def status_of(partition: Partition, now: float) -> DependencyStatus:
    if partition.cells:
        return _of_cells(partition, [status_of(cell, now) for cell in partition.cells.values()])
    admission, counters = partition.admission, partition.counters
    with admission.lock:
        peers = tuple(_of_peer(peer, now) for peer in admission.router.peers)
        held_open = partition.overridden.breaker == "open"
        return DependencyStatus(
            name=partition.name,
            mode="observe" if partition.observing else "enforce",
            slots=partition.settings.slots,
            in_flight=admission.in_flight,
            waiting=len(admission.line.waiters),
            abandoned=counters.abandoned,
            breaker=OPEN if held_open else _best(peer.breaker for peer in peers),
            outcomes=MappingProxyType(counters.calls.by_status()),
            observed=MappingProxyType({s.value: n for s, n in counters.observed.items()}),
            retries=counters.retries,
            hedges=counters.hedges,
            fallbacks=counters.fallbacks,
            peers=peers,
        )


def _of_peer(peer: Peer, now: float) -> PeerStatus:
    breaker = peer.breaker
    due = breaker.state is OPEN and now >= breaker.until
    return PeerStatus(
        url=peer.url,
        in_flight=len(peer.running),
        breaker=HALF_OPEN if due else breaker.state,
        cause=breaker.cause,
        next_probe=None if breaker.state is CLOSED else max(0.0, breaker.until - now),
        resting=max(0.0, peer.rests.everyone.until - now),
        oldest_call=peer.oldest_age(now),
        outcomes=MappingProxyType(peer.attempts.by_status()),
    )


def _best(states: Iterable[BreakerState]) -> BreakerState:
    """A dependency is open only when all its peers are."""
    return min(states, key=(CLOSED, HALF_OPEN, OPEN).index)


def _of_cells(partition: Partition, cells: list[DependencyStatus]) -> DependencyStatus:
    def total(counts: Iterable[Mapping[str, int]]) -> Mapping[str, int]:
        summed: Counter[str] = Counter()
        for count in counts:
            summed.update(count)
        return MappingProxyType(dict(summed))

    return DependencyStatus(
        name=partition.name,
        mode="observe" if partition.observing else "enforce",
        slots=partition.settings.slots,
        in_flight=sum(cell.in_flight for cell in cells),
        waiting=sum(cell.waiting for cell in cells),
        abandoned=sum(cell.abandoned for cell in cells),
        breaker=_best(cell.breaker for cell in cells),
        outcomes=total(cell.outcomes for cell in cells),
        observed=total(cell.observed for cell in cells),
        retries=sum(cell.retries for cell in cells),
        hedges=sum(cell.hedges for cell in cells),
        fallbacks=sum(cell.fallbacks for cell in cells),
        peers=tuple(peer for cell in cells for peer in cell.peers),
    )
