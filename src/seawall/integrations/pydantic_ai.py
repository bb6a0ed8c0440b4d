"""Puts every tool of a pydantic-ai agent behind walls."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from seawall._content.contract import Contract
from seawall._engine.api import Runtime
from seawall._extras import needs_extra
from seawall._wall import Seawall
from seawall.integrations._tool_use import ToolUse, report_unguarded, runtime_of
from seawall.integrations._tool_use.remote import Remote, remote_tools
from seawall.integrations._tool_use.results import Image, quote_plain, read_plain

with needs_extra("pydantic-ai"):
    from pydantic_ai import BinaryContent, RunContext, Tool, ToolDefinition, exceptions
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
    from pydantic_ai.exceptions import ModelRetry, SkipToolExecution
    from pydantic_ai.messages import TextContent, ToolCallPart, ToolReturn, is_multi_modal_content
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

__all__ = ["Isolate", "as_tools"]

#: Version 1 has no such class.
_TOOL_FAILED: type[ModelRetry] = getattr(exceptions, "ToolFailed", ModelRetry)
#: Carries a call from the capability's hook, which is outside the agent's other hooks, to the
#: toolset, which is inside them.
_USE: ContextVar[ToolUse | None] = ContextVar("seawall.pydantic_ai", default=None)


class Isolate(AbstractCapability[Any]):
    """A capability: `Agent(model, capabilities=[Isolate(wall)])`.

    A refused or failed call reaches the model as a result, and the run goes on.
    """

    def __init__(self, wall: Seawall) -> None:
        self._runtime = runtime_of(wall)

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _Walled(toolset, self._runtime)

    async def before_model_request(self, ctx: RunContext[Any], request_context: Any) -> Any:
        given = request_context.model_request_parameters
        for tool in given.native_tools if hasattr(given, "native_tools") else given.builtin_tools:
            report_unguarded(self._runtime, tool.kind, "the model's provider runs it")
        return request_context

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Any,
    ) -> Any:
        use = ToolUse(self._runtime, call.tool_name, args, _read, _quote)
        token = _USE.set(use)
        try:
            result = await handler(args)
        except Exception as error:
            if use.refused or use.crashed_with(error):
                return use.account()
            raise
        finally:
            _USE.reset(token)
        if isinstance(result, ToolReturn) and use.note is not None:
            return replace(result, return_value=use.with_note(result.return_value))
        return use.with_note(result)


async def as_tools(client: Remote, *, prefix: str = "") -> list[Tool[Any]]:
    """The tools of an `MCPClient`, or an `A2AClient` as one tool, for `Agent(tools=...)`."""
    return [
        Tool.from_schema(tool.function(_with_images), tool.name, tool.description, tool.schema)
        for tool in await remote_tools(client, prefix)
    ]


def _with_images(text: str, images: Sequence[Image]) -> list[Any]:
    return [text, *(BinaryContent.from_data_uri(image.url) for image in images)]


@dataclass
class _Walled(WrapperToolset[Any]):
    runtime: Runtime

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        use = _USE.get()
        if use is None or use.runtime is not self.runtime:
            use = ToolUse(self.runtime, name, tool_args, _read, _quote)
        use.arguments = tool_args
        guarded = _with_wall(tool, use)
        try:
            if guarded is None:
                return await use.around(lambda: self.wrapped.call_tool(name, tool_args, ctx, tool))
            result = await self.wrapped.call_tool(name, tool_args, ctx, guarded)
        except Exception as error:
            if use.refused:
                # Goes past the agent's error hooks, and after-hooks that expect the tool's type.
                raise SkipToolExecution(use.account()) from None
            if guarded is None and use.quoting and isinstance(error, (ModelRetry, _TOOL_FAILED)):
                # This is how an MCP server's error text reaches the model.
                error.message = use.quoting.quoted(error.message)
                error.args = (error.message,)
            raise
        if not use.met_a_wall:
            report_unguarded(
                self.runtime, name, "its toolset answered without calling its function"
            )
        return result


def _with_wall(tool: Any, use: ToolUse) -> Any:
    """A copy of a function tool that calls its function through `use`. None for other tools."""
    if (source := getattr(tool, "source_tool", None)) is not None:
        inner = _with_wall(source, use)
        return None if inner is None else replace(tool, source_tool=inner)
    schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    if schema is None or not hasattr(schema, "is_async"):
        return None

    async def function(*args: Any, **kwargs: Any) -> Any:
        return await use.run(schema.function, args, kwargs)

    return replace(tool, call_func=replace(schema, function=function, is_async=True).call)


def _read(result: Any, contract: Contract | None) -> Any:
    if contract is None or not isinstance(result, ToolReturn):
        return read_plain(result, contract)
    drops_text = contract.structured and not contract.keeps_text
    return replace(
        result,
        return_value=read_plain(result.return_value, contract),
        content=None if drops_text else result.content,
    )


def _quote(result: Any, contract: Contract) -> Any:
    if isinstance(result, ToolReturn):
        content = result.content
        if isinstance(content, str):
            content = contract.quoted(content)
        elif content is not None:
            content = [_quote_prompt_part(part, contract) for part in content]
        return replace(result, return_value=_quote(result.return_value, contract), content=content)
    if isinstance(result, list) and any(map(is_multi_modal_content, result)):
        return [_quote(part, contract) for part in result]
    return result if is_multi_modal_content(result) else quote_plain(result, contract)


def _quote_prompt_part(part: Any, contract: Contract) -> Any:
    if isinstance(part, TextContent):
        return replace(part, content=contract.quoted(part.content))
    return contract.quoted(part) if isinstance(part, str) else part
