"""One attempt's task on a peer: the I/O for each step that its `TaskTracker` names.

An asyncio task of its own takes the steps, because the SDK's stream does not survive a cancel. That
reader outlives a caller who leaves, to learn the task's id and stop it.
"""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from a2a.client.errors import A2AClientTimeoutError
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    SendMessageRequest,
    StreamResponse,
    SubscribeToTaskRequest,
)
from a2a.utils.task import apply_history_length
from google.protobuf.json_format import MessageToDict, SerializeToJsonError

from seawall._content.limits import Meter
from seawall._content.violation import Violation
from seawall._engine.api import ATTEMPT, RemoteAttempt, at_deadline, with_own_codes
from seawall._policy.faults import Failure, Fault
from seawall._policy.limits.memory import COPIES, Account, no_room
from seawall._policy.outcome import Executed
from seawall._protocols.a2a.tasks import MessageIds, State, failure_of_task, state_of
from seawall._protocols.a2a.tracker import CANCEL, DONE, POLL, READ, SEND, TaskTracker, Wants
from seawall._protocols.common.grants import SPENT_KEY, hear_report
from seawall.integrations.a2a._errors import Dropped, Garbled
from seawall.integrations.a2a._http import Exchange, Lane
from seawall.integrations.a2a._reply import Checker, TaskBuilder, body_of, pack, plain
from seawall.integrations.a2a._session import Session

#: What a cancel still gets when the event loop is shutting down.
_LAST_WORD = 1.0
#: The share of an attempt's time for a card or a connection, so that it can still say "not sent".
_SHARE_TO_CONNECT = 0.95
#: The answer to a cancel holds the whole task, which may be what was too large.
_MAX_CONFIRMATION = 256 * 2**10
_KINDS = {"status_update": "statusUpdate", "artifact_update": "artifactUpdate"}


def patience_of(remote: RemoteAttempt) -> float:
    return remote.attempt.remaining * _SHARE_TO_CONNECT if remote.enforcing else 3600


class RemoteTask:
    """Sends `request` at once.

    Args:
        relays: Keep the events for `events`. The cap on the answer's size bounds them.
        on_ids: Called once, when the peer has named the task and its context.
    """

    context_id = ""
    failure: Failure | None = None
    #: Whether the task has been seen to go on, rather than ended from the start.
    ran = False
    _stream: AsyncGenerator[StreamResponse, None] | None = None
    _limit: asyncio.Timeout | None = None
    _impatience: asyncio.TimerHandle | None = None

    def __init__(
        self,
        remote: RemoteAttempt,
        session: Session,
        request: SendMessageRequest,
        *,
        relays: bool,
        on_ids: Callable[[RemoteTask], object],
    ) -> None:
        call, loop, task_id = remote.call, asyncio.get_running_loop(), request.message.task_id
        self.remote, self.attempt, self.session = remote, remote.attempt, session
        self.caller: object = session.caller
        #: Whether the user asked for an early return, and so wants the task to run on alone.
        self.detached: bool = request.configuration.return_immediately
        self.relays = relays and session.streams
        wants = Wants.EVENTS if self.relays else Wants.ID if self.detached else Wants.RESULT
        self.tracker = TaskTracker(
            wants, task_id or None, session.streams, session.link.quirks, call.clock()
        )
        self.tracker.detached = self.detached
        #: Done at the first event or the end, and at the end.
        self.begun: asyncio.Future[None] = loop.create_future()
        self.ended: asyncio.Future[None] = loop.create_future()
        self._request, self._loop = request, loop
        self._on_ids: Callable[[RemoteTask], object] | None = on_ids
        self._checker = Checker(remote, call.contract, resumed=self.relays and bool(task_id))
        self._exchange = Exchange(Lane.WORK, remote.meter(), patience_of(remote))
        self._built = TaskBuilder(artifacts=not self.relays)
        self._events: deque[StreamResponse] = deque()
        self._held = Account(call.dep.runtime.memory, call.tenant)
        self._news = asyncio.Event()
        self._set_patience(session.timeout)
        session.link.__enter__()
        # Connections and cancelled timers keep their context, which must not keep the message.
        (context := copy_context()).run(ATTEMPT.set, None)
        self.reader = loop.create_task(self._run(), context=context)
        self.reader.add_done_callback(self._clean_up)
        call.dep.runtime.keep(self.reader)

    @property
    def task_id(self) -> str:
        return self.tracker.task_id or ""

    def answer(self) -> StreamResponse:
        """The task as it stands, or the message."""
        answer = self._built.answer()
        if answer.HasField("task") and self._request.configuration.HasField("history_length"):
            return StreamResponse(
                task=apply_history_length(answer.task, self._request.configuration)
            )
        return answer

    def commit(self) -> None:
        """Take the verdict over from the engine: nothing is repeated from now on."""
        attempt = self.attempt
        attempt.defer()
        stop_timer = at_deadline(attempt, lambda: self.stop(attempt.timed_out()))
        self.reader.add_done_callback(lambda _: stop_timer())

        def finish(_: object) -> None:
            value = None
            try:
                if self.failure is None and not self.relays:
                    value = pack(self.answer())
            except Violation as violation:
                self.failure = violation.with_traceback(None)
            attempt.finish(self.failure and with_own_codes(attempt.call, self.failure), value)
            attempt.call.attempt = None
            self._news.set()

        self.ended.add_done_callback(finish)

    async def events(self) -> AsyncGenerator[StreamResponse, None]:
        """For a committed task. It ends after the verdict, unless the task may yet resume."""
        while self._events or not self.attempt.finished or self._may_go_on():
            if self._events:
                self._held.add(-COPIES * self._events[0].ByteSize())
                yield self._events.popleft()
            else:
                self._news.clear()
                await self._news.wait()

    def _may_go_on(self) -> bool:
        tracker = self.tracker
        resumable = self._stream is not None and tracker.linger(proxy=False) is None
        return not tracker.cancelling and (tracker.step is not DONE or resumable)

    def stop(self, failure: Failure | None = None, *, cancel: bool = True) -> None:
        """Nobody waits for the answer any more: end the attempt, and cancel in the background."""
        tracker = self.tracker
        if tracker.cancelling or (self.ended.done() and not self._may_go_on()):
            return
        if self.ended.done() and tracker.state.running and failure is not None:
            self.failure = failure  # It had resumed, after the verdict that freed its slot.
        if tracker.abandon(cancel=cancel and self._exchange.sent and not self.ended.done()):
            self.remote.cancel(self._stopped()).add_done_callback(self._grace_ended)
        if tracker.step is not READ:
            self._interrupt()
        self._end(failure or Failure(Fault.CANCELLED, "the caller cancelled"))
        self._news.set()

    async def aclose(self) -> None:
        """Stop the task, unless the user meant it to outlive the call. Bounded by the grace."""
        self.stop(cancel=not (self.detached and self.tracker.accepted))
        await asyncio.wait([self.reader])

    async def _stopped(self) -> None:
        await asyncio.wait([self.reader])

    def _grace_ended(self, wait: asyncio.Task[None]) -> None:
        if not wait.cancelled():
            self.tracker.abandon(cancel=False)
            self._interrupt()

    def _interrupt(self) -> None:
        if self._limit is not None and not self._limit.expired():
            self._limit.reschedule(0)

    def _set_patience(self, seconds: float | None) -> None:
        """The call context's timeout: how long the caller waits for the next thing that it gets."""
        if self._impatience is not None:
            self._impatience.cancel()
        if seconds is not None:
            self._impatience = self._loop.call_later(seconds, self._lose_patience)

    def _lose_patience(self) -> None:
        reason = f"the call context's timeout is {self.session.timeout:g} s"
        failure = Failure(Fault.TIMEOUT, reason)
        failure.__cause__ = A2AClientTimeoutError(reason)
        self.stop(failure)

    def _end(self, failure: Failure | None) -> None:
        if not self.ended.done():
            self._set_patience(None)
            self.failure = failure and self.remote.failed(failure)
            self.ended.set_result(None)
        if not self.begun.done():
            self.begun.set_result(None)

    def _clean_up(self, _: object) -> None:
        self.tracker.abandon(cancel=False)
        self._end(Failure(Fault.CANCELLED, "the client was closed"))
        self._on_ids = None
        self._held.close()
        self._news.set()
        self.session.link.__exit__()

    async def _run(self) -> None:
        try:
            await self._follow()
        except asyncio.CancelledError:
            lets_run = self.detached and not self.tracker.cancelling
            self.tracker.abandon(cancel=bool(self.task_id) and not lets_run)
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WORD):
                    await self._follow()
            raise
        finally:
            await self._hang_up()

    async def _follow(self) -> None:
        tracker, call = self.tracker, self.remote.call
        while tracker.step is not DONE or (self._stream is not None and not tracker.cancelling):
            step, seconds = tracker.step, tracker.limit
            if step is DONE:
                seconds = tracker.linger(proxy=False)
            elif step is not READ and tracker.state.running and self._stream is not None:
                await self._hang_up()
                continue  # `stop` may have changed the step meanwhile.
            try:
                async with asyncio.timeout(seconds) as self._limit:
                    if step is READ or step is DONE:
                        await self._read()
                    elif step is POLL or step is CANCEL:
                        await self._poll()
                    else:
                        self._open()
            except TimeoutError:
                if step is DONE:
                    return
                if not tracker.cancelling:
                    tracker.failed(Failure(Fault.TIMEOUT), call.clock(), False, 0)
            except Failure as failure:
                self._limit = None
                self._failed(failure.with_traceback(None))
            finally:
                self._limit = None
            if tracker.step is DONE and not self.ended.done():
                self._conclude()

    def _failed(self, failure: Failure) -> None:
        call, cut = self.remote.call, isinstance(failure, Dropped)
        fatal = self.tracker.failed(failure, call.clock(), cut, call.dep.settings.max_rest)
        if fatal is not None:
            self.stop(fatal)

    def _open(self) -> None:
        tracker, request, session = self.tracker, self._request, self.session
        asked: object
        if tracker.step is SEND:
            request.configuration.return_immediately |= tracker.at_once
            method, asked, streams = "send_message", request, tracker.streams
        else:
            asked = SubscribeToTaskRequest(id=self.task_id, tenant=request.tenant)
            method, streams = "subscribe", True
        self._exchange.meter = self.remote.meter()
        self._stream = session.events(method, asked, self._exchange, streaming=streams)
        self._idle = self.remote.idle_timeout if streams else None
        tracker.sent()

    async def _hang_up(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            await stream.aclose()

    async def _read(self) -> None:
        tracker, stream, silence = self.tracker, self._stream, None
        assert stream is not None
        if self._idle is not None and tracker.step is READ:
            silence = self._loop.call_later(self._idle, lambda: self.stop(self.remote.silent()))
        try:
            event = await anext(stream)
        except BaseException as error:
            self._stream = None
            if not isinstance(error, StopAsyncIteration):
                raise
            tracker.ended(self.remote.call.clock())
            return
        finally:
            if silence is not None:
                silence.cancel()
            if not tracker.accepted and self._exchange.headers is not None:
                self.remote.heard(self._exchange.headers)
        if tracker.step is DONE and tracker.linger(proxy=False) is not None:
            return
        # Learn the ids and the state before anything can be found wrong with the event.
        body, kind, is_first = body_of(event), event.WhichOneof("payload"), not tracker.accepted
        task_id = body.id if kind == "task" else body.task_id
        if not (task_id or self.task_id or kind == "message"):
            raise Violation("the task has no id", executed=Executed.UNKNOWN)
        state = body.status.state if kind in ("task", "status_update") else None
        tracker.event(_KINDS.get(kind, kind), state, task_id)
        self._take(event, is_first)

    async def _poll(self) -> None:
        tracker = self.tracker
        await asyncio.sleep(tracker.pause)
        ids: dict[str, Any] = {"id": self.task_id, "tenant": self._request.tenant}
        if tracker.cancelling:
            tracker.polled(await self._state_after_cancel(ids), self.remote.call.clock())
            return
        meter = self.remote.meter()
        try:
            task = await self.session.ask("get_task", GetTaskRequest(**ids), Lane.WORK, meter)
        except Failure:
            if not tracker.cancelling:
                raise
        if tracker.cancelling:  # `stop` came meanwhile, and this is no answer to its cancel.
            return
        history = [message.message_id for message in task.history]
        is_first, arrived = not tracker.accepted, self._request.message.message_id in history
        now = self.remote.call.clock()
        if tracker.polled(state_of(task.status.state), now, has_message=arrived):
            tracker.learn_history(MessageIds(history, task.status.message.message_id))
            self._take(StreamResponse(task=task), is_first)

    async def _state_after_cancel(self, ids: dict[str, Any]) -> State:
        request: object
        method, request = "get_task", GetTaskRequest(**ids, history_length=0)
        if self.tracker.step is CANCEL:
            method, request = "cancel_task", CancelTaskRequest(**ids)
        try:
            task = await self.session.ask(method, request, Lane.CANCEL, Meter(_MAX_CONFIRMATION))
        except Failure as failure:
            if failure.fault is not Fault.INVALID_OUTPUT or isinstance(failure, Garbled):
                raise
            return State.CANCELED  # An answer that is too large to read is an answer.
        return state_of(task.status.state)

    def _take(self, event: StreamResponse, is_first: bool) -> None:
        tracker = self.tracker
        if is_first and self._on_ids is not None:
            self.context_id = body_of(event).context_id
            self._on_ids(self)
        if self.remote.call.budget.purse is not None and tracker.state.ends_turn:
            self._hear_report(event)
        if tracker.cancelling:
            return
        if (checked := self._checker.event(event)) is not None:
            if not self._held.add(COPIES * checked.ByteSize()) and self.remote.enforcing:
                raise no_room(self.remote.call.tenant, Executed.UNKNOWN)
            self._built.add(checked)
            if self.relays:
                self._events.append(checked)
        if self._may_go_on():
            self.ran = True
            if (self.detached or self.relays) and not self.ended.done():
                self._set_patience(None if self.detached else self.session.timeout)
            if not self.begun.done():
                self.begun.set_result(None)
        elif tracker.wants is Wants.RESULT and tracker.limit is None and self._built.is_task:
            spoke, wanted = self._built.has_status_message, self._request.configuration
            no_history = wanted.HasField("history_length") and not wanted.history_length
            last_word = spoke and not no_history and not event.HasField("task")
            left = self.remote.time_left()
            tracker.review(
                spoke or self._built.has_artifacts, last_word, self.attempt.started, left
            )
        # The last event waits for the verdict, so that the user's next send finds the slot free.
        if tracker.step is not DONE or self.ended.done():
            self._news.set()

    def _hear_report(self, event: StreamResponse) -> None:
        """Only the report goes through JSON, which may not hold the rest of the metadata."""
        metadata, report = body_of(event).metadata, None
        if SPENT_KEY in metadata:
            try:
                report = MessageToDict(metadata.fields[SPENT_KEY])
            except (ValueError, SerializeToJsonError):
                report = {"usd": math.nan}
        hear_report(self.attempt, {SPENT_KEY: report})

    def _conclude(self) -> None:
        tracker = self.tracker
        if tracker.state is State.COMPLETED:
            self._end(None)
            return
        try:
            packed = pack(answer := self.answer())
            failure = tracker.verdict(failure_of_task(plain(answer.task)))
        except Violation as violation:
            self._end(violation.with_traceback(None))
            return
        assert failure is not None
        failure.value = packed
        self._end(failure)
