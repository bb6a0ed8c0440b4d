"""A second attempt, on another peer, for an idempotent call that is taking too long."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from seawall._engine.blame import without_frames
from seawall._engine.call import Attempt, Call
from seawall._engine.kinds import STREAM
from seawall._engine.retries import pay_for_repeat
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.outcome import Executed

_Race = asyncio.Task[Failure | None]


async def hedged(
    first: Attempt,
    admit: Callable[[Attempt], Awaitable[None]],
    run: Callable[[Call, Attempt], Coroutine[Any, Any, Failure | None]],
) -> Failure | None:
    """Like `run`. The first success wins, and the loser is cancelled but not waited for."""

    async def admit_and_run(second: Attempt) -> Failure | None:
        try:
            await admit(second)
        except Failure as refused:
            return without_frames(refused)
        return await run(call, second)

    call = first.call
    after = _delay(call, first)
    if after is None:
        return await run(call, first)
    racing = {_start(first, run(call, first))}
    try:
        done, _ = await asyncio.wait(racing, timeout=after)
        # A front takes `idempotent` back once it has passed on something that the peer said.
        if not done and call.idempotent and (second := _second_slot(call, first)) is not None:
            racing.add(_start(second, admit_and_run(second)))
        failures: list[Failure] = []
        while racing:
            done, racing = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                if (failure := task.result()) is None:
                    return None
                failures.append(failure)
        return min(failures, key=lambda failure: failure.executed is Executed.NO)
    except asyncio.CancelledError as cancel:
        # From Python 3.14 `wait` has the task in its frame, and the task keeps this exception.
        cancel.__traceback__ = None
        # The caller of an ordinary call waits for its clean-up, and so does this one.
        losers, racing = racing, set()
        for task in losers:
            task.cancel()
        await asyncio.gather(*losers, return_exceptions=True)
        raise
    finally:
        for task in racing:
            task.cancel()
            call.dep.runtime.keep(task)


def _delay(call: Call, first: Attempt) -> float | None:
    dep, rules = call.dep, call.dep.settings.hedge
    unfit = call.blocking or call.kind is STREAM or call.options.streaming or dep.observing
    if rules is None or unfit or not call.idempotent or call.pin or first.lender:
        return None
    with dep.admission.lock:
        return rules.after or dep.admission.router.p95(first.peer)


def _start(attempt: Attempt, race: Coroutine[Any, Any, Failure | None]) -> _Race:
    def if_never_started(task: _Race) -> None:
        if task.cancelled():
            attempt.finish(refusal(Fault.CANCELLED, ""))

    task = asyncio.get_running_loop().create_task(race)
    task.add_done_callback(if_never_started)
    return task


def _second_slot(call: Call, first: Attempt) -> Attempt | None:
    """A slot that is free now: a hedge never queues, and never takes a waiter's turn."""
    admission = call.dep.admission
    call.avoid = {*call.avoid, first.peer}
    second = Attempt(call)
    try:
        admission.take(second, call, call.lender(), wait=False)
    except Failure:
        return None
    same_peer = second.peer is first.peer and len(admission.router.peers) > 1
    if same_peer or not pay_for_repeat(call):
        second.finish(refusal(Fault.CANCELLED, ""))
        return None
    with admission.lock:
        call.dep.counters.hedges += 1
    call.dep.emit("hedge", peer=second.peer.url, tenant=call.tenant)
    return second
