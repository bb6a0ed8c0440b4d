"""Puts every tool of a Strands agent behind walls."""

from __future__ import annotations

import asyncio
import base64
import copy
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any

from seawall._content.contract import Contract
from seawall._extras import needs_extra
from seawall._policy.faults import Failure, Fault
from seawall._wall import Seawall
from seawall.integrations._tool_use import ToolUse, is_generator, runtime_of
from seawall.integrations._tool_use.remote import Remote, RemoteTool, remote_tools
from seawall.integrations._tool_use.results import (
    Image,
    as_text,
    quote_plain,
    read_plain,
    tool_error,
)
from seawall.integrations._tool_use.use import OWN_WALLS

with needs_extra("strands"):
    from strands.middleware import ExecuteToolStage, ToolResultEvent
    from strands.plugins import Plugin
    from strands.tools.decorator import DecoratedFunctionTool
    from strands.tools.tools import PythonAgentTool

__all__ = ["Isolate", "as_tools"]

_Events = AsyncGenerator[Any, None]
_IMAGE_FORMATS = ("png", "jpeg", "gif", "webp")
#: How Strands words any exception of its MCP client. It keeps nothing else of it.
_MCP_FAILED = "Tool execution failed"


class Isolate(Plugin):
    """A plugin: `Agent(model, tools=tools, plugins=[Isolate(wall)])`.

    A refused or failed call reaches the model as a result, and the run goes on.
    """

    name = "seawall"

    def __init__(self, wall: Seawall) -> None:
        super().__init__()
        self._runtime = runtime_of(wall)

    def init_agent(self, agent: Any) -> None:
        agent.add_middleware(ExecuteToolStage, self._execute)

    async def _execute(self, context: Any, proceed: Callable[[Any], _Events]) -> _Events:
        """The wall goes inside a copy of the tool, so other middleware comes before it."""
        call = context.tool_use
        use = ToolUse(self._runtime, call["name"], call.get("input"), _read, _quote)
        # Strands takes the answer of this tool for the agent's own.
        if context.tool is not None and context.tool.tool_type != "structured_output":
            context = context.replace(tool=_with_wall(context.tool, use))
        async with aclosing(proceed(context)) as events:
            async for event in events:
                yield _reply(use, event) if isinstance(event, ToolResultEvent) else event


async def as_tools(client: Remote, *, prefix: str = "") -> list[Any]:
    """The tools of an `MCPClient`, or an `A2AClient` as one tool, for `Agent(tools=...)`."""
    return [_tool_of(remote) for remote in await remote_tools(client, prefix)]


def _tool_of(remote: RemoteTool) -> Any:
    ask = remote.function(_with_images)

    async def call(tool_use: Any, /, **_: Any) -> Any:
        answer = await ask(**tool_use["input"])
        content = [{"text": answer}] if isinstance(answer, str) else answer
        return {"toolUseId": tool_use["toolUseId"], "status": "success", "content": content}

    setattr(call, OWN_WALLS, True)
    spec: Any = {"name": remote.name, "description": remote.description}
    return PythonAgentTool(remote.name, spec | {"inputSchema": {"json": remote.schema}}, call)


def _with_images(text: str, images: Sequence[Image]) -> list[Any]:
    blocks: list[Any] = [{"text": text}] if text else []
    for image in images:
        if (form := image.media_type.removeprefix("image/")) in _IMAGE_FORMATS:
            source = {"bytes": base64.b64decode(image.base64)}
            blocks.append({"image": {"format": form, "source": source}})
        else:
            blocks.append({"text": image.left_out})
    return blocks


def _with_wall(tool: Any, use: ToolUse) -> Any:
    has_function = isinstance(tool, DecoratedFunctionTool | PythonAgentTool)

    async def function(*args: Any, **kwargs: Any) -> Any:
        return await use.run(tool._tool_func, args, kwargs)

    def stream(tool_use: Any, invocation_state: Any, **kwargs: Any) -> _Events:
        return _stream(use, tool_use, lambda: tool.stream(tool_use, invocation_state, **kwargs))

    guarded = copy.copy(tool)
    if has_function and not is_generator(tool._tool_func):
        vars(guarded)["_tool_func"] = function
    else:
        vars(guarded)["stream"] = stream
    return guarded


async def _stream(use: ToolUse, tool_use: Any, start: Callable[[], _Events]) -> _Events:
    """Guard an MCP tool, an agent or a generator to its end, and pass its progress on meanwhile."""
    progress: asyncio.Queue[Any] = asyncio.Queue(1)

    async def drain() -> Any:
        last = None
        async with aclosing(start()) as events:
            async for event in events:
                if isinstance(event, ToolResultEvent):
                    return _result_in(event)
                if _is_interrupt(event):
                    raise Failure(Fault.INTERRUPTED, "it asks for input", value=event)
                if _is_result(last := event):
                    continue  # A tool of the user's own class ends with a bare result.
                await progress.put(event)
        return last

    call = asyncio.ensure_future(use.around(drain))
    try:
        while not (call.done() and progress.empty()):
            waiting = asyncio.ensure_future(progress.get())
            try:
                await asyncio.wait([call, waiting], return_when=asyncio.FIRST_COMPLETED)
            finally:
                has_event = not waiting.cancel()
            if has_event:
                yield waiting.result()
    finally:
        call.cancel()
        await asyncio.wait([call])
    failure = use.call.failure if use.call is not None else None
    if failure is not None and _is_interrupt(failure.value):
        call.exception()
        yield failure.value
        return
    result = call.result()
    if not _is_result(result):  # A fallback's answer.
        result = {"status": "success", "content": [{"text": as_text(result)}]}
    yield ToolResultEvent({**result, "toolUseId": tool_use["toolUseId"]})


def _result_in(event: Any) -> Any:
    result = event.tool_result
    if event.exception is not None:
        raise event.exception
    if result["status"] == "error" and not result.get("isError"):
        first: dict[str, Any] = next(iter(result["content"]), {})
        if first.get("text", "").startswith(_MCP_FAILED):
            raise Failure(Fault.TRANSIENT, "the MCP call failed")
    return result


def _reply(use: ToolUse, event: Any) -> Any:
    result = event.tool_result
    if use.failed:
        told = {"status": "error", "content": [{"text": as_text(use.account())}]}
        return ToolResultEvent({**result, **told}, exception=event.exception)
    if use.note is None:
        return event
    content = result["content"]
    if len(content) == 1 and "text" in content[0]:
        content = [{"text": as_text(use.with_note(content[0]["text"]))}]
    else:
        content = [{"text": as_text(use.note)}, *content]
    return ToolResultEvent({**result, "content": content})


def _is_interrupt(event: Any) -> bool:
    return isinstance(event, dict) and "tool_interrupt_event" in event


def _is_result(value: Any) -> bool:
    return isinstance(value, dict) and "status" in value and isinstance(value.get("content"), list)


def _read(result: Any, contract: Contract | None) -> Any:
    if not _is_result(result):
        return read_plain(result, contract)
    if result["status"] == "error":
        raise tool_error(result)
    if contract is None:
        return result
    blocks, data = result["content"], result.get("structuredContent")
    if not contract.structured:
        contract.check([block for block in blocks if _is_words(block)])
        return result
    data = next((block["json"] for block in blocks if "json" in block), data)
    said = "".join(block.get("text", "") for block in blocks) if data is None else data
    checked = read_plain(said, contract)
    kept = [
        block
        for block in blocks
        if (
            contract.keeps_text if "text" in block else contract.keeps_files and "json" not in block
        )
    ]
    structured = {"structuredContent": checked} if "structuredContent" in result else {}
    first = [] if contract.keeps_text and data is None else [{"text": as_text(checked)}]
    return {**result, **structured, "content": [*first, *kept]}


def _is_words(block: dict[str, Any]) -> bool:
    return "text" in block or "json" in block


def _quote(result: Any, contract: Contract) -> Any:
    if not _is_result(result):
        return quote_plain(result, contract)
    content = [
        {"text": quote_plain(block.get("text", block.get("json")), contract)}
        if _is_words(block)
        else block
        for block in result["content"]
    ]
    return {**result, "content": content}
