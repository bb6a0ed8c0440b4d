"""Puts every tool of an OpenAI Agents SDK agent, and of its handoff targets, behind walls."""

from __future__ import annotations

import copy
import functools
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from types import CellType, FunctionType
from typing import Any, TypeVar

from seawall._content.contract import Contract
from seawall._content.data import NOT_JSON
from seawall._engine.api import Runtime
from seawall._extras import needs_extra
from seawall._wall import Seawall
from seawall.integrations._tool_use import ToolUse, report_unguarded, runtime_of
from seawall.integrations._tool_use.errors import is_tripwire
from seawall.integrations._tool_use.remote import Remote, RemoteTool, remote_tools
from seawall.integrations._tool_use.results import (
    Image,
    as_text,
    quote_content,
    quote_plain,
    read_blocks,
    read_plain,
    tool_error,
    turned_down,
)
from seawall.integrations._tool_use.subclass import give_subclass
from seawall.integrations._tool_use.use import OWN_WALLS

with needs_extra("openai-agents"):
    from agents import AgentBase, CustomTool, FunctionTool, Handoff
    from agents.tool import (
        ToolOutputFileContent,
        ToolOutputImage,
        ToolOutputText,
        default_tool_error_function,
        resolve_function_tool_failure_error_function,
    )
    from agents.tool_context import ToolContext

__all__ = ["as_tools", "isolate"]

A = TypeVar("A", bound=AgentBase[Any])
_Invoke = Callable[[ToolContext[Any], str], Awaitable[Any]]

#: The raw results of the MCP calls made for the running tool call: the SDK drops `isError`.
_MCP_RESULTS: ContextVar[list[Any] | None] = ContextVar("seawall.mcp_results", default=None)
_MARK = "__seawall_runtime__"


def isolate(wall: Seawall, agent: A) -> A:
    """Guard `agent` in place and return it: `agent = isolate(wall, Agent(...))`.

    This covers its MCP servers, its clones, the agents it hands off to and those it uses as tools.
    A refused or failed call reaches the model as a result, and the run goes on.
    """
    runtime = runtime_of(wall)
    if not isinstance(agent, AgentBase):
        raise TypeError(f"expected an Agent, not a {type(agent).__name__}")
    _isolate(runtime, agent)
    return agent


async def as_tools(client: Remote, *, prefix: str = "") -> list[FunctionTool]:
    """The tools of an `MCPClient`, or an `A2AClient` as one tool, for `Agent(tools=...)`."""
    return [_tool_of(remote) for remote in await remote_tools(client, prefix)]


def _tool_of(remote: RemoteTool) -> FunctionTool:
    ask = remote.function(_with_images)

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        if not isinstance(given := _parsed(arguments), dict):
            return as_text(turned_down(remote.name, "The arguments must be a JSON object."))
        return await ask(**given)

    tool = FunctionTool(
        remote.name, remote.description, remote.schema, invoke, strict_json_schema=False
    )
    setattr(tool, OWN_WALLS, True)
    return tool


def _with_images(text: str, images: Sequence[Image]) -> list[Any]:
    return [ToolOutputText(text=text), *(ToolOutputImage(image_url=i.url) for i in images)]


def _isolate(runtime: Runtime, agent: Any) -> None:
    if give_subclass(runtime, agent, _overrides):
        _isolate_neighbours(runtime, agent)


def _overrides(runtime: Runtime, base: Any) -> dict[str, Any]:
    async def get_all_tools(self: Any, run_context: Any) -> list[Any]:
        _isolate_neighbours(runtime, self)  # They may have been added since.
        return [_guarded(runtime, tool) for tool in await base.get_all_tools(self, run_context)]

    return {"get_all_tools": get_all_tools}


def _isolate_neighbours(runtime: Runtime, agent: Any) -> None:
    for tool in agent.tools:
        if (inner := getattr(tool, "_agent_instance", None)) is not None:
            _isolate(runtime, inner)
    for target in getattr(agent, "handoffs", ()):
        if isinstance(target, Handoff):
            _isolate_handoff(runtime, target)
        else:
            _isolate(runtime, target)


def _isolate_handoff(runtime: Runtime, handoff: Handoff[Any, Any]) -> None:
    choose: Any = handoff.on_invoke_handoff
    if getattr(choose, _MARK, None) is runtime:
        return
    choose = choose.__wrapped__ if hasattr(choose, _MARK) else choose

    @functools.wraps(choose)
    async def on_invoke_handoff(*args: Any, **kwargs: Any) -> Any:
        target = await choose(*args, **kwargs)
        _isolate(runtime, target)
        return target

    setattr(on_invoke_handoff, _MARK, runtime)
    handoff.on_invoke_handoff = on_invoke_handoff
    # A run that is resumed from its state starts at the target, with no handoff.
    known = getattr(handoff, "_agent_ref", None)
    if known is not None and (target := known()) is not None:
        _isolate(runtime, target)


def _guarded(runtime: Runtime, tool: Any) -> Any:
    if isinstance(tool, CustomTool):
        return _guarded_custom(runtime, tool)
    if not isinstance(tool, FunctionTool):
        report_unguarded(runtime, tool.name, "the model's provider or the SDK itself runs it")
        return tool
    if getattr(tool, OWN_WALLS, False):
        return tool
    tool = copy.copy(tool)
    # The SDK's invokers check approvals and turn exceptions into text. The wall goes inside them.
    holder, name = tool, "on_invoke_tool"
    for inner in ("_invoke", "_invoke_tool_impl"):
        invoker = getattr(holder, name)
        if type(invoker).__module__.startswith("agents.") and hasattr(invoker, inner):
            invoker = copy.copy(invoker)
            setattr(holder, name, invoker)
            holder, name = invoker, inner
    setattr(holder, name, _behind_wall(runtime, tool, holder, getattr(holder, name)))
    return tool


def _behind_wall(runtime: Runtime, tool: FunctionTool, holder: Any, invoke: _Invoke) -> _Invoke:
    server = getattr(tool, "_mcp_server_ref", None)
    function = _function_in(invoke)
    if function is None and hasattr(tool.on_invoke_tool, "__agents_sync_function_tool__"):
        report_unguarded(runtime, tool.name, "this version of the SDK keeps it on shared threads")

    async def guard(context: ToolContext[Any], arguments: str) -> Any:
        # The SDK checks a result against the tool's `output_type`, so quoting must wait for that.
        use = ToolUse(runtime, tool.name, _parsed(arguments), quote=lambda result, _: result)
        try:
            if function is not None:
                result = await _calling(invoke, function, use)(context, arguments)
            elif server is not None:
                result = await _call_mcp(use, server(), lambda: invoke(context, arguments))
            else:
                result = await use.around(lambda: invoke(context, arguments))
        except Exception as error:
            if not (use.refused or (use.crashed and _is_left_to_us(tool, context, error))):
                raise
            if use.crashed and (trace := getattr(holder, "_on_handled_error", None)):
                trace(tool, error, arguments, context)
            return _off_schema(context, use.account())
        if use.quoting is not None:
            result = _quote(result, use.quoting)
            if tool.output_json_schema is not None:
                return _off_schema(context, use.with_note(result))
        return result if use.note is None else _off_schema(context, use.with_note(result))

    vars(guard).update(vars(invoke) if isinstance(invoke, FunctionType) else {})
    return guard


def _function_in(invoke: Any) -> Callable[..., Any] | None:
    """The function given to `@function_tool`, which the SDK keeps only in a closure."""
    names = invoke.__code__.co_freevars if isinstance(invoke, FunctionType) else ()
    if "the_func" not in names or "is_sync_function_tool" not in names:
        return None
    function: Callable[..., Any] = invoke.__closure__[names.index("the_func")].cell_contents
    return function


def _calling(invoke: Any, function: Callable[..., Any], use: ToolUse) -> _Invoke:
    """The SDK's own invoker, which parses and validates, with the wall in place of the function.

    Left alone, it would send a sync function to the event loop's shared threads.
    """

    async def guard(*args: Any, **kwargs: Any) -> Any:
        return await use.run(function, args, kwargs)

    swaps = {"the_func": CellType(guard), "is_sync_function_tool": CellType(False)}
    cells = zip(invoke.__code__.co_freevars, invoke.__closure__, strict=True)
    closure = tuple(swaps.get(name, cell) for name, cell in cells)
    return FunctionType(invoke.__code__, invoke.__globals__, closure=closure)


async def _call_mcp(use: ToolUse, server: Any, invoke: Callable[[], Awaitable[Any]]) -> Any:
    results: list[Any] = []

    def read(output: Any, contract: Contract | None) -> Any:
        raw = results[-1] if results else None
        if getattr(raw, "is_error", False):
            raise tool_error(output)
        if contract is None or isinstance(output, str):
            return read_plain(output, contract)
        blocks = output if isinstance(output, list) else [output]
        return read_blocks(blocks, getattr(raw, "structured_content", None), contract)[0]

    if server is not None:
        _keep_results_of(server)
    use.read = read
    token = _MCP_RESULTS.set(results)
    try:
        return await use.around(invoke)
    finally:
        _MCP_RESULTS.reset(token)


def _keep_results_of(server: Any) -> None:
    call_tool = server.call_tool
    if hasattr(call_tool, _MARK):
        return

    @functools.wraps(call_tool)
    async def keeping(*args: Any, **kwargs: Any) -> Any:
        result = await call_tool(*args, **kwargs)
        if (results := _MCP_RESULTS.get()) is not None:
            results.append(result)
        return result

    setattr(keeping, _MARK, None)
    server.call_tool = keeping


def _guarded_custom(runtime: Runtime, tool: CustomTool) -> CustomTool:
    async def guard(context: ToolContext[Any], text: str) -> Any:
        use = ToolUse(runtime, tool.name, text)
        try:
            result = await use.run(tool.on_invoke_tool, (context, text), {})
        except Exception:
            if not use.failed:
                raise
            return as_text(use.account())
        return result if use.note is None else as_text(use.with_note(result))

    guarded = copy.copy(tool)
    guarded.on_invoke_tool = guard
    return guarded


def _quote(result: Any, contract: Contract) -> Any:
    """Images and files stay as they are, whether as the SDK's objects or as dicts."""
    parts = result if isinstance(result, list | tuple) else [result]
    kinds = ToolOutputText | ToolOutputImage | ToolOutputFileContent
    blocks = [p.model_dump(exclude_none=True) if isinstance(p, kinds) else p for p in parts]
    if blocks and all(map(_is_output_block, blocks)):
        return quote_content(blocks, contract)
    return quote_plain(result, contract)


def _is_output_block(block: Any) -> bool:
    """The SDK would write anything else out as it is, whatever its `type` says."""
    for kind in (ToolOutputText, ToolOutputImage, ToolOutputFileContent):
        with suppress(ValueError):
            return isinstance(block, dict) and "type" in block and bool(kind.model_validate(block))
    return False


def _parsed(arguments: str) -> Any:
    with suppress(*NOT_JSON):
        return json.loads(arguments or "{}")
    return arguments


def _is_left_to_us(tool: FunctionTool, context: ToolContext[Any], error: Exception) -> bool:
    """False for a tripwire, and if the user has said what becomes of this tool's exceptions."""
    if is_tripwire(error):
        return False
    handler = resolve_function_tool_failure_error_function(tool, context)
    formatter = getattr(getattr(context, "run_config", None), "tool_error_formatter", None)
    return handler is default_tool_error_function and formatter is None


def _off_schema(context: ToolContext[Any], account: Any) -> str:
    """Flagged as the SDK flags its own error text, which no `output_type` has to fit."""
    vars(context)["_function_tool_default_failure_handled"] = True
    return as_text(account)
