"""Sends, through the walls: blocking, streaming, and those that return at once."""

from __future__ import annotations

import asyncio
import contextlib

from seawall._engine.api import Call, Options, run_call, with_own_codes
from seawall._gateway.a2a.agents import Agent
from seawall._gateway.a2a.answers import Answer
from seawall._gateway.a2a.owners import Owners
from seawall._gateway.a2a.requests import STREAM, A2ARequest
from seawall._gateway.a2a.tasks import Run
from seawall._gateway.holdings import dumps_large
from seawall._gateway.links import parse_large
from seawall._http.headers import for_caller
from seawall._policy.faults import Failure, Fault
from seawall._policy.outcome import Fallback, Status
from seawall._protocols.a2a.errors import WireError, error_of_failure
from seawall._protocols.a2a.tasks import Phase, State
from seawall._protocols.a2a.tracker import DONE, EVENTS, ID, READ, RESULT
from seawall._protocols.common import jsonrpc
from seawall._protocols.common.grants import share_budget
from seawall._protocols.common.metadata import IDEMPOTENCY_KEY, read_key, scope_of

_SSE = {"content-type": "text/event-stream", "cache-control": "no-store"}
_COMPLETED = State.COMPLETED


def tag_for(request: A2ARequest, agent: Agent) -> Fallback | None:
    """Later answers about a task that a fallback took are degraded too."""
    source, target = request.route.dep.name, agent.link.owner.dependency
    return None if source == target else Fallback(source, target, Status.FAILED)


async def send(owners: Owners, request: A2ARequest) -> None:
    """Answer a send, or raise the `Failure` to answer it with."""
    app, message = owners.app, request.message
    scope = scope_of(request.metadata, request.route.budget, request.tenant)
    dep, peer, tag = request.route.dep, None, None
    is_fresh = not (request.task_id or "contextId" in message or "referenceTaskIds" in message)
    if not is_fresh and (agent := await owners.of_message(request)) is not None:
        owner, tag = agent.link.owner, tag_for(request, agent)
        dep, peer = app.runtime.dep(owner.dependency), owner.peer
    blocking = request.blocks
    key = read_key(request.metadata) if blocking and IDEMPOTENCY_KEY in request.metadata else None
    options = Options()  # Keywords would cost twice as much.
    options.key, options.input, options.peer = key, request, peer
    options.front, options.streaming = True, not blocking
    if request.task_id is not None:  # By the time it has failed, its task is over.
        options.idempotent = False
    work = _begin if not blocking else _block if key is None else _block_shared
    call = Call(dep, options, work, (owners, request), {}, scope=scope)
    call.origin = request.exchange
    if scope.budget.purse is not None:
        share_budget(call, relayed=True)
    try:
        await run_call(call)
        if call.attempt is None and call.attempts and owners.must_store:
            await owners.stored(request)
        if key is not None:
            await _unshare(request, call)
        if call.failure is not None:
            if not isinstance(call.failure.value, Run):
                raise call.failure
            call.value = call.failure.value
        if blocking:
            if call.fallback or tag:
                call.value.tag(call.fallback or tag)
            call.value.send(request)
        else:
            await _carry_on(owners, call.value, call.fallback or tag)
    finally:
        # The call outlives the request, in cycles and in the context of each cancelled timer.
        call.value = call.failure = call.attempt = call.origin = options.input = None
        call.args = ()


async def _block(owners: Owners, request: A2ARequest) -> Answer:
    run = Run(owners, request)
    try:
        await run.start(RESULT)
        run.close()
        answer = run.result()
    except Failure as failure:
        if isinstance(failure.value, Answer):
            _as_one_body(run, failure.value)
        raise
    _as_one_body(run, answer)
    if run.tracker.state is not _COMPLETED:
        raise _carrying(run.verdict(), answer)
    return answer


def _carrying(failure: Failure | None, value: object) -> Failure:
    assert failure is not None
    failure.value = value
    return failure


def _as_one_body(run: Run, answer: Answer) -> None:
    """Give an event, or a task that was asked for later, the headers of the reply to the send."""
    if answer.event is None and answer.error is not None:
        return
    answer.headers = for_caller(run.headers)
    if answer.headers.get("content-type", "").startswith("text/"):
        answer.headers.pop("cache-control", None)
        answer.headers.pop("x-accel-buffering", None)
        answer.headers["content-type"] = (
            "application/a2a+json" if run.request.rest else "application/json"
        )
    if run.request.rest and isinstance(answer.error, dict):
        code = answer.error.get("code")
        answer.status = code if type(code) is int and 400 <= code < 600 else 500


async def _block_shared(owners: Owners, request: A2ARequest) -> str:
    """Under an idempotency key the ending is kept, and perhaps stored, so it is plain text."""
    try:
        result = (await _block(owners, request)).result
    except Failure as failure:
        answer, failure.value = failure.value, None
        if isinstance(answer, Answer) and isinstance(answer.whole, dict):
            kept = {"result": answer.result}
            if answer.error is not None:
                kept = {"error": answer.error, "status": answer.status, "headers": answer.headers}
            failure.value = jsonrpc.dumps(kept).decode()
        raise
    held = request.exchange.held
    return (await dumps_large(result, 0 if held is None else held.size, request.exchange)).decode()


async def _unshare(request: A2ARequest, call: Call) -> None:
    """Give an ending that may have been another request's the id of this one."""
    if call.failure is None:
        result = await parse_large(data := call.value.encode(), exchange=request.exchange)
        call.value = answer = Answer.of_result(request, result)
        answer.raw = await dumps_large(answer.whole, len(data), request.exchange)
    elif isinstance(call.failure.value, str):
        kept = await parse_large(call.failure.value.encode(), exchange=request.exchange)
        if "error" in kept:
            own = Answer.of_error(
                request, WireError(kept["status"], kept["headers"], kept["error"])
            )
        else:
            own = Answer.of_result(request, kept["result"])
        call.failure = Failure(call.failure.fault, value=own)


async def _begin(owners: Owners, request: A2ARequest) -> Run:
    """Up to the first of its answer, a send can still be repeated elsewhere."""
    run = Run(owners, request)
    try:
        await run.start(EVENTS if request.op is STREAM else ID)
    except Failure as failure:
        if isinstance(failure.value, Answer):
            if run.answers:
                run.answers.append(failure.value)
                failure.value = run
            else:
                _as_one_body(run, failure.value)
        raise
    if run.tracker.state.phase is Phase.TERMINAL and run.tracker.state is not _COMPLETED:
        run.close()
        raise _carrying(run.verdict(), run)
    run.remote.attempt.defer()
    return run


async def _carry_on(owners: Owners, run: Run, tag: Fallback | None) -> None:
    """Give the caller what there is, then keep the slot until the task stops, caller or no."""
    request, attempt, exchange = run.request, run.remote.attempt, run.request.exchange
    try:
        async with asyncio.timeout(attempt.remaining if run.remote.enforcing else None):
            if owners.must_store and not attempt.finished:
                await owners.stored(request)
            run.told = run.tracker.detached = exchange.outlives = True
            if request.op is STREAM:
                exchange.start(200, _SSE | _stream_headers(run), _events(run, tag))
            elif run.answer is not None:
                run.answer.tag(tag)
                run.answer.send(request)
            exchange.body = b""
            if not attempt.finished:
                run.list_as_running()
                await _relay(run, tag)
                verdict = run.verdict()
                attempt.finish(verdict and with_own_codes(attempt.call, verdict), run.outcome())
            exchange.outlives = False
            if not exchange.ended and not exchange.gone:
                exchange.end(await _tail(run, tag))
        run.close()
    except (Failure, TimeoutError) as error:
        failure = error.with_traceback(None) if isinstance(error, Failure) else _late(run)
        # After the verdict the slot is gone, and a task that has resumed is the caller's to stop.
        is_news = not attempt.finished or run.tracker.state.running or failure.value is not None
        run.give_up(cancel=not attempt.finished)
        attempt.finish(with_own_codes(attempt.call, failure))
        if not exchange.started:
            raise failure from None
        if not exchange.ended:
            exchange.end(_events(run, tag) + (error_event(request, failure) if is_news else b""))
    except BaseException:
        run.give_up(cancel=not (attempt.finished or (owners.app.stopping and run.told)))
        attempt.finish(Failure(Fault.CANCELLED, "the gateway stopped following the task"))
        raise


def _late(run: Run) -> Failure:
    if run.request.exchange.stalled and not run.request.exchange.ended:
        return Failure(Fault.CUT, "the caller did not read the stream in time")
    return run.remote.attempt.timed_out()


def _stream_headers(run: Run) -> dict[str, str]:
    headers = for_caller(run.headers)
    if not headers.get("content-type", "").startswith("text/"):
        headers.pop("content-type", None)
    return headers


def _events(run: Run, tag: Fallback | None) -> bytes:
    answers, run.answers = run.answers, []
    for answer in answers if tag else ():
        answer.tag(tag)
    return b"".join([answer.as_event() for answer in answers])


def error_event(request: A2ARequest, failure: Failure) -> bytes:
    """The last event of a stream that failed: the peer's own, or ours."""
    if isinstance(failure.value, Answer) and failure.value.event is not None:
        return failure.value.as_event()
    error = error_of_failure(request.route.dep.name, failure, rest=bool(request.rest))
    return Answer.of_error(request, error).as_event()


async def _relay(run: Run, tag: Fallback | None) -> None:
    """The last events wait for the verdict, so that the caller's next send finds the slot free."""
    exchange = run.request.exchange
    while run.tracker.step is not DONE:
        if run.answers or (exchange.stalled and not exchange.ended):
            await exchange.send(_events(run, tag))
        await run.advance()


async def _tail(run: Run, tag: Fallback | None) -> bytes:
    """Relay until the peer ends the stream. A task that waits for authorisation may yet resume."""
    with contextlib.suppress(TimeoutError):
        while run.events is not None and not run.tracker.cancelling:
            await run.request.exchange.send(_events(run, tag))
            async with asyncio.timeout(run.tracker.linger(proxy=True)):
                await run.advance(READ)
            await _relay(run, tag)
    return _events(run, tag)
