"""Calls that cannot have a slot at once: who waits, for how long, and who is refused.

A call that only lacks a slot waits for `wait`, in one of the `queue` places. One that a limit holds
back, or whose slot a call of lower priority has, waits for as long as its budget and its timeout
leave it a fair chance to finish. If a limit can tell that this will not be enough, it refuses at
once, and says when to come back. Each slot that an adaptive limit withholds is one more place to
wait in, so the limit changes where calls wait, and not how many may.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Container

from seawall._engine.lease import Lease
from seawall._engine.line import Caller, Line, Waiter
from seawall._policy.budget import LEAST_TIME
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.limits.fair_queue import Place
from seawall._policy.limits.limit import LOW
from seawall._util.signal import Signal

__all__ = ["Admission", "Caller", "Waiter"]

#: How many calls the limits may hold back at once, besides those in `queue`.
MAX_HELD = 10_000
#: A timer may fire a moment early, and must not be set again for no time at all.
_LEAST_SLEEP = 0.001
#: The limits at which low priority gives way, and so is refused while there is room for others.
_BY_PRIORITY = frozenset(("slots", "limit", "rate", "tenant_rate", "tokens", "pace"))


def _mark(refused: Failure, lease: Lease) -> None:
    refused.low_only = lease.priority == LOW and refused.limit in _BY_PRIORITY


class Admission(Line):
    #: While it is shut: the refusal for a call, unless that is let in all the same.
    why_shut: Callable[[Caller], Failure | None]

    # Arriving

    def take(
        self, lease: Lease, call: Caller, lender: Lease | None, *, wait: bool = True
    ) -> Waiter | None:
        """Give the lease a slot, or return its place in the queue, or raise the refusal."""
        with self.lock:
            answer = self._decide(lease, call, lender, wait, call.clock())
        self.announce()
        if isinstance(answer, Failure):
            _mark(answer, lease)
            try:
                raise answer
            finally:
                del answer  # Its traceback holds this frame.
        return answer

    def at_cap(self, tenant: str) -> Failure | None:
        """For a front that has not read a request yet: the refusal for its tenant's cap."""
        return self.tenant_caps.at_cap(tenant, self.line.in_lane(tenant), may_wait=True)

    def _decide(
        self, lease: Lease, call: Caller, lender: Lease | None, wait: bool, now: float
    ) -> Waiter | Failure | None:
        lease.priority = self.priorities.of(call.budget, call.tenant)
        if now >= self._wake_at:
            self._serve_all(now)
        borrows = self._would_borrow(lease, call, lender, now)
        held = bool(self._held_by(lease, now)) or (self._blocked <= lease.priority and not borrows)
        lane = call.budget.run if call.tenant is None else call.tenant
        place = Place(lane, lease.priority, held, self.priorities.weight(call.tenant))
        patience = self._fair_chance(call, now) - now if wait else 0.0
        refused = self.why_shut(call) if self.is_shut and not borrows else None
        refused = refused or self._over_limit(lease, place, patience, now)
        if refused is None and not held and self._start_at_once(lease, call, lender, now):
            return None
        refused = refused or self._hopeless(call, patience, now)
        if self.observing and wait:
            self._observe(lease, call, lender, refused, held, now)
            return None
        if refused is not None:
            return refused
        if not wait:
            return self._busy("no slot is free", now)
        if not held and self._rest_left(call, now):
            place = place._replace(held=True)
        return self._queue(Waiter(lease, call, lender, now), place, now)

    def _start_at_once(self, lease: Lease, call: Caller, lender: Lease | None, now: float) -> bool:
        if self._start(lease, call, lender, now):
            return True
        router = self.router
        if not router.overload.watched:
            return False
        for peer in router.overload.sparing(call.skill):
            if call.pin in (None, peer) and router.available(peer, call.tenant, now, call.skill):
                router.start(peer, lease, now)
                self.in_flight += 1
                self._acquire(lease, now)
                return True
        router.overload.held(now)  # This may raise a limit, and then those who wait go first.
        if not router.has_room(now):
            return False
        self._serve_all(now)
        return not self._held_by(lease, now) and self._start(lease, call, lender, now)

    def _queue(self, waiter: Waiter, place: Place, now: float) -> Waiter | Failure:
        call, withheld = waiter.call, self.router.overload.withheld()
        places = (
            MAX_HELD if place.held else withheld + self.settings.queue * (self.settings.wait > 0)
        )
        if not places:
            return self._busy("no slot is free", now)
        if (full := self._make_room(waiter.lease, place, places, now)) is not None:
            return full
        if place.held or withheld:
            waiter.until = self._fair_chance(call, now)
            self.counters.held += 1
        elif now < self.router.overload.shedding.until:
            waiter.until = min(now + self.settings.wait, self._fair_chance(call, now))
        else:
            waiter.until = min(now + self.settings.wait, call.deadline)
        self._join(waiter, place)
        if place.held:
            self._serve_all(now)
        return waiter

    def _fair_chance(self, call: Caller, since: float) -> float:
        """The last moment at which starting the call is worth it."""
        left = call.deadline - since
        needs = max(self._latency(call), 2 * LEAST_TIME)  # With less, it is refused all the same.
        return since + min(call.timeout, max(left - needs, left / 2))

    def _over_limit(
        self, lease: Lease, place: Place, patience: float, now: float
    ) -> Failure | None:
        for limit in self.limits:
            if limit.shared:
                ahead = self.line.ahead_of(place) if place.held else 0
            else:
                ahead = self.line.in_lane(place.lane)
            if (refused := limit.refusal(lease, ahead, patience, now)) is not None:
                if refused.retry_after is not None and limit in self._stated:
                    # Whoever comes back then must find room in the other stated limits as well.
                    waits = (other.wait(lease, now) for other in self._stated)
                    refused.retry_after = max([refused.retry_after, *filter(math.isfinite, waits)])
                return refused
        return None

    def _hopeless(self, call: Caller, patience: float, now: float) -> Failure | None:
        """Why no peer will take the call within its patience."""
        refused = self.router.refusal(call, now)
        return None if 0 < self._rest_left(call, now) <= patience else refused

    def _make_room(self, lease: Lease, place: Place, most: int, now: float) -> Failure | None:
        held = self.line.held
        taken = held if place.held else len(self.line.waiters) - held
        if taken < most:
            return None
        if (displaced := self.line.displaced_by(place)) is None:
            over = self._over_limit(lease, place, 0.0, now) if place.held else None
            return over or self._busy(f"the queue of {most} is full", now)
        outranked = displaced.lease.priority > place.priority
        why = (
            "a call of higher priority took its place"
            if outranked
            else "the queue is shared in turn"
        )
        own = self.line.waiters[displaced]
        over = self._over_limit(displaced.lease, own, 0.0, now) if place.held else None
        failure = over or self._busy(why, now)
        failure.tenant_only = True
        self._refuse(displaced, failure)
        return None

    def _observe(
        self,
        lease: Lease,
        call: Caller,
        lender: Lease | None,
        refused: Failure | None,
        held: bool,
        now: float,
    ) -> None:
        """Admit a call that enforcing would have queued or refused, and count what it would do."""
        slots = self.settings.slots * len(self.router.peers)
        ahead = self.in_flight - slots
        if refused is None and (ahead >= 0 or not held):
            wait = self._estimate(max(0, ahead), now)
            if max(0, ahead) >= self.settings.queue or wait > self.settings.wait:
                refused = refusal(Fault.BUSY, "", limit="slots")
        if lender is not None and lease.loan:
            lender.lend(lease, now)
        else:
            peer = call.pin or min(self.router.peers, key=lambda peer: len(peer.running))
            self.router.start(peer, lease, now)
            self.in_flight += 1
        if refused is None:
            self.counters.held += held
            self._acquire(lease, now)
        else:
            self.counters.observed[refused.status] += 1
            if refused.limit and refused.fault is not Fault.OPEN:
                self.counters.would_shed[refused.limit, lease.priority] += 1
            for limit in self.limits:
                limit.let_through(lease, now)

    # Waiting

    async def wait(self, waiter: Waiter) -> Failure | None:
        """Returns the refusal, if the waiter's lease gets no slot."""
        call = waiter.call
        try:
            while (seconds := self._next_sleep(waiter, call.clock())) is not None:
                await waiter.signal.wait(seconds)
        except BaseException:
            with self.lock:
                if waiter in self.line.waiters:
                    self._gave_up(waiter, call.clock(), cancelled=True)
                    self._refuse(waiter, refusal(Fault.CANCELLED, ""))
                    self._pass_on_the_clock(call.clock())
            if waiter.refused is None:
                self.finish(waiter.lease, call.clock(), lambda now: self._unused(waiter.lease, now))
            raise
        self.announce()
        if waiter.refused is not None:
            _mark(waiter.refused, waiter.lease)
        return waiter.refused

    def _next_sleep(self, waiter: Waiter, now: float) -> float | None:
        """None once the waiter has its slot or its refusal."""
        with self.lock:
            if now + _LEAST_SLEEP > self._wake_at:
                self._serve_all(now)
            if waiter in self.line.waiters and now + _LEAST_SLEEP > waiter.until:
                self._time_is_up(waiter, now)
            if waiter not in self.line.waiters:
                self.counters.waits.add(now - waiter.since)
                return None
            waiter.signal = Signal(waiter.call.blocking)
            if waiter is not self._timekeeper:
                return waiter.until - now
            return max(_LEAST_SLEEP, min(waiter.until, self._wake_at) - now)

    def _time_is_up(self, waiter: Waiter, now: float) -> None:
        lease, call, place = waiter.lease, waiter.call, self.line.waiters[waiter]
        self._would_borrow(lease, call, waiter.lender, now)
        held = self._held_by(lease, now)
        if not held and self._blocked > lease.priority and self._serve(waiter, now):
            self._pass_on_the_clock(now)
            return
        last_chance = self._fair_chance(call, waiter.since)
        outranks = self.priorities.outranks_running(lease.priority, self.in_flight)
        if last_chance <= now + _LEAST_SLEEP:
            self._gave_up(waiter, now)
        elif held or outranks or self.router.overload.withheld():
            waiter.until = last_chance
            return
        self._leave(waiter)
        waiter.refused = (
            (self._over_limit(lease, place, 0.0, now) if held or place.held else None)
            or (self.router.refusal(call, now) if place.held else None)
            or self._busy(f"none came free in {now - waiter.since:.3g} s", now)
        )
        self._pass_on_the_clock(now)

    def _gave_up(self, waiter: Waiter, now: float, *, cancelled: bool = False) -> None:
        """It has waited for a slot for as long as its caller would."""
        call, waited = waiter.call, now - waiter.since
        if self.line.waiters[waiter].held or (cancelled and waited <= self._latency(call)):
            return
        lasted = waited if cancelled else min(call.deadline - waiter.since, call.timeout)
        self.router.overload.shedding.lost(lasted, now, cancelled=cancelled)

    # From outside the call path

    def review_line(self, now: float) -> None:
        with self.lock:
            self.parking.wake_all()
            self._serve_all(now)
            for waiter in list(self.line.waiters):
                call = waiter.call
                shut = self.why_shut(call) if self.is_shut else None
                patience = self._fair_chance(call, waiter.since) - now
                if failure := shut or self._hopeless(call, patience, now):
                    self._refuse(waiter, failure)
                elif self._rest_left(call, now):
                    waiter.until = now + patience
            self._pass_on_the_clock(now)

    def after_fork(self, surviving: Container[Lease], now: float) -> None:
        """Free the slots of the calls whose threads a forked child does not have."""
        self.lock, self._is_serving = threading.RLock(), False
        for waiter in list(self.line.waiters):
            self._leave(waiter)
            waiter.refused = self._busy("the process forked", now)
        for peer in self.router.peers:
            for lease in list(peer.running):
                if isinstance(lease, Lease) and lease not in surviving:
                    self.counters.abandoned -= lease.abandoned
                    lease.finished, lease.holds = True, 1
                    self._unused(lease, now)
                    self._drop(lease, now)
