"""One guarded call and its attempts. Each attempt has a slot, a deadline and one verdict."""

from __future__ import annotations

import math
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

from seawall._content.contract import Contract
from seawall._engine.context import SCOPE, Scope, Trail, scoped
from seawall._engine.deadlines import TaskAlarm
from seawall._engine.ending import Ending
from seawall._engine.kinds import ASYNC, GUARDED_BY
from seawall._engine.lease import Lease
from seawall._engine.options import NO_INPUT, Lazy, Options
from seawall._engine.pacing import Pacing
from seawall._engine.runtime import DependencyState
from seawall._policy.balancing.peer import Peer
from seawall._policy.budget import Budget
from seawall._policy.faults import Failure, Fault
from seawall._policy.limits.limit import LOW
from seawall._policy.outcome import Executed, Status
from seawall._util.clock import CLOCK
from seawall._util.signal import Signal

#: Runs when an attempt has its slot, before the function. It may raise a refusal.
Gate = Callable[["Attempt"], Awaitable[None]]

ATTEMPT: ContextVar[Attempt | None] = ContextVar("seawall.attempt", default=None)


class InputGuard(Protocol):
    """Hears how a call ends, if the quarantine or the loop guard watches its input."""

    def succeeded(self, attempt: Attempt) -> None: ...

    def failed(self, attempt: Attempt, failure: Failure, now: float) -> Fault:
        """Under the dependency's lock. Returns the fault to record for the peer."""

    def announce(self, call: Call) -> None:
        """After `failed`, with the lock released."""

    def may_retry(self, call: Call) -> bool: ...

    def call_failed(self, call: Call, failure: Failure) -> None:
        """The whole call has failed, retries and all."""


def rules_of(dep: DependencyState, options: Options) -> tuple[float, bool, Contract | None]:
    """The timeout, idempotence and contract of a call: its own, its skill's or its dependency's."""
    rules = dep.rules_for(options.skill) if options.skill and dep.skills else dep.rules
    idempotent = rules.idempotent if options.idempotent is None else options.idempotent
    return options.timeout or rules.timeout, idempotent, options.output or rules.contract


class Call(Ending):
    """What most calls never set is a class attribute, since every store costs every call."""

    kind = ASYNC
    blocking = False
    #: When the caller's budget ends, and when it cuts this call, the reserve already taken off.
    budget_ends = deadline = math.inf
    #: What calls made by a delegation's function inherit.
    child_budget: Budget | None = None
    pin: Peer | None = None
    avoid: Collection[Peer] = ()
    gates: tuple[Gate, ...] = ()
    input_guard: InputGuard | None = None
    #: The attempt that failed last, while the path decides what follows.
    last: Attempt | None = None
    #: After the path has run: the attempt, if it was deferred and is still to be finished. It
    #: refers back to this call, so whoever takes it sets this to None.
    attempt: Attempt | None = None
    _key: str | None = None

    def __init__(
        self,
        dep: DependencyState,
        options: Options,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        kind: str = ASYNC,
        blocking: bool = False,
        scope: Scope | None = None,
    ) -> None:
        self.scope = scope = scope or SCOPE.get()
        self.tenant = scope.tenant
        self.budget: Budget = scope.budget
        if dep.cells:
            dep = dep.cell_for(scope.tenant, options.peer)
        self.dep = dep
        self.options = options
        self.fn = fn
        self.args = args
        self.kwargs = kwargs
        if kind is not ASYNC or blocking:
            self.kind, self.blocking = kind, blocking
        self.clock = CLOCK.get()
        self.parent = ATTEMPT.get() and running_attempt()
        self.timeout, self.idempotent, self.contract = rules_of(dep, options)

    @property
    def skill(self) -> str:
        return self.options.skill or self.dep.dependency

    @property
    def key(self) -> str:
        """The idempotency key: the caller's, or one made for this call."""
        if self._key is None:
            self._key = self.options.key or str(uuid.uuid4())
        return self._key

    def share_key_with(self, other: Call) -> None:
        self._key = other.key

    @property
    def input(self) -> Any:
        """What the call is about: the `input` option, else the arguments, else `NO_INPUT`."""
        given = self.options.input
        if given is not NO_INPUT:
            return given.make() if isinstance(given, Lazy) else given
        if not self.args and not self.kwargs:
            return NO_INPUT
        return {"args": list(self.args), "kwargs": self.kwargs}

    @property
    def only_wraps(self) -> bool:
        """Whether the function is itself guarded by the same dependency."""
        guard = getattr(self.fn, GUARDED_BY, None)
        return guard is not None and guard.dependency == self.dep.dependency

    def labels(self) -> tuple[str, str]:
        return self.dep.dependency, self.skill

    def outer_calls(self) -> Iterator[Call]:
        """The running calls to the same dependency that this one is nested in."""
        outer = self.parent
        while outer is not None:
            if outer.holds and outer.call.dep.dependency == self.dep.dependency:
                yield outer.call
            outer = outer.call.parent

    def lender(self) -> Attempt | None:
        """The nearest of those that holds a slot of the same cell, which this call may borrow."""
        outer = self.parent
        while outer is not None and not (outer.call.dep is self.dep and outer.holds):
            outer = outer.call.parent
        return outer

    def trails(self) -> Iterator[Trail[Call]]:
        if self.parent is not None and not self.parent.finished:
            yield self.parent.trail()
        if self.scope.trail is not None:
            yield self.scope.trail

    def checked(self, value: Any) -> Any:
        """`value` as its contract passes it on, or raises. Observe mode only counts a violation."""
        if self.contract is None:
            return value
        try:
            return self.contract.check(value)
        except Failure as violation:
            self.dep.unless_observing(violation)
            return value

    def time_left(self) -> float:
        return math.inf if self.dep.observing else self.deadline - self.clock()

    async def sleep(self, seconds: float) -> None:
        await Signal(self.blocking).wait(seconds)

    async def wait_for(self, future: Future[Any], seconds: float) -> bool:
        """Wait for another thread's future, from async or blocking code. True if it is done."""
        signal = Signal(self.blocking)
        future.add_done_callback(lambda _: signal.set())
        return await signal.wait(seconds)


class Attempt(Lease, TaskAlarm):
    """A stream or a running task that outlives its function postpones the verdict with `defer`."""

    number = 1
    #: When its own timeout or the caller's budget cuts it. Set when it gets its slot.
    cut_at = math.inf
    deferred = detached = shares_delegation = False
    #: Its verdict only repeats that of a call which shares its slot, so it is not counted.
    echoed = False
    ended_as_timeout = False
    #: Whether its work ran, once it has its verdict.
    executed = Executed.YES
    #: The idle timeout, while that rather than `cut_at` is what the alarm is set for.
    idle: float | None = None
    #: The last call that ran on this attempt's slot and was counted in its place.
    borrowed: Call | None = None
    nested: Trail[Call] | None = None
    #: Since when it has waited for its caller's input, and for how long it did before that.
    paused_at: float | None = None
    paused_for = 0.0

    def __init__(self, call: Call) -> None:
        self.call = call
        self.tenant = call.tenant
        if call.attempts:
            self.number = call.attempts + 1

    @property
    def skill(self) -> str:
        return self.call.skill

    @property
    def remaining(self) -> float:
        left = self.cut_at - self.call.clock()
        return left if left > 0 else 0.0

    @property
    def deadline_inside(self) -> float:
        """When the work nested in this attempt must have ended."""
        return math.inf if self.call.dep.observing else self.cut_at

    def trail(self) -> Trail[Call]:
        if self.nested is None:
            self.nested = Trail()
        return self.nested

    def start_clock(self, now: float) -> None:
        """Time spent in the queue or at a gate does not count against the timeout."""
        own, deadline = now + self.call.timeout, self.call.deadline
        self.started, self.cut_at = now, own if own < deadline else deadline

    def pause(self, limit: float) -> None:
        """Stop the timeout's clock until `resume`. All pauses together may last for `limit`."""
        now = self.paused_at = self.call.clock()
        if self.answered_at is None:
            self.answered_at = now  # A person's time is no part of the peer's latency.
        self._cut_at(now + limit - self.paused_for, now)

    def resume(self) -> None:
        if self.paused_at is not None and not self.expired:
            now = self.call.clock()
            self.paused_for += now - self.paused_at
            self.paused_at = None
            self._cut_at(self.started + self.call.timeout + self.paused_for, now)

    def _cut_at(self, when: float, now: float) -> None:
        self.cut_at = min(when, self.call.deadline)
        self.rearm(self.cut_at, now)

    def hold(self) -> Callable[[], None]:
        """Keep the slot past `finish`. Any thread may call the result, which lets go once."""
        admission = self.call.dep.admission
        admission.add_hold(self)
        once = [self]

        def release() -> None:
            try:
                attempt = once.pop()
            except IndexError:
                return
            admission.drop_hold(attempt, attempt.call.clock())

        return release

    def on_release(self, callback: Callable[[], object]) -> None:
        """Call `callback`, on whichever thread frees it, once the slot is free."""
        self.callbacks += (callback,)

    def defer(self) -> None:
        """If the function returns, the attempt stays open as `call.attempt` until `finish`."""
        self.deferred = True

    def answered(self) -> None:
        """Take the time so far as the latency of a success, however long the stream then runs."""
        self.answered_at = self.call.clock()

    def next_item_due(self, now: float) -> float:
        idle, due = self.call.dep.settings.idle_timeout, self.deadline_inside
        self.idle = idle if idle is not None and now + idle < due < math.inf else None
        return due if self.idle is None else now + self.idle

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Calls made inside are nested in this attempt, and inherit its tenant and budget."""
        call = self.call
        token = ATTEMPT.set(self)
        try:
            with scoped(Scope(call.child_budget or call.budget, call.tenant, SCOPE.get().trail)):
                yield
        finally:
            with suppress(ValueError):
                ATTEMPT.reset(token)

    def timed_out(self) -> Failure:
        """The failure for an attempt that has reached `cut_at`."""
        call, owner = self.call, self
        if self.paused_at is not None:
            return Failure(Fault.CUT, "the client did not answer the server's question in time")
        while owner.lender is not None and owner.cut_at == owner.lender.cut_at:
            owner = owner.lender
        if owner.cut_at < owner.call.deadline:
            return Failure(Fault.TIMEOUT, f"its timeout is {owner.call.timeout:g} s")
        ran = call.clock() - self.started - self.paused_for
        with call.dep.admission.lock:
            slow = call.dep.admission.router.is_slow(self.peer, ran)
        reason = f"the caller's budget ran out after {ran:.3g} s"
        return Failure(Fault.CUT_SLOW if slow else Fault.CUT, reason)

    def finish(self, failure: Failure | None = None, value: object = None) -> None:
        """Record the verdict and let go of the slot. Any thread; only the first call counts."""
        call = self.call
        dep, now = call.dep, call.clock()
        if self.lender is not None and not self.finished:
            self.lender.borrowed = call
        if failure is None and self.borrowed is None:
            late = dep.observing and now > self.cut_at
            if not dep.admission.succeeded(self, now, self.timed_out().fault if late else None):
                return
            if late:
                dep.count_observed(Status.TIMEOUT)
        elif not dep.admission.finish(self, now, partial(self._record, failure)):
            return
        elif failure is not None and failure.fault is Fault.THROTTLED:
            dep.extension(Pacing).fit()
        if call.input_guard is not None:
            if failure is None:
                call.input_guard.succeeded(self)
            else:
                call.input_guard.announce(call)
        if self.nested is not None:
            self.nested.clear()
        for hook in dep.hooks.attempt_ended:
            hook(self, failure, value)

    def _is_echo(self, failure: Failure | None) -> bool:
        """Whether a call that shares this slot has already been counted in this one's place."""
        outer, inner = self.lender, self.borrowed
        shares_cut = outer is not None and outer.ended_as_timeout and outer.cut_at == self.cut_at
        if shares_cut and self.ended_as_timeout:
            return True  # One deadline, of which the lender heard first.
        if inner is None:
            return False
        if failure is None or failure.fault in (Fault.NESTED, Fault.NESTED_FINAL):
            return True
        earlier = inner.failure
        if earlier is None:
            return False
        # A client may hand a 503 to the function as a response, which then raises it in its turn.
        same_code = earlier.code is not None and earlier.code == failure.code
        return same_code or earlier.status is failure.status is Status.TIMEOUT

    def _record(self, failure: Failure | None, now: float) -> None:
        """Under the dependency's lock: count against the peer, the input and the dependency."""
        call, peer, latency = self.call, self.peer, now - self.started
        router, own_slot = call.dep.admission.router, self.lender is None
        self.abandoned = failure is not None
        if failure is not None:
            self.executed = failure.executed
            self.ended_as_timeout = failure.status is Status.TIMEOUT
        if self.detached:
            call.failure = failure
        self.echoed = self._is_echo(failure)
        if failure is None or self.echoed:
            router.ended(self, Fault.NESTED, own_slot, latency, now)
            return
        fault = failure.fault
        if self.detached:
            call.dep.count_failure(failure, call=call, attempt=self)
        if fault is not Fault.CANCELLED and self.number <= call.attempts:
            peer.attempts.failed[failure.status] += 1
            peer.latency.add(latency)
        peer.time_failure(self, now)
        call.dep.counters.denied += peer.streaks.call_failed(failure, peer.attempts.ok, now)
        # A peer that sheds low priority still has room for the other calls.
        failure.low_only = failure.low_only and self.priority == LOW
        if (fault is Fault.THROTTLED or failure.rests) and not failure.low_only:
            is_guess, scope = failure.retry_after is None, router.rest(self, failure, now)
            if failure.status is Status.THROTTLED and not failure.only_elsewhere:
                rest = failure.retry_after or 0.0
                call.dep.extension(Pacing).throttled(self, scope, rest, is_guess, now)
        if call.input_guard is not None:
            fault = call.input_guard.failed(self, failure, now)
        router.ended(self, fault, own_slot, latency, now, failure.reason)


def running_attempt() -> Attempt | None:
    """The nearest attempt that still holds its slot.

    A task started inside a call copies its context. Once the call is over, that task is on its own,
    rather than bound for ever by a deadline that has passed.
    """
    attempt = ATTEMPT.get()
    while attempt is not None and not attempt.holds:
        attempt = attempt.call.parent
    return attempt


def current_attempt() -> Attempt:
    """The attempt whose function is running, for the function that a front passes in."""
    attempt = ATTEMPT.get()
    if attempt is None:
        raise RuntimeError("seawall.current() works only inside a guarded call")
    return attempt
