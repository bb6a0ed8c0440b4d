"""Puts every tool of a LlamaIndex agent or `AgentWorkflow` behind walls."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from seawall._content.contract import Contract
from seawall._content.mcp import check_tool_result, quote_tool_result
from seawall._engine.api import GUARDED_BY, Runtime
from seawall._extras import needs_extra
from seawall._wall import Seawall
from seawall.integrations._tool_use import MAX_CALLS_IN_A_TURN, ToolUse, runtime_of
from seawall.integrations._tool_use.remote import Remote, remote_tools
from seawall.integrations._tool_use.results import (
    Image,
    as_text,
    mcp_content,
    quote_plain,
    read_plain,
    tool_error,
)
from seawall.integrations._tool_use.subclass import give_subclass

with needs_extra("llama-index"):
    from llama_index.core.agent.workflow import (
        AgentWorkflow,
        BaseWorkflowAgent,
        ToolCall,
        ToolCallResult,
    )
    from llama_index.core.llms import ImageBlock, TextBlock
    from llama_index.core.schema import BaseNode
    from llama_index.core.tools import FunctionTool, ToolMetadata, ToolOutput
    from llama_index.core.tools.types import BaseToolAsyncAdapter
    from llama_index.core.workflow import Context, step

__all__ = ["as_tools", "isolate"]

A = TypeVar("A")


def isolate(wall: Seawall, agent: A) -> A:
    """Guard `agent` in place and return it: `agent = isolate(wall, FunctionAgent(...))`.

    For several agents, pass their `AgentWorkflow`, which is what runs their tools. A refused or
    failed call reaches the model as a result, and the run goes on.
    """
    runtime = runtime_of(wall)
    if not isinstance(agent, BaseWorkflowAgent | AgentWorkflow):
        raise TypeError(f"expected an agent or an AgentWorkflow, not a {type(agent).__name__}")
    give_subclass(runtime, agent, _overrides)
    return agent


async def as_tools(client: Remote, *, prefix: str = "") -> list[Any]:
    """The tools of an `MCPClient`, or an `A2AClient` as one tool, for an agent's `tools`."""
    return [
        FunctionTool(
            async_fn=tool.function(_with_images),
            metadata=ToolMetadata(tool.description, tool.name, tool.model()),
        )
        for tool in await remote_tools(client, prefix)
    ]


def _with_images(text: str, images: Sequence[Image]) -> list[Any]:
    shown = [ImageBlock(image=i.base64.encode(), image_mimetype=i.media_type) for i in images]
    return [TextBlock(text=text), *shown] if text else shown


def _overrides(runtime: Runtime, base: Any) -> dict[str, Any]:
    async def get_tools(self: Any, *args: Any, **kwargs: Any) -> list[Any]:
        # "handoff" is the workflow's own tool, and no other may have that name.
        return [
            tool if tool.metadata.name == "handoff" else _guarded(runtime, tool)
            for tool in await base.get_tools(self, *args, **kwargs)
        ]

    async def call_tool(self: Any, ctx: Context, ev: ToolCall) -> ToolCallResult:
        return await base.call_tool(self, ctx, ev)

    # The step has four workers, which would be one queue for all tools in front of the walls.
    call_tool.__qualname__ = f"{base.__name__}.call_tool"
    return {"get_tools": get_tools, "call_tool": step(num_workers=MAX_CALLS_IN_A_TURN)(call_tool)}


def _guarded(runtime: Runtime, tool: Any) -> Any:
    async def acall(*args: Any, **kwargs: Any) -> Any:
        context = getattr(tool, "ctx_param_name", None)
        arguments = {name: value for name, value in kwargs.items() if name != context}
        use = ToolUse(runtime, tool.metadata.get_name(), arguments, _read, _quote)
        try:
            output = await _call(use, tool, args, kwargs)
        except Exception as error:
            if not use.failed:
                raise
            told = as_text(use.account())
            return ToolOutput(use.name, told, raw_input=arguments, is_error=True, exception=error)
        if not isinstance(output, ToolOutput):  # A fallback's answer.
            output = ToolOutput(use.name, as_text(output), raw_input=arguments, raw_output=output)
        if use.note is not None:
            others = [block for block in output.blocks if not isinstance(block, TextBlock)]
            output.blocks = [TextBlock(text=as_text(use.with_note(output.content))), *others]
        return output

    guarded = copy.copy(tool)
    vars(guarded)["acall"] = acall
    return guarded


def _call(use: ToolUse, tool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Awaitable[Any]:
    if not isinstance(tool, FunctionTool):
        if isinstance(tool, BaseToolAsyncAdapter):
            return use.run(_checked(tool.call, args, kwargs), args, kwargs)
        _checked(tool.acall, args, kwargs)
        return use.around(lambda: tool.acall(*args, **kwargs))
    # LlamaIndex would send a sync function to the event loop's shared threads.
    is_sync = getattr(tool.async_fn, "__qualname__", "").startswith("sync_to_async.")
    fn = tool.fn if is_sync else tool.async_fn

    async def function(*args: Any, **kwargs: Any) -> Any:
        if getattr(fn, "__module__", "").startswith("llama_index.tools.mcp"):
            return await use.around(lambda: fn(*args, **kwargs))
        return await use.run(_checked(fn, args, kwargs), args, kwargs)

    inner = copy.copy(tool)
    vars(inner)["_async_fn"] = function
    answer: Awaitable[Any] = inner.acall(*args, **kwargs)
    return answer


def _checked(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[..., Any]:
    """LlamaIndex checks no arguments, and a model's mistake must not count against the backend."""
    inspect.signature(fn, follow_wrapped=hasattr(fn, GUARDED_BY)).bind(*args, **kwargs)
    return fn


def _is_mcp(result: Any) -> bool:
    return type(result).__name__ == "CallToolResult"


def _as_json(result: Any) -> dict[str, Any]:
    found: dict[str, Any] = result.model_dump(by_alias=True, mode="json", exclude_none=True)
    return found


def _as_blocks(result: dict[str, Any]) -> list[Any]:
    """LlamaIndex shows a model the repr of an MCP result, with every field that rides along."""
    return _with_images(*mcp_content(result))


def _blocks_in(result: Any) -> list[Any] | None:
    parts = result if isinstance(result, list) else [result]
    blocks = [TextBlock(text=p.get_content()) if isinstance(p, BaseNode) else p for p in parts]
    return blocks if blocks and all(hasattr(block, "block_type") for block in blocks) else None


def _read(result: Any, contract: Contract | None) -> Any:
    if _is_mcp(result):
        if (plain := _as_json(result)).get("isError"):
            raise tool_error(result)
        if contract is None:
            return result
        if not contract.structured:
            contract.check(plain)
            return result
        return _as_blocks(check_tool_result(plain, contract))
    if isinstance(result, ToolOutput):
        if result.is_error:
            raise tool_error(result)
        result.blocks = _read_blocks(result.blocks, contract)
        return result
    if contract is not None and (blocks := _blocks_in(result)) is not None:
        return _read_blocks(blocks, contract)
    return read_plain(result, contract)


def _is_text(block: Any) -> bool:
    return isinstance(block, TextBlock)


def _read_blocks(blocks: list[Any], contract: Contract | None) -> list[Any]:
    if contract is None:
        return blocks
    checked = read_plain("\n".join(block.text for block in filter(_is_text, blocks)), contract)
    if not contract.structured:
        return blocks
    return contract.kept(blocks, _is_text, lambda: TextBlock(text=as_text(checked)))


def _quote(result: Any, contract: Contract) -> Any:
    if _is_mcp(result):
        return _as_blocks(quote_tool_result(_as_json(result), contract))
    if isinstance(result, ToolOutput):
        result.blocks = _quote(result.blocks, contract) if result.blocks else []
        return result
    if (blocks := _blocks_in(result)) is None:
        return quote_plain(result, contract)
    return [_quote_block(block, contract) for block in blocks]


def _quote_block(block: Any, contract: Contract) -> Any:
    if isinstance(block, TextBlock):
        return TextBlock(text=contract.quoted(block.text))
    if isinstance(inner := getattr(block, "content", None), list):  # A citable block.
        return block.model_copy(update={"content": [_quote_block(b, contract) for b in inner]})
    return block
