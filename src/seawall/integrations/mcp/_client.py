"""`MCPClient`: an MCP server's tools, resources and prompts behind its dependency's walls."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Self, TypeVar, Unpack, cast

from mcp.types import (
    CallToolResult,
    ErrorData,
    GetPromptResult,
    ListToolsResult,
    ReadResourceResult,
    Result,
)
from pydantic_core import to_jsonable_python

from seawall._config.findings import lacks_peers
from seawall._content.data import to_json
from seawall._content.limits import Meter
from seawall._content.mcp import quote_tool_result
from seawall._content.quoting import Quoted
from seawall._engine.api import (
    SCOPE,
    Call,
    CallOptions,
    DependencyState,
    Options,
    RemoteAttempt,
    current_attempt,
    is_label,
    named_for,
    run_call,
    with_options,
)
from seawall._policy.faults import Failure
from seawall._policy.outcome import Ended, Fallback, Status
from seawall._protocols.common.grants import hear_report, share_budget
from seawall._protocols.common.metadata import IDEMPOTENCY_KEY, outgoing
from seawall._protocols.common.refusal import read_fallback
from seawall._protocols.mcp import messages as wire
from seawall._protocols.mcp.handshakes import NOT_READY, getting_ready
from seawall._protocols.mcp.idle import idle_timer
from seawall._protocols.mcp.messages import Json
from seawall._protocols.mcp.tools import Tools, ToolWalls, heed_annotations, server_of
from seawall._services.tool_access import ToolAccess
from seawall._wall import Seawall
from seawall.integrations._mcp_process import patience_of
from seawall.integrations.mcp._connection import Connection, SessionLost
from seawall.integrations.mcp._peers import Peers
from seawall.integrations.mcp._sdk import Client, ClientRequestContext, InputRequiredResult
from seawall.integrations.mcp._sending import Sending

R = TypeVar("R", bound=Result)
T = TypeVar("T")

#: Sends one request on the SDK's session, given the keywords that all three requests take.
_Send = Callable[..., Awaitable[Result]]

_OURS = frozenset(
    {"server", "cache", "keep_open_on_network_error", "read_timeout_seconds"}
    | {"validate_tool_results"}
)
#: Between rounds in which the server asks for nothing but to be asked again.
_POLL_PAUSE = 0.1


class MCPClient:
    """An MCP server behind its dependency's walls, over stdio or streamable HTTP.

    It connects when first used, and again after a server has died. Use it on one event loop, and
    close it with `async with`, `aclose` or the wall's own `aclose`.

    Args:
        dependency: The name of a dependency that has `peers` or a `command`.
        client_options: Keywords for the SDK's `Client`, such as `elicitation_callback` or `mode`.
    """

    def __init__(self, wall: Seawall, dependency: str, **client_options: Any) -> None:
        server = wall._runtime.named(dependency)
        settings = server.settings
        if settings.protocol == "a2a" or lacks_peers(settings):
            raise ValueError(
                f"give dependency {dependency!r} the `peers` or `command` of an MCP server"
            )
        if settings.server is not None:
            raise ValueError(f"{dependency!r} is a wall for tools: use {settings.server!r}")
        if ours := _OURS & client_options.keys():
            raise TypeError(f"Seawall sets {min(ours)!r} itself, from the dependency's settings")
        # Made only so that the SDK checks the keywords now, and not on the first call.
        self._rounds = Client("http://localhost", **client_options).input_required_max_rounds
        self._wall, self._server, self._options = wall, server, client_options
        self._walls = ToolWalls(server)
        self._access = server.extension(ToolAccess)
        self._peers = Peers(server, client_options)

    def __repr__(self) -> str:
        return f"<seawall MCP client for {self._server.name!r}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """End the sessions, and the processes of stdio servers."""
        await self._peers.close()

    @asynccontextmanager
    async def session(self) -> AsyncIterator[MCPClient]:
        """A client with a session of its own on one peer, for a server that keeps state.

        Its calls stay with that peer even when it is ejected. If the session ends, they fail.
        """
        async with MCPClient(self._wall, self._server.dependency, **self._options) as own:
            await own._without_a_slot("initialize", own._peers.pin)
            yield own

    async def list_tools(self) -> ListToolsResult:
        """Every tool, from a list at most a minute old. Takes no slot. Raises `SeawallError`."""

        async def read(part: DependencyState, _: object, link: Connection) -> tuple[str, Tools]:
            return server_of(part), await link.tools()

        source, found = await self._without_a_slot("tools/list", read)
        tools = [json.loads(tool.description) for tool in found.values()]
        tools = await self._access.listed(SCOPE.get().tenant, tools, source)
        return ListToolsResult.model_validate({"tools": list(map(self._walls.as_listed, tools))})

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        progress_callback: Any = None,
        meta: Mapping[str, Any] | None = None,
        **options: Unpack[CallOptions],
    ) -> CallToolResult:
        """A result to give to the model, whatever happens.

        A refusal, a timeout or a dead server comes back as an `isError` result that says what to
        do next. Options are as for `Dependency.options`.
        """
        call = await self._call_tool(name, arguments, progress_callback, meta, options)
        outcome, failure = call.outcome(), call.failure
        if failure is None:
            result = _passed_on(call, call.value)
            if call.fallback is not None and not _is_tagged(result):
                result = wire.with_fallback(result, call.fallback, tool=True)
        elif isinstance(failure.value, dict) and failure.value.get("isError") is True:
            result = _passed_on(call, failure.value)
        else:
            result = wire.refusal_result(outcome, failure)
        return CallToolResult.model_validate(result)

    async def attempt_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        progress_callback: Any = None,
        meta: Mapping[str, Any] | None = None,
        **options: Unpack[CallOptions],
    ) -> Ended[CallToolResult]:
        """Like `call_tool`, for code that branches on how the call ended.

        The tool's own `isError` result is a `failed` outcome that has the result as its value.
        """
        call = await self._call_tool(name, arguments, progress_callback, meta, options)
        outcome = call.outcome()
        value = None
        if outcome.value is not None and outcome.status is not Status.INTERRUPTED:
            value = CallToolResult.model_validate(_passed_on(call, outcome.value))
        return cast("Ended[CallToolResult]", dataclasses.replace(outcome, value=value))

    async def read_resource(self, uri: str) -> ReadResourceResult:
        """Raises `SeawallError`, or the SDK's `MCPError` for an error from the server."""

        def send(client: Client, **common: Any) -> Awaitable[Result]:
            return cast(Awaitable[Result], client.session.read_resource(uri, **common))

        return await self._read("resources/read", {"uri": uri}, send, ReadResourceResult)

    async def get_prompt(
        self, name: str, arguments: dict[str, str] | None = None
    ) -> GetPromptResult:
        """Raises `SeawallError`, or the SDK's `MCPError` for an error from the server."""

        def send(client: Client, **common: Any) -> Awaitable[Result]:
            return cast(Awaitable[Result], client.session.get_prompt(name, arguments, **common))

        about = {"name": name, "arguments": arguments}
        return await self._read("prompts/get", about, send, GetPromptResult)

    async def _without_a_slot(
        self, method: str, use: Callable[[DependencyState, str | None, Connection], Awaitable[T]]
    ) -> T:
        try:
            return await self._peers.with_any(SCOPE.get().tenant, use)
        except Failure as failure:
            call = Call(self._server, Options(skill=method), use, (), {})
            call.failure = failure
            raise call.error() from None

    async def _read(self, method: str, about: Json, send: _Send, kind: type[R]) -> R:
        options = Options(skill=method, input=about, idempotent=True, front=True)
        call = await self._run(
            self._server, options, _Request(self._peers, send, None, {}), method, about
        )
        result = _as_result(call.result(), tool=False)
        if call.fallback is not None:
            result = wire.with_fallback(result, call.fallback, tool=False)
        return kind.model_validate(result)

    async def _call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None,
        progress: Any,
        meta: Mapping[str, Any] | None,
        given: CallOptions,
    ) -> Call:
        if not isinstance(name, str) or not isinstance(arguments, Mapping | None):
            raise TypeError("a tool is called with its name and a dict of arguments")
        plain = to_jsonable_python(dict(arguments or {}))

        def send(client: Client, **common: Any) -> Awaitable[Result]:
            return cast(Awaitable[Result], client.session.call_tool(name, plain, **common))

        # A model may make up any name, and it becomes a label in logs.
        label = name if is_label(name) else wire.CALL_TOOL
        base = Options(
            skill=label, input=plain, front=True, from_model=True, streaming=progress is not None
        )
        wall = self._walls.of(name)
        options = named_for(wall, with_options(base, given))
        request = _Request(self._peers, send, name, to_jsonable_python(dict(meta or {})), progress)
        request.access = self._access
        if (denial := self._access.denial(SCOPE.get().tenant, name)) is not None:
            call = Call(wall, options, request.send, (), {})
            call.failure = denial
            return call
        return await self._run(wall, options, request, name, plain)

    async def _run(
        self, wall: DependencyState, options: Options, request: _Request, *args: Any
    ) -> Call:
        """Make the call, and again for each round of input. No slot is held in between.

        `args` are for a fallback function.
        """
        tag: Fallback | None = None
        if (pinned := self._peers.pinned) is not None:
            wall, options, tag = self._stay_with(*pinned, wall, options, Status.FAILED)
        for _ in range(self._rounds + 1):
            call = Call(wall, options, request.send, args, {})
            if call.budget.purse is not None:
                share_budget(call)
            await run_call(call)
            asked = request.asked if call.failure is not None else None
            if asked is None or not await request.answer(asked):
                break
            if request.place is not None and tag is None:
                failure = cast(Failure, call.failure)
                wall, options, tag = self._stay_with(*request.place, wall, options, failure.status)
        call.fallback = call.fallback or (tag if call.failure is None else None)
        return call

    def _stay_with(
        self,
        part: DependencyState,
        url: str | None,
        wall: DependencyState,
        options: Options,
        why: Status,
    ) -> tuple[DependencyState, Options, Fallback | None]:
        options = dataclasses.replace(options, peer=url)
        if server_of(part) == self._server.dependency:
            return wall, options, None
        why = Status.FAILED if why is Status.INTERRUPTED else why
        tag = Fallback(wall.dependency, part.dependency, why)
        return part.runtime.dep(part.dependency), options, tag


class _Request:
    """One request through its attempts and its rounds of input. A tool call has `access`."""

    access: ToolAccess | None = None

    def __init__(
        self, peers: Peers, send: _Send, tool: str | None, meta: Json, progress: Any = None
    ) -> None:
        self._peers, self._send, self._tool, self._meta = peers, send, tool, meta
        self._progress = progress
        self._input: Json = {}
        #: What the server last asked for, on which client, and where that server is.
        self.asked: tuple[InputRequiredResult, Client] | None = None
        self.place: tuple[DependencyState, str | None] | None = None

    async def send(self, *_: object) -> Json:
        remote = RemoteAttempt(current_attempt())
        self.asked = None
        try:
            with contextlib.suppress(SessionLost):
                return await self._send_once(remote)
            return await self._send_once(remote)
        except Failure as failure:
            failure.__traceback__ = None  # The call keeps its failure, whose frames keep the call.
            raise

    async def _send_once(self, remote: RemoteAttempt) -> Json:
        call, part, url = remote.call, remote.call.dep, remote.attempt.peer.url
        link, name = self._peers.connection(part, url), self._tool
        if self.access is not None:
            link.lists.follow(self.access.held)
        if not link.is_connected:
            async with getting_ready(remote):
                await link.connected()
        async with remote.before_sending(NOT_READY):
            client = await link.client()
            tool = None if name is None else (await link.tools(name)).get(name)
        if self.access is not None and name is not None:
            await self.access.check(part, call.tenant, name, tool)
        heed_annotations(call, tool)
        try:
            answer = await self._ask(remote, link)
        except Failure as failure:
            raise remote.failed(failure) from None
        result = answer.model_dump(by_alias=True, mode="json", exclude_unset=True)
        if call.budget.purse is not None:
            hear_report(remote.attempt, result.get("_meta"))
        if isinstance(answer, InputRequiredResult):
            self.asked, self.place = (answer, client), (part, url)
        if (failed := wire.failure_of_result(result)) is not None:
            failed.value = None if self.asked else result
            raise remote.failed(failed)
        call.fallback = read_fallback(result.get("_meta"), part.dependency)
        if name is None:
            return result
        return remote.checked(partial(link.lists.check, part, tool, remote.contract), result)

    async def _ask(self, remote: RemoteAttempt, link: Connection) -> Result:
        meta = outgoing(remote, self._meta, relayed=False)
        common = {"meta": meta, "allow_input_required": True, **self._input}
        meter = Meter() if self._tool is None else remote.meter()
        sending = Sending(meter, patience_of(remote), meta[IDEMPOTENCY_KEY])
        async with idle_timer(remote) as progressed:

            async def on_progress(*report: object) -> None:
                progressed()
                remote.call.idempotent = False  # The caller has had part of the output.
                await self._progress(*report)

            if self._progress is not None:
                common["progress_callback"] = on_progress
            return await link.request(lambda sdk: self._send(sdk, **common), sending, remote)

    async def answer(self, asked: tuple[InputRequiredResult, Client]) -> bool:
        """Get what the server asked for from the user's callbacks. False if they can't give it."""
        (question, client), responses = asked, {}
        self.asked = None
        for key, request in (question.input_requests or {}).items():
            meta = request.params.meta if request.params else None
            context = ClientRequestContext(session=client.session, request_id=key, meta=meta)
            responses[key] = await client.session.dispatch_input_request(context, request)
            if isinstance(responses[key], ErrorData):
                return False
        if not responses:
            await asyncio.sleep(_POLL_PAUSE)
        self._input = {
            "input_responses": responses or None,
            "request_state": question.request_state,
        }
        return True


def _passed_on(call: Call, value: Any) -> Json:
    """An error and a fallback's answer have not met the call's contract, which may quote."""
    result = _as_result(value)
    if call.failure is None and call.fallback is None:
        return result
    return call.dep.checked(lambda given: quote_tool_result(given, call.contract), result)


def _as_result(value: Any, *, tool: bool = True) -> Json:
    """A fallback function may answer with an SDK result, with text or with data."""
    if isinstance(value, Result):
        return value.model_dump(by_alias=True, mode="json", exclude_unset=True)
    if not tool or (isinstance(value, dict) and isinstance(value.get("content"), list)):
        return cast(Json, value)
    if isinstance(value, str | Quoted):
        return {"content": [{"type": "text", "text": str(value)}]}
    data = to_jsonable_python(value)
    return {"content": [{"type": "text", "text": to_json(data)}], "structuredContent": data}


def _is_tagged(result: Json) -> bool:
    return read_fallback(result.get("_meta"), "") is not None
