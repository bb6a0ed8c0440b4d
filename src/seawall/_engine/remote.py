"""The rules for the start and the end of any attempt on a remote peer.

A front (an HTTP, A2A or MCP client, or a route of the gateway) wraps each attempt in a
`RemoteAttempt` and asks it what to send, how much to read and what a failure means. So no front
needs to know about observe mode, retry shares or how long a cancel may take.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from seawall._config.values import public_url
from seawall._content.contract import Contract, meter_for
from seawall._content.limits import Meter, ObservingMeter
from seawall._content.violation import Violation
from seawall._engine.blame import step
from seawall._engine.call import Attempt
from seawall._engine.pacing import Pacing
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.limits.limit import NORMAL
from seawall._policy.outcome import Executed, Status
from seawall._policy.rate_headers import TELLING, quota_in
from seawall._util.clock import detached

T = TypeVar("T")

#: What a cancel still gets when `cancel_grace` is shorter, though the slot is free by then.
LEAST_TIME_TO_CANCEL = 1.0
#: So that a call which never got to be sent can say so, before its deadline says "unknown".
_JUST_BEFORE = 0.005
_MAX_QUESTIONS = 32
_NONE: frozenset[object] = frozenset()


class RemoteAttempt:
    """One attempt, as a front sees it.

    Attributes:
        enforcing: False in observe mode, where nothing may be cut, refused or changed.
    """

    __slots__ = ("_lent", "_questions", "_violated", "attempt", "call", "enforcing")

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.call = call = attempt.call
        self.enforcing = not call.dep.observing
        self._lent = 0
        self._violated = False
        self._questions: frozenset[object] = _NONE

    # What to send

    def budget(self) -> tuple[float, int, int | None, int | None, int | None] | None:
        """Seconds, depth, fan-out, retries and priority for the peer. None in observe mode.

        The peer's share of the retries is debited, so call this once for each send.
        """
        if not self.enforcing:
            return None
        call, attempt = self.call, self.attempt
        budget = call.child_budget or call.budget
        retries: int | None
        if budget.retries is not None:
            retries = self._lent = budget.retries.take_half()
        else:
            # With no count to share, a repeated delegation may not retry in its turn. Retries
            # across several hops then add up rather than multiply.
            retries = None if attempt.number == 1 else 0
        is_usual = budget.priority is None and attempt.priority == NORMAL
        priority = None if is_usual else attempt.priority
        return attempt.remaining, budget.depth, budget.fanout, retries, priority

    @asynccontextmanager
    async def before_sending(self, late: str) -> AsyncIterator[None]:
        """Around a wait for a handshake or a card: if that takes all the time, nothing has run."""
        attempt = self.attempt
        due = asyncio.get_running_loop().time() + attempt.remaining - _JUST_BEFORE
        try:
            async with asyncio.timeout(None) as limit:
                if self.enforcing:  # Even a cancelled timer keeps its context, and so the call.
                    detached().run(limit.reschedule, due)
                yield
        except TimeoutError:
            fault = Fault.NOT_SENT if attempt.cut_at < self.call.deadline else Fault.BUDGET
            failure = refusal(fault, late)
            failure.status = Status.TIMEOUT
            raise failure from None

    # What comes back

    def heard(self, headers: Mapping[str, str]) -> None:
        """Learn the pace from a response's rate-limit headers, whatever its status."""
        if TELLING.isdisjoint(headers):
            return
        dep = self.call.dep
        if not dep.settings.rate and (quota := quota_in(headers)):
            dep.extension(Pacing).told(self.attempt, quota, self.call.clock())

    def time_left(self) -> float:
        """Until the attempt's deadline, which observe mode does not keep."""
        return self.attempt.remaining if self.enforcing else math.inf

    @property
    def idle_timeout(self) -> float | None:
        """The longest wait for a stream's next event. A comment is not an event."""
        return self.call.dep.settings.idle_timeout if self.enforcing else None

    def silent(self) -> Failure:
        """The failure for a stream that has reached `idle_timeout`."""
        return Failure(Fault.TIMEOUT, f"the stream was silent for {self.idle_timeout:g} s")

    def asked(self, id: object) -> None:
        """The peer has put a question to the caller. Until all are `answered`, `input_timeout`
        runs in place of the timeout, and reaching it is not held against the peer."""
        if not self._questions:
            self.attempt.pause(self.call.dep.settings.input_timeout)
        if len(self._questions) < _MAX_QUESTIONS:
            self._questions |= {id}

    def answered(self, id: object) -> None:
        """Also for a question that was withdrawn. Any id may be passed."""
        if id in self._questions:
            self._questions -= {id}
            if not self._questions:
                self.attempt.resume()

    @property
    def contract(self) -> Contract | None:
        """Also in observe mode. Apply it through `checked`."""
        return self.call.contract

    def meter(self) -> Meter:
        """A new meter for one answer's bytes. In observe mode only the default cap raises."""
        if self.call.contract is None:
            return Meter()
        meter = meter_for(self.call.contract)
        return meter if self.enforcing else ObservingMeter(meter, self._observed)

    def checked(self, check: Callable[[T], T], value: T) -> T:
        """What `check` makes of `value`, which it must not change in place. Raises `Violation`.

        In observe mode the result is `value`, and a violation is counted, once for the attempt.
        """
        if self.enforcing:
            return check(value)
        try:
            check(value)
        except Violation as violation:
            self._observed(violation)
        return value

    def _observed(self, violation: Violation) -> None:
        if not self._violated:
            self._violated = True
            self.call.dep.count_observed(violation.status)

    # How it ends

    def step(self, awaitable: Awaitable[T]) -> Awaitable[T]:
        """After `commit`: await the next piece within the deadline and the idle timeout."""
        return step(self.attempt, awaitable)

    def commit(self) -> None:
        """The caller gets the answer piece by piece, so the front will give the verdict."""
        self.attempt.answered()
        self.attempt.defer()

    def failed(self, failure: Failure) -> Failure:
        """The failure to raise for one that the peer or the transport gave.

        A peer that did nothing has spent none of its retries, so they come back. And when the
        budget that was sent ran out at the peer, only this side knows whether that makes it slow.
        """
        self.call.dep.warn_if_denied(failure)
        if failure.executed is Executed.NO and self._lent:
            lent, self._lent = self._lent, 0
            if (retries := self.call.budget.retries) is not None:
                retries.give_back(lent)
        if failure.fault is not Fault.CUT:
            return failure
        ours = self.attempt.timed_out()
        ours.executed, ours.value = failure.executed, failure.value
        return ours

    def cancel(
        self, confirm: Coroutine[Any, Any, object], *, grace: float | None = None
    ) -> asyncio.Task[None]:
        """Stop the peer's work in the background, and hold the slot until it has stopped.

        Call this before the attempt finishes, or while holding its slot.

        Args:
            confirm: Asks the peer to stop, and returns once it has. It needs no deadline of its
                own. If it raises `Failure`, the cancel is unconfirmed.
            grace: In place of `cancel_grace`, where the protocol gives no confirmation.
        """
        dep, release = self.call.dep, self.attempt.hold()
        self.attempt.cancelling = True
        seconds = dep.settings.cancel_grace if grace is None else grace
        loop, url = asyncio.get_running_loop(), self.attempt.peer.url
        timer = loop.call_later(seconds, release, context=detached())

        async def wait() -> None:
            try:
                async with asyncio.timeout(max(seconds, LEAST_TIME_TO_CANCEL)):
                    await confirm
            except (TimeoutError, Failure):
                if grace is None:
                    where = f" on {public_url(url)}" if url else ""
                    reason = f"work may still be running{where}: the peer did not confirm it"
                    dep.warn_rarely("cancel", "unconfirmed", reason)

        def ended(_: object) -> None:
            confirm.close()  # In case the task was cancelled before it began.
            timer.cancel()
            release()

        task = loop.create_task(wait(), context=detached())
        task.add_done_callback(ended)
        dep.runtime.keep(task)
        return task
