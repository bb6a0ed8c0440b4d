"""The calls that wait for a slot: who is served next, and who wakes when a limit lets one go.

There is no timer of its own. Each waiter sleeps until its own time is up, and one of them, the
timekeeper, wakes sooner if a limit will have room by then.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from itertools import islice
from typing import Protocol

from seawall._engine.lease import Lease
from seawall._engine.slots import Asker, Slots
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.limits.bulkhead import time_to_a_slot
from seawall._policy.limits.fair_queue import FairQueue, LaneKey, Place
from seawall._policy.limits.limit import Limit
from seawall._policy.limits.parking import Parking
from seawall._policy.limits.window import ROUNDING
from seawall._util.signal import Signal

_PEERS_SAMPLED = 16


class Caller(Asker, Protocol):
    """What admission needs to know about a call that may have to wait."""

    blocking: bool
    timeout: float
    deadline: float
    clock: Callable[[], float]

    @property
    def parent(self) -> object: ...

    @property
    def skill(self) -> str: ...


class Waiter:
    __slots__ = ("call", "lease", "lender", "refused", "signal", "since", "until")

    def __init__(self, lease: Lease, call: Caller, lender: Lease | None, now: float) -> None:
        self.lease = lease
        self.call = call
        self.lender = lender
        self.since = self.until = now
        self.signal = Signal(call.blocking)
        self.refused: Failure | None = None

    @property
    def is_tied(self) -> bool:
        """Whether it might be served though no peer has room for fresh work."""
        return self.lender is not None or self.call.pin is not None

    def take_refusal(self) -> Failure:
        """To be raised. Its traceback will hold this waiter, which must not hold it in turn."""
        refused, self.refused = self.refused, None
        assert refused is not None
        return refused


class Line(Slots):
    """`Admission` adds who may join it, and for how long. Every method runs under the lock."""

    line: FairQueue[Waiter]
    parking: Parking[Waiter]
    #: The waiter that wakes when a limit lets the next call go, and when that is.
    _timekeeper: Waiter | None = None
    _wake_at = math.inf
    #: The priority of the first waiter that a shared limit holds back. No lesser may pass it.
    _blocked: float = math.inf
    #: How many waiters are tied.
    _tied = 0
    _is_serving = False

    @cached_property
    def _nested(self) -> Counter[LaneKey]:
        """How many waiters of each lane may borrow a slot, and so pass a limit."""
        return Counter()

    # Joining and leaving

    def _join(self, waiter: Waiter, place: Place) -> None:
        self.line.join(waiter, place)
        if waiter.is_tied:
            self._tied += 1
            self.parking.wake(place.lane)
        if waiter.lender is not None:
            self._nested[place.key] += 1

    def _leave(self, waiter: Waiter, *, served: bool = False) -> None:
        key = self.line.waiters[waiter].key
        if key in self.parking.spots and (served or waiter is self.line.first_of(key)):
            self.parking.unpark(key)
        self.line.leave(waiter, served=served)
        self._tied -= waiter.is_tied
        if waiter.lender is not None and (left := self._nested.pop(key) - 1):
            self._nested[key] = left
        if waiter is self._timekeeper:
            self._timekeeper = None
        if not self.line.waiters:
            self._wake_at = self._blocked = math.inf

    def _refuse(self, waiter: Waiter, failure: Failure) -> None:
        self._leave(waiter)
        waiter.refused = failure
        waiter.signal.set()

    def _busy(self, why: str, now: float) -> Failure:
        again = self._estimate(len(self.line.waiters) - self.line.held, now)
        calls = "1 call is" if self.in_flight == 1 else f"{self.in_flight} calls are"
        running, limit = f"{calls} running", "slots"
        if self.router.overload.withheld():
            running, limit = f"{running}, which is its limit under overload,", "limit"
        wait = min(again, self.settings.attempt_timeout)
        return refusal(Fault.BUSY, f"{running} and {why}", wait, limit=limit)

    def _estimate(self, ahead: int, now: float) -> float:
        peers = self.router.peers
        oldest = max(peer.oldest_age(now) for peer in islice(peers, _PEERS_SAMPLED))
        slots = self.settings.slots * len(peers) - self.router.overload.withheld()
        return time_to_a_slot(self.usual_hold, oldest, ahead, slots)

    def _latency(self, call: Caller) -> float:
        """How long the call is likely to need."""
        return self.router.overload.latency_of(call.skill) or self.usual_hold or 0.0

    def _rest_left(self, call: Caller, now: float) -> float:
        """Under a rate, stated or learned, a peer's rest is only one more reason to wait."""
        waits = any(limit.waits_out_rests for limit in self.limits)
        refused = self.router.refusal(call, now) if waits else None
        if refused is None or refused.fault is not Fault.RESTING:
            return 0.0
        return refused.retry_after or 0.0

    # Giving a slot

    def _would_borrow(self, lease: Lease, call: Caller, lender: Lease | None, now: float) -> bool:
        if lender is not None:
            can = lender.can_lend(call, self.router.lone is None, now)
            lease.loan = lender.loans + 1 if can else 0
        return lease.loan > 0

    def _start(self, lease: Lease, call: Caller, lender: Lease | None, now: float) -> bool:
        if lender is None or not lease.loan:
            return self._seat(lease, call, now)
        lender.lend(lease, now)
        self._acquire(lease, now)
        return True

    def _serve(self, waiter: Waiter, now: float) -> bool:
        """Give a waiter that no limit holds back a slot, if one suits it."""
        lease = waiter.lease
        if not self._start(lease, waiter.call, waiter.lender, now):
            return False
        if not self.line.waiters[waiter].held:
            lease.queued_at = waiter.since
        self._leave(waiter, served=True)
        if not waiter.signal.set():
            waiter.refused = self._busy("its event loop closed", now)
            self._unused(lease, now)
            self._drop(lease, now)
        return True

    def _unused(self, lease: Lease, now: float) -> None:
        lease.queued_at = None
        self.router.ended(lease, Fault.CANCELLED, lease.lender is None, 0.0, now)

    # Whose turn it is

    def _serve_next(self, now: float) -> None:
        # A settled permit or a raised limit may make room for several.
        self._serve_many(now, only_one=not (self.limits or self.router.overload.watched))

    def _serve_all(self, now: float) -> None:
        if not self.is_shut:
            self._serve_many(now, only_one=False)

    def _serve_many(self, now: float, *, only_one: bool) -> None:
        # A waiter whose event loop has closed gives its slot straight back, which leads here again.
        if self._is_serving:
            return
        self._is_serving = True
        try:
            running = self.in_flight
            while self._serve_one(now):
                if only_one and self.in_flight > running:
                    break
        finally:
            self._is_serving = False

    def _serve_one(self, now: float) -> bool:
        """False once there is nothing more to do."""
        soonest, first = self._unpark(now) if self.parking.spots else (math.inf, None)
        return self._serve_newest(now) or self._serve_first(now, soonest, first)

    def _unpark(self, now: float) -> tuple[float, Waiter | None]:
        """Put back the lanes that may move now. Returns when another may, and a waiter of it."""
        soonest, first = self.parking.unpark_due(now)
        for group in self.parking.groups():
            while (waiter := self.parking.first_in(group)) is not None:
                limit, wait = self._held_by(waiter.lease, now) or (None, 0.0)
                if limit is not None and limit.group_of(waiter.lease) is not None:
                    if now + wait < soonest:
                        soonest, first = now + wait, waiter
                    break
                self.parking.unpark(self.line.waiters[waiter].key)
                # One that is held for a reason of its own says nothing of the rest of the group.
                if limit.shared if limit else not self._is_passed_by(waiter.call, now):
                    break
        return soonest, first

    def _is_passed_by(self, call: Caller, now: float) -> bool:
        """Whether others may have a slot that this call cannot."""
        router = self.router
        peers = router.peers if call.pin is None else (call.pin,)
        free = (peer for peer in peers if len(peer.running) < peer.limit)
        suits = any(router.available(peer, call.tenant, now, call.skill) for peer in free)
        return not suits and router.has_room(now)

    def _serve_newest(self, now: float) -> bool:
        """Under overload, pass the turn to a waiter that can still finish."""
        overload = self.router.overload
        shedding = overload.shedding
        if now >= shedding.until or (first := self.line.first_in_turn()) is None:
            return False
        call, waited, crowding = first.call, now - first.since, overload.crowding()
        left = min(call.deadline - now, call.timeout - waited)
        if call.skill not in crowding and shedding.can_wait(waited, left, self._latency(call), now):
            return False
        quick = (other for other in self.line.stand_ins(first) if other.call.skill not in crowding)
        newest = next(quick, None) or next(self.line.stand_ins(first), first)
        if newest is first or newest.is_tied or self._held_by(newest.lease, now):
            return False
        is_same_lane = self.line.waiters[first].lane == self.line.waiters[newest].lane
        if not self._serve(newest, now):
            return False
        if not is_same_lane:
            self.line.end_turn(first)
        return True

    def _serve_first(self, now: float, soonest: float, first: Waiter | None) -> bool:
        """Serve the first waiter that can go. If none can, see that someone wakes when one can."""
        blocked, is_served = math.inf, False
        has_room: bool | None = None
        stuck: list[tuple[Waiter, Limit | None, float]] = []
        for lane in self.line.lanes_in_turn():
            for waiter in lane:
                lease, call = waiter.lease, waiter.call
                borrows = self._would_borrow(lease, call, waiter.lender, now)
                is_tied = borrows or call.pin is not None
                if (blocked < math.inf and not borrows) or (has_room is False and not is_tied):
                    if self._nested if blocked < math.inf else self._tied:
                        continue  # Each would search all the peers again, and find none.
                    break
                limit, wait = self._held_by(lease, now) or (None, 0.0)
                if is_served := limit is None and self._serve(waiter, now):
                    break
                if limit is None and has_room is None:
                    has_room = self.router.has_room(now)
                if limit is not None and limit.shared:
                    blocked = min(blocked, lease.priority)
                if (wait := wait or self._rest_left(call, now)) and now + wait < soonest:
                    soonest, first = now + wait, waiter
                differ = self.line.waiters[waiter].key in self._nested if limit else self._tied
                if wait and not differ:  # The rest of the lane would be told the same.
                    stuck += [(waiter, limit, wait)] * (waiter is next(iter(lane)))
                    break
            if is_served or (blocked < math.inf and not self._nested):
                break
            if has_room is False and not self._tied:
                break
        if sum(self._park(*one, now) for one in stuck) or is_served:
            return True
        self._blocked = blocked
        return not self._wake_someone_at(soonest, first, now)

    def _park(self, waiter: Waiter, limit: Limit | None, wait: float, now: float) -> bool:
        """Park its lane, if it is known what will end the wait. With no limit, it is for a rest."""
        until = now + wait if limit is None else limit.parks_until(waiter.lease, wait, now)
        if until <= now + ROUNDING or waiter not in self.line.waiters:
            return False
        group = None if limit is None else limit.group_of(waiter.lease)
        self.parking.park(self.line.waiters[waiter].key, until, group)
        return True

    def _wake_someone_at(self, when: float, candidate: Waiter | None, now: float) -> bool:
        """False if the timekeeper will never wake, and so has left the line."""
        sooner, self._wake_at = when < self._wake_at, when
        if candidate is None or (self._timekeeper is not None and not sooner):
            return True
        keeper = self._timekeeper = self._timekeeper or candidate
        if keeper.signal.set():
            return True
        self._refuse(keeper, self._busy("its event loop closed", now))
        return False

    def _pass_on_the_clock(self, now: float) -> None:
        if self._timekeeper is None and (self._wake_at, self._blocked) != (math.inf, math.inf):
            self._serve_all(now)
