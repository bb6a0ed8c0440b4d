"""Which peer takes a call, and what a call's ending does to that peer."""

from collections.abc import Collection
from dataclasses import dataclass
from random import Random
from typing import Protocol

from seawall._config.dependency import DependencySettings
from seawall._policy.breaker import CLOSED, HALF_OPEN, NO_EPOCH, OPEN
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.peer import Peer

_PROBE_GUESS = 1.0


class Request(Protocol):
    @property
    def tenant(self) -> str | None: ...

    @property
    def pin(self) -> Peer | None:
        """The one peer that may take the call, because it owns the task or session."""

    @property
    def avoid(self) -> Collection[Peer]:
        """Peers on which this call or its input has failed; used only if no other is free."""


@dataclass(frozen=True, slots=True)
class Change:
    """A peer's change of state, for the engine to announce once it has let go of its lock."""

    kind: str
    peer: Peer
    state: str
    reason: str
    seconds: float | None = None
    tenant: str | None = None


class Router:
    """Not thread-safe: the engine calls it under the dependency's lock."""

    def __init__(self, settings: DependencySettings, rng: Random) -> None:
        self.rng = rng
        self.peers: list[Peer] = []
        self.by_url: dict[str | None, Peer] = {}
        self.changes: list[Change] = []
        self.configure(settings)

    def configure(self, settings: DependencySettings) -> None:
        """Take new settings. Peers that stay keep their state."""
        self.settings = settings
        self.slots = settings.slots
        self.peers = [
            self.by_url.get(url) or Peer(url, settings.breaker) for url in settings.peers or [None]
        ]
        self.by_url = {peer.url: peer for peer in self.peers}
        for peer in self.peers:
            peer.breaker.settings = settings.breaker

    def pick(self, request: Request, now: float) -> Peer | None:
        """The best peer that has a free slot and may take this request now."""
        if request.pin is not None:
            usable = self.refusal(request, now) is None and len(request.pin.running) < self.slots
            return request.pin if usable else None
        if len(self.peers) == 1:
            peer = self.peers[0]
            if len(peer.running) >= self.slots:
                return None
            if peer.breaker.state is CLOSED and not peer.rests.unsettled:
                return peer
        free = [
            peer
            for peer in self.peers
            if len(peer.running) < self.slots and self.available(peer, request.tenant, now)
        ]
        if not free:
            return None
        return min(free, key=lambda p: (p in request.avoid, len(p.running), self.rng.random()))

    def available(self, peer: Peer, tenant: str | None, now: float) -> bool:
        """Whether the peer takes fresh work, slots apart."""
        return peer.breaker.admits(now) and peer.rests.until(tenant) <= now

    def refusal(self, request: Request, now: float) -> Failure | None:
        """Why waiting for a slot is pointless, if it is.

        A pinned request reaches an ejected owner, but not a dependency that is open as a whole.
        """
        admitting = [peer for peer in self.peers if peer.breaker.admits(now)]
        if not admitting:
            first = min((peer.breaker for peer in self.peers), key=lambda b: b.until)
            wait = first.until - now if first.until > now else _PROBE_GUESS
            return refusal(Fault.OPEN, first.cause, wait)
        candidates = admitting if request.pin is None else [request.pin]
        until = min(peer.rests.until(request.tenant) for peer in candidates)
        if until <= now:
            return None
        own = any(peer.rests.everyone.until <= now for peer in candidates)
        return refusal(Fault.RESTING, "it asked for a rest", until - now, tenant_only=own)

    def start(self, peer: Peer, holder: object, now: float) -> int:
        """Give `holder` a slot. Returns the epoch in which its result will count."""
        peer.running[holder] = now
        breaker = peer.breaker
        if breaker.state is not CLOSED:
            if not breaker.admits(now):
                return NO_EPOCH
            was_open = breaker.state is OPEN
            breaker.start_probe(now)
            if was_open:
                self.changes.append(Change("breaker", peer, HALF_OPEN, "sending one probe"))
        return breaker.epoch

    def succeeded(self, peer: Peer, epoch: int, latency: float, now: float) -> None:
        peer.health.latencies.append(latency)
        self._count(peer, epoch, None, latency, now)

    def failed(self, peer: Peer, epoch: int, fault: Fault, latency: float, now: float) -> None:
        """Record a fault that counts against the peer."""
        self._count(peer, epoch, fault, latency, now)

    def no_verdict(self, peer: Peer, epoch: int, fault: Fault, latency: float, now: float) -> None:
        """Record an ending that is not the peer's fault. Another call may probe in its place."""
        if epoch == peer.breaker.epoch:
            peer.breaker.probing = False

    def _count(
        self, peer: Peer, epoch: int, fault: Fault | None, latency: float, now: float
    ) -> None:
        breaker = peer.breaker
        if epoch != breaker.epoch:
            return
        if breaker.state is CLOSED:
            if cause := breaker.count(fault, latency):
                self.open(peer, cause, now)
        elif fault is not None:
            self.open(peer, "the probe failed", now)
        elif breaker.is_slow(latency):
            self.open(peer, "the probe was slow", now)
        else:
            self.close(peer, "the probe succeeded", now)

    def open(self, peer: Peer, cause: str, now: float, seconds: float | None = None) -> None:
        if seconds is None:
            seconds = self.settings.breaker.cooldown if self.settings.breaker else 0.0
        peer.breaker.open(cause, now + seconds, now)
        peer.ejections += 1
        self.changes.append(Change("breaker", peer, OPEN, cause, seconds))

    def close(self, peer: Peer, cause: str, now: float) -> None:
        peer.breaker.close(now)
        self.changes.append(Change("breaker", peer, CLOSED, cause))

    def rest(
        self, peer: Peer, seconds: float | None, tenant: str | None, tenant_only: bool, now: float
    ) -> float:
        """Rest a peer that has throttled a call. Returns how long the rest has to run."""
        rest = peer.rests.of(tenant, tenant_only)
        before = rest.until
        rest.extend(seconds, self.settings.max_rest, now)
        if rest.until > max(before, now):
            state = "resting" if before <= now else "extended"
            whom = tenant if tenant_only else None
            change = Change("rest", peer, state, "it is rate limiting", rest.until - now, whom)
            self.changes.append(change)
        return max(0.0, rest.until - now)

    def p95(self, peer: Peer) -> float | None:
        """The p95 of recent successes, by which a call on `peer` is judged slow."""
        return peer.health.p95()
