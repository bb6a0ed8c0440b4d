"""Tells a dependency's learned paces of 429s and rate-limit headers.

They are among its limits only while there is one, so other calls run none of this.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

from seawall._engine.lease import Lease
from seawall._engine.runtime import DependencyState
from seawall._policy.blame_scope import BlameScope, scope_of
from seawall._policy.breaker import CLOSED
from seawall._policy.limits.limit import LOW, Ticket
from seawall._policy.limits.pace import Pace
from seawall._policy.limits.paces import MAX_PACES, Paces
from seawall._policy.limits.pool_quota import PoolQuota
from seawall._policy.rate_headers import Quota
from seawall._util.bounded import FairMap
from seawall._util.clock import now as clock

_SWEEP_EVERY = 5.0
#: The headers of a larger pool are not added up, since that is done for each answer.
_MOST_PEERS = 16


class Pacing(Paces):
    def __init__(self, dep: DependencyState) -> None:
        super().__init__(dep.admission.router.scopes.is_everyone)
        self._dep = dep
        self._sweep_at = 0.0
        self._has_quota = False
        self._pools: FairMap[str | None, PoolQuota] = FairMap(MAX_PACES)

    @property
    def is_off(self) -> bool:
        """A stated rate takes the place of any pace, and so does an override that lifts it."""
        return bool(self._dep.settings.rate) or self._dep.overridden.rate is not None

    def around(self, ticket: Ticket) -> Iterator[tuple[BlameScope, Pace]]:
        return iter(()) if self.is_off else super().around(ticket)

    def throttled(
        self, lease: Lease, scope: BlameScope, rest: float, is_guess: bool, now: float
    ) -> None:
        """Under the lock. `fit` must follow, once that is released."""
        router = self._dep.admission.router
        if self.is_off:
            self._dep.admission.rate.throttled()
            return
        for _, pace in self.around(lease):
            pace.rejected()
        # Another peer's quota is no reason to slow down.
        others = (peer for peer in router.peers if peer is not lease.peer)
        if not any(router.available(peer, lease.tenant, now, lease.skill) for peer in others):
            seated = lease.peer.running.get(lease.lender or lease, lease.started)
            pace = self._pace(scope, now)
            pace.throttled(seated, rest, is_guess, now)
            self._has_quota |= pace.quota is not None

    def told(self, lease: Lease, quota: Quota, now: float) -> None:
        admission, scope = self._dep.admission, scope_of(lease.tenant, lease.skill)
        with admission.lock:
            admission.router.scopes.meet(lease.tenant, lease.skill, now)
            newest = reversed(lease.peer.running.values())
            later = sum(1 for _ in takewhile(lambda started: started > lease.started, newest))
            if admission.router.lone is None:
                own = quota._replace(remaining=max(0.0, quota.remaining - later))
                if (total := self._of_pool(lease, scope, own, now)) is None:
                    return
                quota, later = total, 0
            is_new = self.by_scope.get(*scope) is None
            if self.is_off or (is_new and lease.priority != LOW and quota.remaining > later):
                return
            self._pace(scope, now).told(quota, lease.started, later, now)
        self.fit()

    def _of_pool(self, lease: Lease, scope: BlameScope, quota: Quota, now: float) -> Quota | None:
        peers = self._dep.admission.router.peers
        if len(peers) > _MOST_PEERS:
            return None
        pool = self._pools.get(*scope) or PoolQuota()
        self._pools.put(*scope, pool, scope.weight)
        pool.told(lease.peer, quota, now)
        return pool.total([peer for peer in peers if peer.breaker.state is CLOSED], now)

    def _pace(self, scope: BlameScope, now: float) -> Pace:
        pace, admission = self.by_scope.get(*scope), self._dep.admission
        if pace is None or pace.is_idle(now):
            served = self._dep.counters.served() + admission.in_flight - 1
            pace = Pace(self._dep.created, served if self._is_everyone(scope) else 0)
        self.by_scope.put(*scope, pace, scope.weight)
        return pace

    def acquire(self, ticket: Ticket, now: float) -> None:
        super().acquire(ticket, now)
        if now >= self._sweep_at and isinstance(ticket, Lease):
            self._sweep_at = now + _SWEEP_EVERY
            self.forget_idle(now)
            self._has_quota = any(pace.quota for _, _, pace in self.by_scope.items())
            ticket.callbacks += (self.fit,)

    def fit(self) -> None:
        """Put the paces in force, or take them out. Call with no lock held."""
        admission, settings, now = self._dep.admission, self._dep.settings, clock()
        with admission.lock:
            if self.is_off:
                self.by_scope.clear()
            wanted = bool(self.by_scope.weight)
            # A quota that 429s have shown is waited for as a stated rate is, unless there is a
            # fallback: that answers at once, which its callers may count on.
            self.waits_out_rests = wanted and self._has_quota and settings.fallback is None
        for limit in (self, self.shared_low):
            admission.set_limit(limit, wanted, now)

    def rates(self, now: float) -> Iterator[tuple[BlameScope, float, str]]:
        """The calls a second that each scope is held to, and what showed that. Hold the lock."""
        for tenant, skill, pace in () if self.is_off else self.by_scope.items():
            known = (pace.rate(now), "429s"), (pace.told_rate(now), "headers")
            if rates := [(rate, source) for rate, source in known if rate]:
                yield BlameScope(tenant, skill), *min(rates)
