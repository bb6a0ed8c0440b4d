"""Turns how an attempt ended into a row of the fault table."""

from __future__ import annotations

from asyncio import CancelledError
from typing import TYPE_CHECKING

from seawall._engine.kinds import GUARDED_BY
from seawall._policy.errors import SeawallError
from seawall._policy.faults import Failure, Fault
from seawall._policy.outcome import Executed, Status
from seawall._wire.exceptions import control_flow, failure_of, is_named

if TYPE_CHECKING:
    from seawall._engine.attempt import Attempt
    from seawall._engine.call import Call

_MAX_CONTEXTS = 8
_RECLASSIFIED = frozenset(
    (Fault.TRANSIENT, Fault.GATEWAY, Fault.CRASHED, Fault.CALLER, Fault.TOOL_ERROR, Fault.REJECTED)
)
_IGNORABLE = frozenset((Fault.TRANSIENT, Fault.GATEWAY, Fault.CRASHED, Fault.NOT_SENT))
_FINAL = (Status.BUDGET_EXHAUSTED, Status.QUARANTINED)


def interruption(
    error: BaseException | None, expired: bool, cancel_pending: bool
) -> BaseException | None:
    """The cancel or exit that must go on up, if the attempt ended with one."""
    if isinstance(error, CancelledError):
        return error if cancel_pending or not expired else None
    if error is not None and not isinstance(error, Exception):
        return error
    if cancel_pending and (expired or _was_cancel(error)):
        return CancelledError()
    return None


def _was_cancel(error: BaseException | None) -> bool:
    """Whether the function turned a cancel into this error.

    A pending cancel alone proves nothing: before Python 3.13, a TaskGroup whose child fails leaves
    its own cancel request on the task.
    """
    for _ in range(_MAX_CONTEXTS):
        if error is None or isinstance(error, BaseExceptionGroup):
            break
        if isinstance(error, CancelledError):
            return True
        error = error.__context__
    return False


def deadline_failure(attempt: Attempt) -> Failure:
    call, owner = attempt.call, attempt
    while owner.lender is not None and owner.cut_at == owner.lender.cut_at:
        owner = owner.lender
    if owner.cut_at < owner.call.deadline:
        return Failure(Fault.TIMEOUT, f"its timeout is {owner.call.timeout:g} s")
    ran = call.clock() - attempt.started
    admission = call.partition.admission
    with admission.lock:
        p95 = admission.router.p95(attempt.peer)
    slow = attempt.peer.breaker.is_slow(ran) or (p95 is not None and ran > 2 * p95)
    reason = f"the caller's budget ran out after {ran:.3g} s"
    return Failure(Fault.CUT_SLOW if slow else Fault.CUT, reason)


def failure_from(attempt: Attempt, error: BaseException) -> Failure:
    source = attempt.nested.source_of(error) if attempt.nested else None
    if source is not None and source.failure is not None and not control_flow(error):
        return _nested(attempt, source, source.failure, error)
    if isinstance(error, SeawallError):
        return _nested_elsewhere(error)
    return with_own_codes(attempt.call, error if isinstance(error, Failure) else failure_of(error))


def with_own_codes(call: Call, failure: Failure) -> Failure:
    """Apply the dependency's `errors` table."""
    errors, fault = call.partition.settings.errors, failure.fault
    if fault in _RECLASSIFIED and failure.code in errors.permanent:
        fault = Fault.CALLER
    elif fault in _RECLASSIFIED and failure.code in errors.transient:
        fault = Fault.TRANSIENT
    elif fault in _IGNORABLE and failure.error and is_named(failure.error, errors.ignore):
        fault = Fault.IGNORED
    failure.fault = fault
    return failure


def _nested(attempt: Attempt, source: Call, inner: Failure, error: BaseException) -> Failure:
    call = attempt.call
    same = source.partition is call.partition
    final = not inner.fault.falls_back or (same and call.options.fallback is None)
    return Failure(
        Fault.NESTED_FINAL if final else Fault.NESTED,
        inner.reason if same else f"its call to {source.partition.dependency} failed",
        # The function may have done other work first, unless all it does is wrap the inner call.
        executed=inner.executed if same and only_wraps(call) else Executed.UNKNOWN,
        retry_after=inner.retry_after,
        status=inner.status,
        error=error,
    )


def _nested_elsewhere(error: SeawallError) -> Failure:
    inner = error.outcome
    return Failure(
        Fault.NESTED_FINAL if inner.status in _FINAL else Fault.NESTED,
        f"its call to {inner.dependency} failed",
        retry_after=None if inner.retry_after_ms is None else inner.retry_after_ms / 1000,
        status=inner.status,
        error=error,
    )


def only_wraps(call: Call) -> bool:
    """Whether the call's function is itself guarded by the same dependency."""
    guard = getattr(call.fn, GUARDED_BY, None)
    return guard is not None and guard.dependency == call.partition.dependency
