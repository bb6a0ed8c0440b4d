"""Puts every tool of a LangChain agent or a LangGraph `ToolNode` behind walls."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from seawall._content.contract import Contract
from seawall._content.data import to_loose_json
from seawall._extras import needs_extra
from seawall._wall import Seawall
from seawall.integrations._tool_use import (
    MAX_CALLS_IN_A_TURN,
    ToolUse,
    report_unguarded,
    runtime_of,
)
from seawall.integrations._tool_use.remote import Remote, remote_tools
from seawall.integrations._tool_use.results import (
    Image,
    are_blocks,
    quote_content,
    read_blocks,
    read_plain,
)

with needs_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException
    from langgraph.types import Command

if TYPE_CHECKING:
    from langchain.agents.middleware import ModelRequest, ToolCallRequest

    _Middleware = AgentMiddleware[Any, Any, Any]
else:  # LangChain 1.0 keeps those names elsewhere, and has one type parameter fewer.
    _Middleware = AgentMiddleware

__all__ = ["Isolate", "as_tools"]

_Function = Callable[..., Any]

#: LangGraph sizes the pool as a run starts and queues a turn's calls on it, both before any hook.
_SMALL_POOL = (
    "under `invoke`, a fast tool can wait behind slow ones for one of LangGraph's few threads: "
    f"use `agent.with_config(max_concurrency={MAX_CALLS_IN_A_TURN})`, or `ainvoke`"
)


class Isolate(_Middleware):
    """Middleware: `create_agent(model, tools, middleware=[Isolate(wall)])`. List it last.

    For a `ToolNode`, pass its `wrap_tool_call` and `awrap_tool_call`. A refused or failed call
    reaches the model as a `ToolMessage`, and the run goes on.
    """

    def __init__(self, wall: Seawall) -> None:
        super().__init__()
        self._runtime = runtime_of(wall)

    def wrap_model_call(self, request: ModelRequest[Any], handler: _Function) -> Any:
        self._report_hosted(request)
        return handler(request)

    async def awrap_model_call(self, request: ModelRequest[Any], handler: _Function) -> Any:
        self._report_hosted(request)
        return await handler(request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: _Function) -> Any:
        if (getattr(request.runtime, "config", None) or {}).get("max_concurrency") is None:
            report_unguarded(self._runtime, "by LangGraph", _SMALL_POOL, "queued")
        use, request = self._begin(request, _for_blocking)
        try:
            return self._reply(use, request, handler(request))
        except Exception as error:
            if not _is_ours(use, error):
                raise
            return _failure_message(use, request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        use, request = self._begin(request, _for_async)
        try:
            return self._reply(use, request, await handler(request))
        except Exception as error:
            if not _is_ours(use, error):
                raise
            return _failure_message(use, request)

    def _report_hosted(self, request: ModelRequest[Any]) -> None:
        for tool in request.tools:
            if isinstance(tool, dict):
                name = str(tool.get("name") or tool.get("type") or next(iter(tool), "tool"))
                report_unguarded(self._runtime, name, "the model's provider runs it")

    def _begin(
        self, request: ToolCallRequest, guards: Callable[[BaseTool, ToolUse], dict[str, Any]]
    ) -> tuple[ToolUse, ToolCallRequest]:
        call, tool = request.tool_call, request.tool
        paired = tool is not None and tool.response_format == "content_and_artifact"
        read, quote = (_read_pair, _quote_pair) if paired else (_read, _quote)
        use = ToolUse(self._runtime, call["name"], call["args"], read, quote)
        if tool is None:
            return use, request
        copy = tool.model_copy()
        vars(copy).update(guards(tool, use))
        return use, request.override(tool=copy)

    def _reply(self, use: ToolUse, request: ToolCallRequest, result: Any) -> Any:
        # `handle_tool_errors` has put its own words in place of ours.
        if use.refused or _is_taken_for_bad_arguments(use, request):
            return _failure_message(use, request)
        if not use.met_a_wall and getattr(result, "status", None) != "error":
            why = "it answered without passing the wall: list Isolate after other middleware"
            report_unguarded(self._runtime, use.name, why)
        if use.note is not None:
            for message in _messages_in(result):
                message.content = _with_note(use, message.content)
        return result


async def as_tools(client: Remote, *, prefix: str = "") -> list[BaseTool]:
    """The tools of an `MCPClient`, or an `A2AClient` as one tool, for `create_agent`."""
    return [
        StructuredTool(
            name=tool.name,
            description=tool.description,
            args_schema=tool.schema,
            coroutine=tool.function(_with_images),
        )
        for tool in await remote_tools(client, prefix)
    ]


def _with_images(text: str, images: Sequence[Image]) -> list[Any]:
    shown = [{"type": "image", "base64": i.base64, "mime_type": i.media_type} for i in images]
    return [{"type": "text", "text": text}, *shown] if text else shown


def _is_ours(use: ToolUse, error: Exception) -> bool:
    """A `ToolException` that gets this far has no handler, and would end the run."""
    if use.call is None or use.call.raised is not error:
        return use.refused
    return use.failed or isinstance(error, ToolException)


def _is_taken_for_bad_arguments(use: ToolUse, request: ToolCallRequest) -> bool:
    """LangGraph quotes a `ValidationError` from the tool's body, and tells the model to try again.

    But the function has run by then, and what did not validate is most often the backend's answer.
    """
    asked_for = request.tool is not None and request.tool.handle_validation_error
    return use.call is not None and isinstance(use.call.raised, ValidationError) and not asked_for


def _failure_message(use: ToolUse, request: ToolCallRequest) -> ToolMessage:
    content, call_id = to_loose_json(use.account()), request.tool_call["id"]
    return ToolMessage(content, tool_call_id=call_id, name=use.name, status="error")


def _messages_in(result: Any) -> list[ToolMessage]:
    """A tool may answer with a message, or with a `Command` that carries one."""
    if isinstance(result, list):
        return [message for part in result for message in _messages_in(part)]
    if isinstance(result, Command):
        update = result.update
        return _messages_in(update.get("messages") if isinstance(update, dict) else update)
    return [result] if isinstance(result, ToolMessage) else []


def _with_note(use: ToolUse, content: Any) -> Any:
    if isinstance(content, str):
        return to_loose_json(use.with_note(content))
    return [{"type": "text", "text": to_loose_json(use.note)}, *content]


def _for_blocking(tool: BaseTool, use: ToolUse) -> dict[str, Any]:
    """What to replace on a copy of the tool. LangChain injects by signature, hence `wraps`."""
    name = "func" if isinstance(tool, StructuredTool | Tool) else "_run"
    if (fn := getattr(tool, name)) is None:
        return {}  # An async tool under `invoke`: LangChain's own error says so.

    @functools.wraps(fn)
    def guard(*args: Any, **kwargs: Any) -> Any:
        return _as_returned(tool, use, use.run_blocking(fn, args, kwargs))

    return {name: guard}


def _for_async(tool: BaseTool, use: ToolUse) -> dict[str, Any]:
    given: Any = isinstance(tool, StructuredTool | Tool) and (tool.coroutine or tool.func)
    fn = given or (tool._run if type(tool)._arun is BaseTool._arun else tool._arun)
    name = "coroutine" if given else "_arun"
    is_mcp = getattr(fn, "__module__", "").startswith(("langchain.mcp", "langchain_mcp"))
    sync_method = fn == tool._run

    @functools.wraps(fn)
    async def guard(*args: Any, **kwargs: Any) -> Any:
        if sync_method and kwargs.get("run_manager"):
            kwargs["run_manager"] = kwargs["run_manager"].get_sync()
        if is_mcp:
            return _as_returned(tool, use, await _call_mcp(use, lambda: fn(*args, **kwargs)))
        return _as_returned(tool, use, await use.run(fn, args, kwargs))

    return {name: guard}


async def _call_mcp(use: ToolUse, call: Callable[[], Awaitable[Any]]) -> Any:
    """The adapters raise an `isError` result, and the model is shown the exception."""
    try:
        return await use.around(call)
    except ToolException as error:
        if use.quoting is not None:
            error.args = (use.quoting.quoted(str(error)),)
            if blocks := vars(error).get("tool_content"):
                vars(error)["tool_content"] = quote_content(blocks, use.quoting)
        raise


def _as_returned(tool: BaseTool, use: ToolUse, value: Any) -> Any:
    """A fallback need not know that the tool returns an artifact too."""
    paired = tool.response_format == "content_and_artifact"
    return (value, None) if paired and use.note and not isinstance(value, tuple) else value


def _read(result: Any, contract: Contract | None) -> Any:
    if contract is None:
        return result
    messages = _messages_in(result)
    if not messages and not isinstance(result, Command):
        return read_plain(result, contract)
    for message in messages:
        if message.status != "error":
            message.content = read_plain(message.content, contract)
    return result


def _read_pair(result: Any, contract: Contract | None) -> Any:
    if contract is None or not (isinstance(result, tuple) and len(result) == 2):
        return _read(result, contract)
    content, artifact = result
    structured = artifact.get("structured_content") if isinstance(artifact, dict) else None
    if not are_blocks(content) or not (content or structured is not None):
        return read_plain(content, contract), artifact
    content, checked = read_blocks(content, structured, contract)
    return content, artifact if structured is None else {**artifact, "structured_content": checked}


def _quote(result: Any, contract: Contract) -> Any:
    messages = _messages_in(result)
    if not messages and not isinstance(result, Command):
        return quote_content(result, contract)
    for message in messages:
        message.content = quote_content(message.content, contract)
    return result


def _quote_pair(result: Any, contract: Contract) -> Any:
    """The artifact is for the program: no model is shown it."""
    if isinstance(result, tuple) and len(result) == 2:
        return _quote(result[0], contract), result[1]
    return _quote(result, contract)
