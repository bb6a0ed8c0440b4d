"""The one call path. Every front runs `run_call`; the order of the walls is the order of this file.

1. Budget and quarantine: refuse before anything is spent.
2. For each attempt: limits, breaker, peer, slot, run under the deadline, validate, record.
3. Retry, holding no slot during the back-off. Then the fallback, through its own walls.

A call with an idempotency key or a resource first waits for its turn, holding nothing.
"""

from __future__ import annotations

from collections.abc import Awaitable
from contextlib import suppress
from types import AsyncGeneratorType
from typing import Any

from seawall._engine.admission import Waiter
from seawall._engine.blame import settle, without_frames
from seawall._engine.call import ATTEMPT, Attempt, Call
from seawall._engine.context import SCOPE, Scope
from seawall._engine.execute import execute
from seawall._engine.fallback import fallback_for, take_over
from seawall._engine.hedge import hedged
from seawall._engine.input_guards import check_input
from seawall._engine.keys import Keys
from seawall._engine.kinds import ASYNC, STREAM, misuse, refuse_generator
from seawall._engine.plugin import wrapped
from seawall._engine.resources import Resources
from seawall._engine.retries import pause_before_retry, worst_of
from seawall._policy.budget import LEAST_TIME, UNLIMITED
from seawall._policy.faults import Failure, Fault, refusal
from seawall._util.signal import drive


def run_call(call: Call) -> Awaitable[None]:
    """Await this, then read the call's `result()` or `outcome()`. Raises only to cancel."""
    runtime = call.dep.runtime
    if runtime.closed and not runtime.lets_finish(call):
        raise RuntimeError("this Seawall is closed")
    if call.parent is not None or call.budget is not UNLIMITED:
        _inherit(call)
    options = call.options
    start = _walls if options.key is None and options.resource is None else _keyed
    around = call.dep.hooks.around_call
    return wrapped(start, around)(call) if around else start(call)


def run_blocking(call: Call) -> None:
    async def whole() -> None:
        await run_call(call)

    drive(whole())


async def _keyed(call: Call) -> None:
    try:
        await call.dep.whole.extension(Keys).run(call, _in_order)
    finally:
        call.gates = ()  # They refer back to the call.
    _pass_up_fallback(call)  # A shared result has not been through the walls.


async def _in_order(call: Call) -> None:
    await call.dep.whole.extension(Resources).run(call, _walls)


async def _walls(call: Call, is_fallback: bool = False) -> None:
    paid = False
    try:
        try:
            paid = _open(call, is_fallback)
            failure = await _attempt(call)
        except Failure as refused:
            failure = without_frames(refused)
        if failure is not None or call.fallback is not None:
            await resume(call, failure)
    except BaseException:
        call.failure = None  # Nobody will read it, and its exception's frames hold the call.
        raise
    finally:
        call.last = failure = None
        if paid and not call.attempts:
            call.budget.refund_delegation()


def _attempt(call: Call) -> Awaitable[Failure | None]:
    """Step 2. A refusal is raised; the failure of work that started is returned."""
    dep, attempt, now = call.dep, Attempt(call), call.clock()
    lender, waiter = call.parent and call.lender(), None
    if lender is not None or not dep.admission.take_if_free(attempt, call, now):
        waiter = dep.admission.take(attempt, call, lender)
    if waiter is not None or call.gates or dep.hooks.before_attempt:
        return _once_admitted(attempt, waiter)
    attempt.start_clock(now)
    return hedged(attempt, _admit, _run_attempt) if dep.hedges else _run_attempt(call, attempt)


async def _once_admitted(attempt: Attempt, waiter: Waiter | None) -> Failure | None:
    await _admit(attempt, waiter)
    if attempt.call.dep.hedges:
        return await hedged(attempt, _admit, _run_attempt)
    return await _run_attempt(attempt.call, attempt)


async def _admit(attempt: Attempt, waiter: Waiter | None = None) -> None:
    """The slow half of admission: the queue, then the gates. Raises the refusal."""
    call = attempt.call
    if waiter is not None:
        try:
            if await call.dep.admission.wait(waiter) is not None:
                raise waiter.take_refusal()
        finally:
            call.queued += call.clock() - waiter.since
    try:
        attempt.start_clock(call.clock())
        for gate in call.gates + call.dep.hooks.before_attempt:
            await gate(attempt)
        attempt.start_clock(call.clock())
        if call.time_left() < LEAST_TIME:
            raise refusal(Fault.BUSY, "the caller's budget ran out in the queue", LEAST_TIME)
    except BaseException as error:
        attempt.finish(error if isinstance(error, Failure) else refusal(Fault.CANCELLED, ""))
        raise


async def _run_attempt(call: Call, attempt: Attempt) -> Failure | None:
    """Run an admitted attempt. A success leaves its value on the call. Raises only to cancel."""
    dep = call.dep
    call.attempts = attempt.number
    call.peer = attempt.peer
    token = ATTEMPT.set(attempt)
    scope_token = None
    if call.child_budget is not None and call.origin is None:  # A gateway nests no calls.
        scope_token = SCOPE.set(Scope(call.child_budget, call.tenant, call.scope.trail))
    error: BaseException | None = None
    value: Any = None
    try:
        if not call.blocking:
            now = attempt.started
            due = attempt.next_item_due(now) if call.kind is STREAM else attempt.deadline_inside
            attempt.arm(due, now, call.clock)
        try:
            if dep.hooks.around_attempt:
                value = await wrapped(execute, dep.hooks.around_attempt)(attempt)
            elif call.kind is ASYNC and not dep.uses_processes:
                value = await call.fn(*call.args, **call.kwargs)
            else:
                value = await execute(attempt)
        finally:
            if not call.blocking:
                attempt.disarm()
    except BaseException as raised:
        error = raised
    try:
        ATTEMPT.reset(token)
        if scope_token is not None:
            SCOPE.reset(scope_token)
    except ValueError:
        pass  # The collector is closing an abandoned call, in some other context.
    if attempt.expired:
        error = await attempt.after_expiry(error)
    try:
        return conclude(call, attempt, value, error)
    finally:
        del error  # Its traceback holds this frame.


def conclude(
    call: Call, attempt: Attempt, value: Any, error: BaseException | None
) -> Failure | None:
    """Validate and record what the function returned or raised."""
    if type(value) is AsyncGeneratorType and not attempt.deferred:
        error = misuse(refuse_generator(STREAM))
    elif error is None and call.contract is not None and _engine_checks(call, attempt):
        try:
            value = call.checked(value)
        except BaseException as raised:
            error = raised.with_traceback(None) if isinstance(raised, Failure) else raised
    if error is not None or attempt.expired:
        try:
            failure = settle(attempt, error)
        finally:
            del error  # A cancel is raised again, and its traceback holds this frame.
        call.last = attempt
        return failure
    call.value, call.peer = value, attempt.peer
    if attempt.nested is not None and attempt.nested.fallback is not None:
        call.fallback = attempt.nested.fallback
    if attempt.deferred and not attempt.finished:
        attempt.detached = True
        call.attempt = attempt
    else:
        attempt.finish(None, value)
    return None


def _engine_checks(call: Call, attempt: Attempt) -> bool:
    """Fronts and streams check as they read, and a value is never checked twice."""
    inner = attempt.borrowed
    already = inner is not None and inner.contract is call.contract
    return not (call.options.front or call.kind is STREAM or attempt.expired or already)


async def resume(call: Call, failure: Failure | None) -> None:
    """Step 3: what follows the first attempt or refusal."""
    # When a retry is refused, the failure that called for it is the one to report.
    with suppress(Failure):
        while failure is not None and await pause_before_retry(call, failure):
            latest = await _attempt(call)
            failure = None if latest is None else worst_of(latest, failure)
    if failure is not None:
        call.failure = failure
        _count(call, failure)
        await _fall_back(call, failure)
    _pass_up_fallback(call)


def _pass_up_fallback(call: Call) -> None:
    """An answer built on a degraded one is degraded too."""
    if call.fallback is not None:
        for trail in call.trails():
            trail.fallback = call.fallback


def _open(call: Call, is_fallback: bool) -> bool:
    """Step 1. Returns whether the call paid for a delegation."""
    dep, options = call.dep, call.options
    if options.peer is not None:
        call.pin = dep.admission.router.peers.by_url.get(options.peer)
        if call.pin is None:
            raise refusal(Fault.CALLER, "the peer that owns this work is no longer configured")
    try:
        if call.deadline - call.clock() < LEAST_TIME:
            raise refusal(Fault.BUDGET, "no time is left")
        if options.from_model or dep.quarantine is not None:
            check_input(call)
        if (dep.delegates or options.delegation) and not (is_fallback and call.child_budget):
            return _pay_delegation(call)
    except Failure as refused:
        dep.unless_observing(refused)
    return False


def _inherit(call: Call) -> None:
    """Set the call's deadline from its budget and from the call that it is nested in."""
    budget, parent, now = call.budget, call.parent, call.clock()
    call.budget_ends = ends = budget.deadline
    if parent is None:
        call.deadline = budget.less_reserve(ends, now)
    elif parent.call.dep is call.dep:
        # A second wrapper is no hop: it keeps no reserve, and the outer one's word on safety holds.
        call.deadline = min(parent.deadline_inside, budget.less_reserve(ends, now))
        if call.options.idempotent is None and parent.call.options.idempotent is not None:
            call.idempotent = parent.call.idempotent
        if call.options.key is None and parent.call.only_wraps:
            call.share_key_with(parent.call)
    else:
        call.deadline = budget.less_reserve(min(parent.deadline_inside, ends), now)


def _pay_delegation(call: Call) -> bool:
    """Spend depth and fan-out, or raise the refusal. Returns whether this call paid."""
    parent, pays = call.parent, True
    if parent is not None and _is_same_delegation(parent.call, call):
        call.budget = parent.call.budget
        pays, parent.shares_delegation = parent.shares_delegation, True
    call.child_budget = call.budget.for_child()
    if pays:
        call.budget.spend_delegation()
    return pays


def _is_same_delegation(outer: Call, call: Call) -> bool:
    return (
        outer.dep is call.dep
        and outer.child_budget is call.budget
        and (call.options.front or outer.options.from_model or outer.only_wraps)
    )


def _count(call: Call, failure: Failure) -> None:
    dep, last = call.dep, call.last
    call.last = None
    if last is None or not last.echoed:
        dep.count_failure(failure, call=call, attempt=last)
    if call.input_guard is not None:
        call.input_guard.call_failed(call, failure)
    if not call.attempts:
        dep.report_refusal(call, failure)
    below = last is not None and last.nested is not None and last.nested.retried
    if call.parent is not None and (call.attempts > 1 or below):
        call.parent.trail().retried = True


async def _fall_back(call: Call, failure: Failure) -> None:
    other = fallback_for(call, failure)
    if other is None:
        return
    try:
        await _walls(other, True)
    finally:
        call.attempts += other.attempts
    take_over(call, failure, other)
