"""One attempt at a send: the I/O for each step that its `TaskTracker` names."""

from __future__ import annotations

import asyncio
import contextlib
import math

from seawall._content.a2a import ReplyCheck
from seawall._content.limits import Meter
from seawall._engine.api import RemoteAttempt, current_attempt
from seawall._gateway.a2a.answers import (
    JSON,
    Answer,
    TaskBuilder,
    invalid,
    parse,
    says_only_working,
    trim_history,
    unwrap,
)
from seawall._gateway.a2a.owners import Owners
from seawall._gateway.a2a.requests import STREAM, A2ARequest, Op, whole_number
from seawall._gateway.links import Events
from seawall._http.upstream import Reply
from seawall._policy.faults import Failure, Fault
from seawall._protocols.a2a.tasks import State, failure_of_task, message_ids, state_in
from seawall._protocols.a2a.tracker import CANCEL, DONE, POLL, READ, SEND, Step, TaskTracker, Wants
from seawall._protocols.common import jsonrpc
from seawall._protocols.common.grants import hear_report
from seawall._protocols.common.jsonrpc import Json
from seawall._protocols.common.metadata import outgoing
from seawall._util.signal import Signal

_RESULT, _COMPLETED, _FAILED = Wants.RESULT, State.COMPLETED, State.FAILED
_LONGEST_UNFILED = 128


class Run:
    """Whoever starts one ends it, with `close` or `give_up`.

    Attributes:
        answers: What is yet to be relayed to a streaming caller.
        answer: The last task or message that the peer gave whole.
        told: Whether the caller has the task's id, and so can ask about it or cancel it.
    """

    tracker: TaskTracker
    cancel_asked = False
    _nudge: Signal | None = None

    def __init__(self, owners: Owners, request: A2ARequest) -> None:
        attempt = current_attempt()
        self.owners, self.request = owners, request
        self.agent = owners.agents[owners.app.links.of_attempt(attempt)]
        self.told = self._listed = self._changed = False
        self.answer: Answer | None = None
        self.events: Events | None = None
        self.headers, self.task_id = JSON, request.task_id
        self._reply: Reply | None = None
        self._built: TaskBuilder | None = None
        self._check: ReplyCheck | None = None
        #: The last task or status update.
        self._status: Json | None = None
        self.remote = remote = RemoteAttempt(attempt)
        self.answers: list[Answer] = []
        self._relays = request.op is STREAM
        # Numbers keep their digits, unless a contract is about to rewrite the answer.
        self._exact = True
        if (contract := remote.call.contract) is not None:
            self._check = ReplyCheck(contract)
            self._exact = not (remote.enforcing and contract.structured)

    async def start(self, wants: Wants) -> None:
        """Follow the send until it has what the caller `wants`: the result, or the first word."""
        request, agent, remote = self.request, self.agent, self.remote
        if (card := agent.cards.known(remote.attempt.started)) is None:
            async with remote.before_sending("its Agent Card did not come in time"):
                card = await agent.card()
        self._card = card
        streams = card.streams and agent.link.settings.card.streaming
        self.tracker = tracker = TaskTracker(
            wants, request.task_id, streams, agent.quirks, remote.attempt.started
        )
        self._params = request.params.copy()
        if metadata := outgoing(remote, request.metadata, relayed=True):
            self._params["message"] = request.message | {"metadata": metadata}
        self._idle = remote.idle_timeout
        try:
            while tracker.step is not DONE and (wants is _RESULT or not tracker.accepted):
                if tracker.accepted:
                    self.list_as_running()
                await self.advance()
            if wants is _RESULT:
                if self._built is not None:
                    self._review(self._built.task)
                if tracker.state is _FAILED and self.events is not None:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(tracker.linger(proxy=True)):
                            await self.advance(READ)
                if tracker.step is POLL:
                    await self.advance()
                elif self.answer is None:  # A stream of updates alone leaves no task to build on.
                    self._keep_polled(*await self._ask(Op.GET))
            elif wants is Wants.ID and self.answer is not None:
                self.checked(self.answer)
        except BaseException:
            self.give_up()
            raise

    async def advance(self, step: Step | None = None) -> None:
        """Take the tracker's next step. Raises the `Failure` that ends the attempt."""
        tracker = self.tracker
        step = step or tracker.step
        try:
            if step is SEND:
                request = self.request
                if tracker.at_once and request.blocks:
                    at_once = {"blocking": False} if request.legacy else {"returnImmediately": True}
                    self._params["configuration"] = request.configuration | at_once
                op = STREAM if tracker.streams else request.op
                self._reply = await self.agent.send(request, self._card, op, self._params)
                tracker.sent()
                step = READ
            if step is not READ:
                await (self._poll() if step is POLL or step is CANCEL else self._subscribe())
            elif self._idle is None or tracker.step is DONE or not (self.events or tracker.streams):
                await self._read()
            else:
                async with asyncio.timeout(self._idle):
                    await self._read()
        except TimeoutError:
            raise self.remote.silent() from None
        except Failure as failure:
            broke = step is READ and self._reply is not None and self._reply.failure is not None
            cut = broke and failure.fault is Fault.TRANSIENT and failure.code is None
            rest = self.agent.link.settings.max_rest
            fatal = tracker.failed(failure, self.remote.call.clock(), cut, rest)
            if step is not POLL:
                self._hang_up()
            refused = fatal is not None and not tracker.accepted
            if refused and self.owners.sends_again(self.request, self.agent, failure):
                tracker.send_again()
            elif fatal is not None:
                try:
                    raise self.remote.failed(fatal) from None
                finally:
                    del fatal  # Its traceback holds this frame.

    async def _subscribe(self) -> None:
        params = {"id": self.task_id}
        self._reply = reply = await self.agent.send(self.request, self._card, Op.SUBSCRIBE, params)
        await reply.head()
        if not reply.is_stream:
            raise invalid("the answer is not a stream")
        self.events = Events(reply, self.remote.meter(), self.request.exchange)
        self.tracker.sent()

    async def _read(self) -> None:
        """Take in the one answer, or the events that have come. A comment is no event."""
        reply, tracker, request = self._reply, self.tracker, self.request
        assert reply is not None
        if self.events is None:
            await reply.head()
            self.headers, remote = reply.headers, self.remote
            remote.heard(reply.headers)
            if not reply.is_stream:
                contract = None if self._exact else remote.contract
                self._take(await self.agent.read(request, reply, contract, remote.meter()))
                if not tracker.accepted:
                    raise invalid("the answer is neither a task nor a message")
                tracker.ended(remote.call.clock())
                return
            self.events = Events(reply, remote.meter(), request.exchange)
        heard, exact = False, self._exact
        while not heard:
            if not (events := await self.events.next()):
                self.events = None
                tracker.ended(self.remote.call.clock())
                return
            for event in events:
                if not (data := event.data):
                    continue
                heard = True
                if self._built is not None and len(data) <= jsonrpc.SLICE:
                    if says_only_working(data):
                        continue
                    # Most likely an update, whose bytes go no further and need no `Answer`.
                    whole = parse(data, exact, relayed=False)
                    if type(whole) is dict and "error" not in whole:
                        kind, body = unwrap(whole if request.rest else whole.get("result"))
                        if self._build(kind, body):
                            continue
                answer = await Answer.parsed(request, data, exact)
                answer.event = event
                self._take(answer)
                if tracker.cancelling and tracker.accepted:
                    return

    def _build(self, kind: str, body: Json) -> bool:
        """Add an update to the task. False for any other event."""
        assert self._built is not None
        if kind == "statusUpdate":
            self._status = body
            self.tracker.event(kind, self._built.status(body), None)
        elif kind == "artifactUpdate":
            self._built.artifact(body)
        else:
            return False
        self._changed = True
        return True

    def _take(self, answer: Answer) -> None:
        if answer.error is not None or answer.status >= 300:
            raise answer.as_failure()
        kind, body = unwrap(answer.result)
        tracker, state = self.tracker, None
        is_first = not tracker.accepted
        if self._built is not None and self._build(kind, body):
            return
        if kind == "task" or kind == "statusUpdate":
            self._status, status = body, body.get("status")
            state = status.get("state") if type(status) is dict else None
        if kind:
            tracker.event(kind, state, body.get("id" if kind == "task" else "taskId"))
        if kind and is_first:
            self.task_id = task = tracker.task_id
            request, context = self.request, body.get("contextId")
            # With one peer and no tenants, few ids are ever looked up. They wait until one is.
            alone = request.route.has_one_peer and request.tenant is None
            if alone and task and type(context) is str and len(task + context) <= _LONGEST_UNFILED:
                self.agent.unfiled.append((task, context))
            else:
                self.owners.remember(request, self.agent, task, context)
        if kind == "task":
            self._keep(answer, body)
        elif kind == "message" and is_first:
            self.answer = answer
        if self._relays:
            self._relay(answer)

    def _keep(self, answer: Answer, task: Json) -> None:
        self.answer, self._changed = answer, False
        if "history" in task:
            answer.hide_ours(self.request, task["history"])
        wanted = not self.told or self._check or self.agent.link.settings.judge
        # Relayed events must stay as they are.
        self._built = TaskBuilder(task) if wanted and not self._relays else None

    def _relay(self, answer: Answer) -> None:
        if self.checked(answer):
            self.answers.append(answer)

    async def _poll(self) -> None:
        tracker = self.tracker
        if tracker.pause:
            self._nudge = Signal(blocking=False)
            await self._nudge.wait(tracker.pause)
        answer, task = await self._ask(Op.CANCEL if tracker.step is CANCEL else Op.GET)
        is_first, ids = not tracker.accepted, message_ids(task)
        arrived = is_first and self.request.message.get("messageId") in ids.history
        if not tracker.polled(state_in(task), self.remote.call.clock(), has_message=arrived):
            return
        tracker.learn_history(ids)
        self._keep_polled(answer, task)
        if is_first:
            self.headers = answer.headers
        if self._relays:
            self._catch_up(task)

    async def _ask(self, op: Op) -> tuple[Answer, Json]:
        request, tracker, remote = self.request, self.tracker, self.remote
        params: Json = {"id": tracker.task_id}
        if op is Op.GET and (self.told or tracker.cancelling):
            params["historyLength"] = 0
        contract = None if self._exact else remote.contract
        meter = Meter() if tracker.cancelling else remote.meter()
        try:
            async with asyncio.timeout(tracker.limit):
                answer = await self.agent.call(request, op, params, contract, meter)
        except TimeoutError:
            raise Failure(Fault.TIMEOUT, "GetTask was not answered in time") from None
        if answer.error is not None or answer.status >= 300:
            raise answer.as_failure()
        kind, task = unwrap(answer.result)
        if kind != "task":
            raise invalid(f"the answer to {op.names[0]} is not a task")
        return answer, task

    def _keep_polled(self, answer: Answer, task: Json) -> None:
        answer.replace(task if self.request.legacy else {"task": task})
        self._keep(answer, task)
        self._status, self._changed = task, True

    def _catch_up(self, task: Json) -> None:
        """The stream broke: give the caller the task as it stands, as updates to its own."""
        ids = {"taskId": self.task_id, "contextId": task.get("contextId", "")}
        artifacts = task.get("artifacts")
        updates = [
            ("artifactUpdate", {"artifact": artifact, "lastChunk": True})
            for artifact in (artifacts if isinstance(artifacts, list) else ())
        ]
        final = {"final": self.tracker.step is DONE} if self.request.legacy else {}
        for kind, body in (*updates, ("statusUpdate", {"status": task.get("status"), **final})):
            self._relay(Answer.of_update(self.request, kind, ids | body))

    def saw(self, task: Json) -> None:
        """A caller has been given the task. If it has stopped, do not wait for the next poll."""
        if self._nudge is not None and not state_in(task).running:
            self._nudge.set()

    def list_as_running(self) -> None:
        """Let Get and Cancel find this run, from now until `close`."""
        if not self._listed:
            self._listed = True
            self.owners.running.setdefault(self.task_id, []).append(self)

    def _review(self, task: Json) -> None:
        status, remote = task.get("status"), self.remote
        spoke = type(status) is dict and bool(status.get("message"))
        last_word = spoke and self._changed and self._history_length() != 0
        left = remote.time_left() if last_word else math.inf
        content = spoke or bool(task.get("artifacts"))
        self.tracker.review(content, last_word, remote.attempt.started, left)

    def _history_length(self) -> int | None:
        return whole_number(self.request.configuration.get("historyLength"))

    def result(self) -> Answer:
        """The answer to a blocking send."""
        answer = self.answer
        assert answer is not None
        if self._changed and self._built is not None:
            task = self._built.task
            if self.request.configuration:
                trim_history(task, self._history_length())
            answer.raw = None  # The task was built in place.
            if answer.result is task and not self.request.legacy:
                answer.replace({"task": task})
        if self._check is not None:
            self.checked(answer)
        return answer

    def outcome(self) -> Json | None:
        """The finished task, for a judge."""
        return self._built.task if self._built else None

    def checked(self, answer: Answer) -> bool:
        """Apply the contract. False if nothing is left to send."""
        check = self._check
        if check is None or self.remote.enforcing:
            return answer.check(check)
        # The copy has Python's own numbers, which a schema needs.
        self.remote.checked(check.event, jsonrpc.loads(answer.make(), exact=False))
        return True

    def verdict(self) -> Failure | None:
        """The failure in a task whose tracker is done."""
        tracker = self.tracker
        if self.remote.call.budget.purse is not None and tracker.state.ends_turn:
            hear_report(self.remote.attempt, (self._status or {}).get("metadata"))
        if tracker.state is _COMPLETED:
            if self.told and self._check is not None and self._built is not None:
                try:  # The caller of a send that returned at once will be refused this result.
                    self._check = ReplyCheck(self.remote.contract)
                    self.checked(Answer.of_result(self.request, self._built.task))
                except Failure as violation:
                    return violation.with_traceback(None)
            return None
        tracker.cancel_asked = self.owners.was_cancelled_by_caller(self)
        failure = tracker.verdict(failure_of_task(self._status or {}))
        return failure and self.remote.failed(failure)

    def _hang_up(self) -> None:
        self.events = None
        if self._reply is not None:
            self._reply.close()

    def close(self) -> None:
        """Let go of a task that has stopped, or that goes on without the gateway."""
        if self._listed:
            self._listed = False
            running = self.owners.running
            running[self.task_id].remove(self)
            if not running[self.task_id]:
                del running[self.task_id]
        if self._reply is not None:
            self._reply.finish()

    def give_up(self, *, cancel: bool = True) -> None:
        """Cancel a task that may still be running. Its slot is held until that is confirmed."""
        if self.tracker.cancelling:
            return
        if self.tracker.abandon(cancel=cancel):
            self._relays, self._built, self._idle = False, None, None
            self.remote.cancel(self._cancel()).add_done_callback(self._cancelled)
        else:
            self._cancelled(None)

    async def _cancel(self) -> None:
        while self.tracker.step is not DONE:
            if self.tracker.step is not READ:
                self._hang_up()
            await self.advance()

    def _cancelled(self, _: object) -> None:
        self._hang_up()
        self.close()
