"""Middleware that puts an MCP server's handlers behind the server's own walls."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from itertools import compress
from typing import Any

import anyio
import mcp.server
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp.types import INTERNAL_ERROR, INVALID_PARAMS, INVALID_REQUEST
from pydantic import BaseModel
from starlette.types import ASGIApp

from seawall._engine.api import Attempt, Call, Options, RemoteAttempt, current_attempt, is_label
from seawall._policy.faults import Failure, Fault
from seawall._protocols.common.grants import final_report
from seawall._protocols.common.refusal import in_words, write_refusal
from seawall._protocols.mcp.messages import (
    CALL_TOOL,
    MAX_WATCHED_TASKS,
    WORK,
    Json,
    failure_of_result,
    is_stateless,
    object_in,
    refusal_result,
    related_tasks,
    task_in,
    with_tools,
)
from seawall._protocols.mcp.tools import ToolWalls
from seawall._services.identity.identifier import Unidentified
from seawall._services.ownership import Owner, owners_of
from seawall._services.tool_access import ToolAccess
from seawall._wall import Seawall
from seawall.integrations._serving import work
from seawall.integrations._serving.arrival import (
    BadRequest,
    inbound_call,
    on_behalf_of,
    own_walls,
    pass_walls,
)
from seawall.integrations._serving.middleware import INFO_KEY, tenant_of
from seawall.integrations.mcp._server_middleware import McpMiddleware

_Request = ServerRequestContext[Any, Any]

_ABOUT_TASKS = ("tasks/", "subscriptions/listen")
_STATE, _TASK = "requestState", "task"


class MCPGuard:
    """Budgets, admission and tenants for an MCP server: `MCPServer(middleware=[guard])`.

    Args:
        name: The dependency whose slots, queue, timeout and tenant caps are this server's.

    Raises:
        ValueError: The dependency describes something to call, with `peers` for example.
    """

    def __init__(self, wall: Seawall, name: str) -> None:
        self._runtime = wall._runtime
        self._walls = ToolWalls(own_walls(wall._runtime, name))
        self._tasks = owners_of(self._walls.server)
        self._access = self._walls.server.extension(ToolAccess)

    def protect(self, app: ASGIApp) -> ASGIApp:
        """Wrap the server's HTTP app. It checks credentials, and ties sessions to tenants."""
        return McpMiddleware(self._walls.server, app)

    async def __call__(self, ctx: _Request, call_next: CallNext) -> HandlerResult:
        tenant = self._tenant_of(ctx)
        if tenant is not None and ctx.request_id is not None:
            related = related_tasks(object_in(ctx.params or {}, "_meta"))
            if not all(await self._owns(tenant, related, listed=False)):
                raise MCPError(INVALID_PARAMS, "no such task")
        if ctx.method not in WORK or ctx.request_id is None:  # These take no slot.
            with on_behalf_of(tenant):
                if ctx.method == "tools/list" and self._access.has_lists:
                    page = _as_json(await call_next(ctx))
                    return with_tools(page, self._access.allowed(tenant, page.get("tools", [])))
                if tenant is None or not ctx.method.startswith(_ABOUT_TASKS):
                    return await call_next(ctx)
                return await self._about_own_tasks(ctx, tenant, call_next)
        ctx = _with_own_state(ctx, tenant)
        call = self._call(ctx, tenant, call_next)
        if ctx.method == CALL_TOOL:
            call.failure = self._access.denial(tenant, str((ctx.params or {}).get("name")))
        if call.failure is None:
            await pass_walls(call)
        result = dict(call.value) if call.failure is None else _answer(ctx, call, call.failure)
        if call.budget.purse is not None:
            report = final_report(call.budget, goes_on=task_in(result) is not None)
            result["_meta"] = object_in(result, "_meta") | report
        if is_stateless(ctx.protocol_version):
            # A key's result may have been made for a request in an older revision.
            result.setdefault("resultType", "complete")
        if tenant is not None and isinstance(result.get(_STATE), str):
            result[_STATE] = _mark_of(tenant) + result[_STATE]
        if tenant is not None and (task := task_in(result)) is not None:
            self._tasks.remember(tenant, _TASK, task["taskId"], Owner(call.dep.dependency, ""))
            await self._tasks.stored(tenant)
        return result

    async def _about_own_tasks(
        self, ctx: _Request, tenant: str, call_next: CallNext
    ) -> HandlerResult:
        """The SDK leaves tasks to extensions, which know nothing of tenants."""
        params = ctx.params or {}
        watched = object_in(params, "notifications").get("taskIds") or []
        if not (isinstance(watched, list) and len(watched) <= MAX_WATCHED_TASKS):
            raise MCPError(INVALID_PARAMS, f"taskIds is a list of up to {MAX_WATCHED_TASKS} ids")
        names_none = ctx.method == "tasks/list" or not ctx.method.startswith("tasks/")
        named = watched if names_none else [params.get("taskId")]
        if not all(await self._owns(tenant, named, listed=False)):
            raise MCPError(INVALID_PARAMS, "no such task")
        result = await call_next(ctx)
        if ctx.method != "tasks/list":
            return result
        page = _as_json(result)
        owned = await self._owns(tenant, [task["taskId"] for task in page["tasks"]], listed=True)
        return page | {"tasks": list(compress(page["tasks"], owned))}

    async def _owns(self, tenant: str, ids: list[Any], *, listed: bool) -> list[Owner | None]:
        table = self._tasks
        try:
            owners = await table.owners(tenant, _TASK, [str(id_) for id_ in ids])
            if None in owners and (doubt := table.doubt() if listed else table.doubt_for(tenant)):
                raise doubt
            return owners
        except Failure as failure:
            words = in_words(self._walls.server.name, failure)
            raise MCPError(INTERNAL_ERROR, words, write_refusal(failure)) from None

    def _tenant_of(self, ctx: _Request) -> str | None:
        if ctx.request is None:
            # Over stdio the caller has started this process, and has no credentials to show.
            return self._runtime.config.identity.anonymous
        try:
            return tenant_of(self._runtime, getattr(ctx.request, "scope", {}).get(INFO_KEY))
        except Unidentified as stranger:
            raise MCPError(INVALID_REQUEST, stranger.reason) from None

    def _call(self, ctx: _Request, tenant: str | None, call_next: CallNext) -> Call:
        params = ctx.params or {}
        name = params.get("name")
        tool = str(name) if ctx.method == CALL_TOOL and is_label(name) else None
        dep = self._walls.server if tool is None else self._walls.of(tool)
        about = {key: params[key] for key in ("name", "uri", "arguments") if key in params}
        options = Options(skill=tool or ctx.method, input=about)
        try:
            return inbound_call(
                dep, tenant, object_in(params, "_meta"), options, lambda: _run(ctx, call_next)
            )
        except BadRequest as error:
            raise MCPError(INVALID_PARAMS, str(error)) from None


def _as_json(result: HandlerResult) -> Json:
    if isinstance(result, BaseModel):
        return result.model_dump(mode="json", by_alias=True, exclude_none=True)
    return result or {}


async def _run(ctx: _Request, call_next: CallNext) -> Json:
    # Cancelled anyio's way, a sync tool's task lasts as long as its thread, and so does its slot.
    attempt, scope = current_attempt(), anyio.CancelScope()

    async def handle() -> Json:
        result: HandlerResult = None
        with scope:
            result = await _minding_questions(attempt, ctx, call_next)
        return _as_json(result)

    result = await work.outcome_of(attempt, work.start(attempt, handle()), scope.cancel)
    if (failure := failure_of_result(result)) is None:
        return result
    raise work.failed(attempt, _failure_in(attempt, result, failure))


async def _minding_questions(attempt: Attempt, ctx: _Request, call_next: CallNext) -> HandlerResult:
    """Run the handler, with its clock stopped while it waits for the client's answer."""
    # Older SDKs cannot show what a handler sends. In 2026-07-28 a question ends the request.
    if is_stateless(ctx.protocol_version) or not hasattr(mcp.server, "OutgoingMiddleware"):
        return await call_next(ctx)
    remote = RemoteAttempt(attempt)

    async def send(message: mcp.server.MCPMessage[Any], send_on: mcp.server.SendNext) -> Any:
        if message.is_notification or message.method == "ping":
            return await send_on(message)
        remote.asked(question := object())
        try:
            return await send_on(message)
        finally:
            remote.answered(question)

    return await mcp.server.OutgoingMiddleware(send)(ctx, call_next)


def _failure_in(attempt: Attempt, result: Json, failure: Failure) -> Failure:
    """The SDK has caught a tool's exception by now, and left only a fixed sentence for it."""
    blocks = result.get("content") or [{}]
    if blocks[0].get("text") == f"Error executing tool {attempt.call.skill}":
        if attempt.nested is not None and attempt.nested.failed:
            return work.failure_below(attempt.nested.failed[-1])
        failure = Failure(Fault.CRASHED, "the tool raised an exception")
    failure.value = result
    return failure


def _answer(ctx: _Request, call: Call, failure: Failure) -> Json:
    if failure.value is not None:
        return dict(failure.value)
    if isinstance(failure.error, MCPError):
        raise failure.error
    if not call.attempts and failure.fault is Fault.CALLER:
        raise MCPError(INVALID_PARAMS, failure.reason)
    if failure.fault in (Fault.CRASHED, Fault.IGNORED) and failure.error is not None:
        raise failure.error  # The SDK knows how to answer its own, such as a ValidationError.
    failure = work.for_the_caller(failure)
    if ctx.method == CALL_TOOL:
        return refusal_result(call.account(), failure, stateless=is_stateless(ctx.protocol_version))
    words = in_words(call.dep.dependency, failure)
    raise MCPError(INTERNAL_ERROR, words, write_refusal(failure))


def _mark_of(tenant: str) -> str:
    return hashlib.blake2b(tenant.encode(), digest_size=16).hexdigest()


def _with_own_state(ctx: _Request, tenant: str | None) -> _Request:
    """Only the tenant that began a call may continue it. The SDK seals the state, mark and all."""
    params = ctx.params or {}
    state = params.get(_STATE)
    if tenant is None or state is None:
        return ctx
    if not isinstance(state, str) or not state.startswith(mark := _mark_of(tenant)):
        raise MCPError(INVALID_PARAMS, "Invalid or expired requestState")
    return replace(ctx, params={**params, _STATE: state.removeprefix(mark)})
