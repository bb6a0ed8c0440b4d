"""A relayed request behind the walls, whichever transport it came by."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from seawall._content.limits import Meter
from seawall._content.mcp import quote_tool_result
from seawall._engine.api import (
    Call,
    Options,
    RemoteAttempt,
    Scope,
    current_attempt,
    run_call,
    start_loop_count,
)
from seawall._gateway.holdings import dumps_large
from seawall._gateway.links import parse_large
from seawall._gateway.mcp.messages import Answer, Request
from seawall._gateway.mcp.owners import STATE, TASK, TOOL
from seawall._gateway.mcp.server import Server
from seawall._gateway.mcp.tasks import Ask, may_become_a_task
from seawall._http.exchange import Exchange
from seawall._policy.faults import Failure, Fault
from seawall._policy.outcome import Executed, Fallback, Status
from seawall._protocols.common import jsonrpc
from seawall._protocols.common.grants import hear_report, share_budget
from seawall._protocols.common.metadata import outgoing
from seawall._protocols.mcp import messages as mcp
from seawall._protocols.mcp.handshakes import NOT_READY
from seawall._protocols.mcp.idle import idle_timer
from seawall._protocols.mcp.messages import CALL_TOOL, Json
from seawall._protocols.mcp.tools import Tool, ToolWalls, heed_annotations, read_pages, server_of
from seawall._services.ownership import Owner
from seawall._util.clock import now

#: How long after a tool's last failure, and any hold, its calls are watched for a loop.
_SUSPECT_FOR = 600.0
_COST_OF_A_SUSPECT = 300
_UNEXPLAINED = (Status.FAILED, Status.INVALID_OUTPUT)


class Relay(ABC):
    """One request through all its attempts. A transport supplies `exchange` and `asker`.

    Attributes:
        session: The server's id of the session that the request is in, if the transport has any.
        origin: The HTTP request, if it came by one, against whose memory its parts count.
        shown: The tool's name as the caller knows it, if that is not the server's name for it.
        refused: A wall turned it away, and no server was asked.
        lost_session: Nothing ran, and nothing will until the caller has a new session.
    """

    session: str | None = None
    origin: Exchange | None = None
    shown = ""
    refused = lost_session = _streamed = _was_idempotent = _id_used = _became_a_task = False
    #: The last answer from a server, and the value or failure that it gave the call.
    _ending: tuple[Answer, object] | None = None
    _progressed: Callable[[], None] | None = None

    def __init__(self, server: Server, request: Request) -> None:
        self.server = server
        self.request = request

    @abstractmethod
    async def exchange(self, remote: RemoteAttempt, message: Json, meter: Meter) -> Answer:
        """Send `message` to the attempt's peer and return its answer, or raise `Failure`.

        If this ends early, it cancels the work.
        """

    @abstractmethod
    def asker(self, remote: RemoteAttempt) -> Ask:
        """The way to the attempt's peer for other requests. It may outlive this one."""

    def as_listed(self, tool: Json) -> Json:
        """A tool's definition in the form in which the caller's listings have it approved."""
        return tool

    async def written(self, remote: RemoteAttempt, message: Json) -> bytes:
        """`message` as bytes. A large one lets the event loop turn. Raises `Failure`."""
        if (size := len(self.request.raw)) <= jsonrpc.SLICE:
            return jsonrpc.dumps(message)
        async with remote.before_sending("the request was not written in time"):
            return await dumps_large(message, size, self.origin)

    def heard(self, call: Call, message: Json) -> None:
        """The caller gets a message that comes before the answer, so nothing may be repeated."""
        self._streamed = True
        self._was_idempotent |= call.idempotent
        call.idempotent = False
        if message["method"] == mcp.TOOLS_CHANGED:
            self.server.lists.changed()
        elif message["method"] == mcp.PROGRESS and self._progressed is not None:
            self._progressed()

    async def run(self, scope: Scope, key: str | None, owner: Owner | None) -> Answer:
        """The answer for the caller. Only `owner` gets the request, if there is one."""
        request, server, tenant = self.request, self.server, scope.tenant
        is_tool, walls, tag = request.method == CALL_TOOL, server.walls, None
        skill = request.name if is_tool else request.method
        has_rules = is_tool and server.access.open_under is not server.dep.settings
        if has_rules and (denial := server.access.denial(tenant, skill)) is not None:
            return await self._deny(denial)
        if owner is not None and owner.dependency != server.dep.name:
            walls = ToolWalls(server.dep.runtime.dep(owner.dependency))
            tag = Fallback(server.dep.name, owner.dependency, Status.FAILED)
        if tenant is not None and may_become_a_task(request):
            server.owners.table.check_room(tenant)
        watched_until = server.suspects.weight and server.suspects.get(tenant, skill)
        options = Options(
            skill=skill,
            key=key,
            input=request,
            idempotent=True if request.method in mcp.READS else None,
            peer=None if owner is None else owner.peer or None,
            from_model=bool(watched_until and watched_until > now()),
            front=True,
            streaming="progressToken" in request.meta,
        )
        has_walls = is_tool and walls.none_under is not server.dep.runtime.config
        wall = walls.of(skill) if has_walls else walls.server
        if len(request.raw) > jsonrpc.SLICE and (key or watched_until or wall.settings.quarantine):
            await request.load_input(self.origin)
        call = Call(wall, options, self._attempt, (), {}, scope=scope)
        call.origin = self.origin
        if scope.budget.purse is not None:
            share_budget(call, relayed=True)
        try:
            await run_call(call)
        finally:
            # An attempt that keeps its slot keeps the call, which need not keep the answer.
            answer, ending = self._ending or (None, self)
            value, call.value, self._ending = call.value, None, None
        if (failure := call.failure) is not None:
            call.idempotent |= self._was_idempotent
            self.refused = not call.attempts and failure.executed is Executed.NO
            if owner is not None and server.is_out_of_reach(tenant, failure):
                self.lost_session = True
            if is_tool and call.attempts:
                await self._suspect(call, failure)
            if answer is None or ending is not failure:
                return await self._in_words(call, failure)
        elif answer is None or ending is not value:
            answer = await self._shared(value)
        if fallback := call.fallback or tag:
            await answer.rewrite(
                lambda result: mcp.with_fallback(result, fallback, tool=is_tool), self.origin
            )
        if self._became_a_task:
            await server.owners.table.stored(tenant)
        return answer

    async def _deny(self, denial: Failure) -> Answer:
        request, dep, self.refused = self.request, self.server.dep, True
        about = {"skill": request.name, "origin": self.origin, "status": "refused"}
        dep.runtime.report_failure(dep.name, denial, **about)
        if "task" in request.params:
            return Answer.of_failure(request.id, dep.name, denial)
        return await self._shared(denial.value)

    async def _value_of(self, answer: Answer, call: Call) -> Json | bytes | None:
        """Under a key the result is shared, and perhaps stored, so it is text with every digit."""
        if call.options.key is None or answer.result is None:
            return answer.result
        result = (await parse_large(answer.raw, exchange=self.origin))["result"]
        return await dumps_large(result, len(answer.raw), self.origin)

    async def _shared(self, result: Any) -> Answer:
        """A result that another request got, perhaps in another revision."""
        size = 0
        if isinstance(result, bytes):
            size, result = len(result), await parse_large(result, exchange=self.origin)
        if self.request.stateless and isinstance(result, dict):
            result = {"resultType": "complete"} | result
        message = {"jsonrpc": "2.0", "id": self.request.id, "result": result}
        return Answer(message, await dumps_large(message, size, self.origin))

    async def _in_words(self, call: Call, failure: Failure) -> Answer:
        request = self.request
        if isinstance(failure.value, dict | bytes):
            return await self._shared(failure.value)
        if request.method != CALL_TOOL or "task" in request.params:
            return Answer.of_failure(request.id, call.dep.dependency, failure)
        if failure.status in _UNEXPLAINED:  # The model is not told why, so the operator must be.
            call.dep.warn_rarely("tool", "failed", f"{call.skill}: {failure.reason}")
        outcome = replace(call.summary(), tool=self.shown) if self.shown else call.summary()
        result = mcp.refusal_result(outcome, failure, stateless=request.stateless)
        return Answer.of_result(request.id, result)

    async def _suspect(self, call: Call, failure: Failure) -> None:
        rules, tool = call.dep.settings.loop_guard, call.skill
        if rules is None or failure.fault is Fault.INTERRUPTED:
            return
        until = now() + _SUSPECT_FOR + rules.hold
        self.server.suspects.put(call.tenant, tool, until, _COST_OF_A_SUSPECT + 4 * len(tool))
        if not call.options.from_model:
            with contextlib.suppress(Failure):
                await self.request.load_input(self.origin)
                start_loop_count(call, failure)

    async def _attempt(self) -> Json | bytes | None:
        remote = RemoteAttempt(current_attempt())
        try:
            return await self._send(remote)
        except Failure as failure:
            # The call keeps its failure, and the frames would keep the call, body and all.
            failure.__traceback__ = None
            # No other replica may take the call, whatever its input.
            failure.excuses_input |= failure.fault is Fault.NOT_SENT and remote.call.pin is not None
            raise

    async def _send(self, remote: RemoteAttempt) -> Json | bytes | None:
        request, call = self.request, remote.call
        is_tool, tool = request.method == CALL_TOOL, None
        contract = remote.contract if is_tool else None
        uses_schema = contract is not None and contract.uses_tool_schema
        access = self.server.access
        is_elsewhere = is_tool and call.dep is not self.server.dep
        has_rules = is_tool and access.open_under is not self.server.dep.settings
        is_reviewed = (has_rules and access.holds_changes) or (
            is_elsewhere and access.of(call.dep).holds_changes
        )
        if uses_schema or is_reviewed or (is_tool and call.dep.settings.trusted):
            needed = is_reviewed or (uses_schema and remote.enforcing)
            tool = await self._tool(remote, needed=needed)
            heed_annotations(call, tool)
        if is_reviewed or is_elsewhere:
            await access.check(call.dep, call.tenant, request.name, tool, self.as_listed)
        # An id is used once: the cancellation of an earlier attempt may still be on its way.
        id, self._id_used = mcp.fresh_id() if self._id_used else request.id, True
        params = request.params | {"_meta": outgoing(remote, request.meta, relayed=True)}
        message = request.message | {"id": id, "params": params}
        meter = Meter() if contract is None else remote.meter()
        try:
            if not call.options.streaming or remote.idle_timeout is None:
                answer = await self.exchange(remote, message, meter)
            else:
                async with idle_timer(remote) as self._progressed:
                    answer = await self.exchange(remote, message, meter)
        except Failure as failure:
            raise remote.failed(failure) from None
        if id is not request.id:
            answer.set_id(request.id)
        result = answer.result
        if call.budget.purse is not None and result is not None:
            hear_report(remote.attempt, result.get("_meta"))
        if result is not None and (
            result.get("resultType", "complete") != "complete" or "task" in result
        ):
            await self._take_up(remote, answer, result)
        if (failed := answer.failure()) is not None:
            if contract is not None and contract.quotes:
                quote = partial(quote_tool_result, contract=contract)
                await answer.rewrite(partial(remote.checked, quote), self.origin)
            raise await self._relayed(remote, answer, failed)
        if contract is not None:
            check = partial(
                self.server.lists.check, call.dep, tool if uses_schema else None, contract
            )
            answer.replace_result(remote.checked(check, answer.result or {}))
        value = await self._value_of(answer, call)
        self._ending = answer, value
        return value

    async def _take_up(self, remote: RemoteAttempt, answer: Answer, result: Json) -> None:
        """The server may have handed out a task or a request's state, which it alone knows."""
        server, tenant, attempt = self.server, remote.call.tenant, remote.attempt
        owner = Owner(server_of(remote.call.dep), attempt.peer.url or "")
        if (task := mcp.task_in(result)) is not None:
            self._became_a_task, table = True, server.owners.table
            table.remember(tenant, TASK, task["taskId"], owner)
            if server.has_contracts:
                tool = Owner(owner.dependency, self.request.name)
                table.remember(tenant, TOOL, task["taskId"], tool)
            server.tasks.hold(attempt, self.request, task, self.asker(remote))
        if isinstance(state := result.get("requestState"), str):
            sealed = server.owners.seal(tenant, STATE, state, owner)
            if sealed != state:
                await answer.rewrite(lambda result: result | {"requestState": sealed}, self.origin)

    async def _relayed(self, remote: RemoteAttempt, answer: Answer, failure: Failure) -> Failure:
        """Arrange for the caller to get the server's own answer, where that says more than ours."""
        if self._streamed and failure.executed is Executed.NO:
            failure.executed = Executed.UNKNOWN
        failure = remote.failed(failure)
        failure.excuses_input = self.session is not None and answer.is_lost_session
        failure.value = await self._value_of(answer, remote.call)
        speaks = answer.message is not None and answer.status != 429
        if (speaks or failure.fault is Fault.CALLER) and failure.fault is not Fault.INVALID_OUTPUT:
            self._ending = answer, failure
        return failure

    async def _tool(self, remote: RemoteAttempt, *, needed: bool) -> Tool | None:
        """The server's own description of the tool, from a list that the gateway asks for."""
        lists, name, tenant = self.server.lists, self.request.name, remote.call.tenant
        lists.follow(self.server.access.held)
        key, version = (remote.call.dep.name, self.session), lists.version
        if (tools := lists.fresh(tenant, key, name)) is None:
            async with remote.before_sending(NOT_READY):
                try:
                    tools = await read_pages(partial(self._get_page, remote))
                except Failure as failure:
                    failure.executed, tools = Executed.NO, {}
                    if needed:
                        raise
                    remote.call.dep.count_request("listing", remote.attempt.peer.url, failure)
                else:
                    remote.call.dep.count_request("listing", remote.attempt.peer.url, None)
            lists.keep(tenant, key, tools, version)
        return tools.get(name)

    async def _get_page(self, remote: RemoteAttempt, cursor: str | None) -> Json:
        meta = self.request.meta
        own = {key: meta[key] for key in meta if key.startswith("io.modelcontextprotocol/")}
        params = ({"_meta": own} if own else {}) | ({} if cursor is None else {"cursor": cursor})
        answer = await self.asker(remote)(Request.own("tools/list", params))
        if (failure := answer.failure()) is not None:
            answer.set_id(self.request.id)
            raise await self._relayed(remote, answer, failure)
        return answer.result or {}
