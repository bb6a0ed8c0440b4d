"""One dependency's slots: taking one that is free, and giving it back.

One lock guards the router, the limits, the queue and the counters, so threads and several event
loops share the same slots. Nothing that a user wrote runs under it.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from random import Random
from typing import Any, Protocol

from seawall._config.dependency import DependencySettings
from seawall._engine.lease import Lease
from seawall._policy.balancing.changes import Change
from seawall._policy.balancing.router import Request, Router
from seawall._policy.budget import Budget
from seawall._policy.counters import Counters
from seawall._policy.faults import Fault
from seawall._policy.limits.fair_queue import FairQueue
from seawall._policy.limits.limit import NORMAL, Limit
from seawall._policy.limits.parking import Parking
from seawall._policy.limits.priorities import Priorities
from seawall._policy.limits.rate import RateLimit, TenantRateLimit
from seawall._policy.limits.tenant_cap import TenantCaps

_HOLD_WEIGHT = 0.2
_MAX_CALLERS = 2000

_Callbacks = tuple[Callable[[], object], ...]


class Asker(Request, Protocol):
    @property
    def budget(self) -> Budget: ...


class Slots(ABC):
    """`Line` adds the waiting. `on_change` hears the router's changes with no lock held."""

    def __init__(
        self,
        settings: DependencySettings,
        counters: Counters,
        rng: Random,
        on_change: Callable[[Change], object],
    ) -> None:
        self.settings = settings
        self.counters = counters
        self._on_change = on_change
        # Reentrant, because the collector may close an abandoned call while this thread holds it.
        self.lock = threading.RLock()
        self.router = Router(settings, rng)
        self.line: FairQueue[Any] = FairQueue()
        self.parking = Parking(self.line)
        self.priorities = Priorities()
        self.tenant_caps = TenantCaps(lambda: self.usual_hold)
        self.tenant_rates = TenantRateLimit()
        self.rate = RateLimit()
        self._stated: tuple[Limit, ...] = ()
        self._added: tuple[Limit, ...] = ()
        #: Those in force. Each tenant's own come first, so that it pays for its own flood.
        self.limits: tuple[Limit, ...] = ()
        #: Whether a call must be asked more than whether a slot is free.
        self._has_rules = self._has_priorities = False
        self.in_flight = 0
        #: The tenants that have given back a slot since on-call last took this set.
        self.callers: set[str] = set()
        #: A moving average of how long slots are held.
        self.usual_hold: float | None = None
        #: Whether calls are refused because an override holds the breaker open or the wall closed.
        self.is_shut = False
        self.observing = False

    def configure(self, settings: DependencySettings, now: float, pinned: int | None) -> None:
        """Call under the lock. `pinned` takes the place of the adaptive limit."""
        self.settings = settings
        self.router.overload.pinned, self.router.overload.observing = pinned, self.observing
        self.rate.observing = self.tenant_rates.observing = self.observing
        own = (self.tenant_caps, self.tenant_rates, self.rate)
        self._stated = tuple(limit for limit in own if limit.configure(settings))
        self._has_priorities = self.priorities.configure(settings)
        self._list_limits()
        self.router.configure(settings, now)

    def _list_limits(self) -> None:
        self.limits = tuple(sorted([*self._stated, *self._added], key=lambda limit: limit.shared))
        self._has_rules = self._has_priorities or bool(self.limits) or self.observing

    def set_limit(self, limit: Limit, wanted: bool, now: float) -> None:
        """Put a service's own limit in force, or take it out."""

        def change(_: Router) -> None:
            others = tuple(other for other in self._added if other is not limit)
            self._added = (*others, limit) if wanted else others
            self._list_limits()

        if wanted != (limit in self._added):
            self.update(change, now)

    @abstractmethod
    def review_line(self, now: float) -> None:
        """After a change of state: serve who can now be served, and refuse who never will be."""

    @abstractmethod
    def _serve_next(self, now: float) -> None:
        """A slot is free, or can be borrowed again."""

    # Taking a slot

    def take_if_free(self, lease: Lease, asker: Asker, now: float) -> bool:
        """Give the lease a slot, if that needs no waiting. This is all that most calls need."""
        self.lock.acquire()  # Twice as fast as `with`, here and wherever every call passes.
        try:
            if self.is_shut:
                return False
            if self._has_rules or asker.budget.priority is not None:
                lease.priority = self.priorities.of(asker.budget, lease.tenant)
                if self.line.held or self._held_by(lease, now) or not self._seat(lease, asker, now):
                    return False
                if self.observing and self.router.overload.would_hold(lease.peer, now):
                    self.counters.held += 1
            elif self.router.seat(lease, asker, now):
                self.in_flight += 1
            else:
                return False
        finally:
            self.lock.release()
        if self.router.changes:
            self.announce()
        return True

    def _held_by(self, lease: Lease, now: float) -> tuple[Limit, float] | None:
        """The first limit that makes the lease wait, and for how long."""
        for limit in self.limits:
            if wait := limit.wait(lease, now):
                return limit, wait
        return None

    def _seat(self, lease: Lease, request: Request, now: float) -> bool:
        if not self.router.seat(lease, request, now):
            return False
        self.in_flight += 1
        self._acquire(lease, now)
        return True

    def _acquire(self, lease: Lease, now: float) -> None:
        for limit in self.limits:
            if (permit := limit.acquire(lease, now)) is not None:
                lease.permits += (permit,)
        if lease.priority != NORMAL and not lease.loan:
            lease.permits += (self.priorities.acquire(lease),)

    # Giving it back

    def succeeded(self, lease: Lease, now: float, overran: Fault | None = None) -> bool:
        """Record a success and let go of the slot. False if the lease had its verdict already.

        `overran` is what observe mode would have cut it as, which the router goes by.
        """
        router = self.router
        self.lock.acquire()
        try:
            if lease.finished:
                return False
            lease.finished = True
            self.counters.calls.ok += 1
            router.succeeded(lease, now, overran)
            if router.changes:
                self.review_line(now)
            callbacks = self._drop(lease, now)
        finally:
            self.lock.release()
        if callbacks or router.changes:
            self._after(callbacks)
        return True

    def finish(self, lease: Lease, now: float, record: Callable[[float], object]) -> bool:
        """`succeeded`, for any other verdict. `record` runs under the lock, and is given `now`."""
        with self.lock:
            if lease.finished:
                return False
            lease.finished = True
            record(now)
            if self.router.changes:
                self.review_line(now)
            callbacks = self._drop(lease, now)
            if lease.holds and lease.abandoned:
                self.counters.abandoned += 1
                self.counters.abandoned_total += 1
        self._after(callbacks)
        return True

    def add_hold(self, lease: Lease) -> None:
        with self.lock:
            if not lease.holds:
                raise RuntimeError("this attempt's slot has been freed")
            lease.holds += 1

    def drop_hold(self, lease: Lease, now: float) -> None:
        with self.lock:
            callbacks = self._drop_extra(lease, now)
        self._after(callbacks)

    def _drop_extra(self, lease: Lease, now: float) -> _Callbacks:
        if lease.abandoned and lease.holds == 1:
            self.counters.abandoned -= 1
        return self._drop(lease, now) if lease.holds else ()  # A fork has freed it otherwise.

    def _drop(self, lease: Lease, now: float) -> _Callbacks:
        """Drop one hold. Returns the callbacks of the leases that this ends."""
        if lease.holds > 1:
            lease.holds -= 1
            return ()
        lease.holds = 0
        if callbacks := lease.callbacks:
            lease.callbacks = ()
        if permits := lease.permits:
            lease.permits = ()
            for permit in permits:
                permit.settle(lease, now)
            if self.parking.spots:
                self.parking.wake(lease.tenant)
        if (lender := lease.lender) is not None:
            lender.borrower = None
            self._serve_next(now)
            return callbacks + self._drop_extra(lender, now)
        held = now - lease.peer.running.pop(lease)
        usual = self.usual_hold
        self.usual_hold = held if usual is None else usual + (held - usual) * _HOLD_WEIGHT
        self.in_flight -= 1
        if lease.tenant is not None and len(callers := self.callers) < _MAX_CALLERS:
            callers.add(lease.tenant)
        if self.line.waiters:
            self._serve_next(now)
            if self.router.changes:
                self.review_line(now)
        return callbacks

    def _after(self, callbacks: _Callbacks) -> None:
        for callback in callbacks:
            callback()
        self.announce()

    # From outside the call path

    def announce(self) -> None:
        """Tell of the router's changes. Call with the lock released."""
        if not self.router.changes:
            return
        with self.lock:
            changes, self.router.changes = self.router.changes, []
        for change in changes:
            self._on_change(change)

    def has_more(self, tenant: str | None, now: float) -> None:
        """A limit of this tenant, or with None of all, has gained room from outside."""
        with self.lock:
            self.parking.wake(tenant)
            self._serve_next(now)
        self.announce()

    def update(self, change: Callable[[Router], object], now: float) -> None:
        """Change the router, as a reload or another process does."""
        with self.lock:
            change(self.router)
            self.review_line(now)
        self.announce()
