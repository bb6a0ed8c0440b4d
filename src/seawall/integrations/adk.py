"""Puts every tool of a Google ADK app behind walls."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Awaitable
from functools import partial
from typing import Any

from seawall._content.contract import Contract
from seawall._content.mcp import check_tool_result, quote_tool_result
from seawall._extras import needs_extra
from seawall._wall import Seawall
from seawall.integrations._tool_use import ToolUse, is_generator, report_unguarded, runtime_of
from seawall.integrations._tool_use.remote import Remote, RemoteTool, remote_tools
from seawall.integrations._tool_use.results import quote_plain, read_plain, tool_error

with needs_extra("adk"):
    from google.adk.agents.callback_context import CallbackContext
    from google.adk.models.llm_request import LlmRequest
    from google.adk.plugins.base_plugin import BasePlugin
    from google.adk.tools.base_tool import BaseTool
    from google.adk.tools.function_tool import FunctionTool
    from google.adk.tools.tool_context import ToolContext
    from google.genai.types import FunctionDeclaration

__all__ = ["Isolate", "as_tools"]

#: The attribute of a call's own `ToolContext` that holds its `ToolUse`.
_USE = "_seawall_use"
#: ADK reads the results of these tools itself. They only repeat what the model said.
_READ_BY_ADK = ("set_model_response", "load_artifacts")


class Isolate(BasePlugin):
    """A plugin: `App(name=..., root_agent=agent, plugins=[Isolate(wall)])`. List it last.

    It covers every agent of the app. A refused or failed call reaches the model as a result, and
    the run goes on.
    """

    def __init__(self, wall: Seawall) -> None:
        super().__init__("seawall")
        self._runtime = runtime_of(wall)

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> None:
        for tool in llm_request.config.tools or ():
            for kind in getattr(tool, "model_fields_set", ()):
                if kind != "function_declarations" and getattr(tool, kind) is not None:
                    report_unguarded(self._runtime, kind, "the model's provider runs it")

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        """Only prepares. Running the tool here would skip the agent's own deny callbacks."""
        if isinstance(tool, _Remote):
            return
        is_live = tool_context._invocation_context.live_request_queue is not None
        if is_live and is_generator(getattr(tool, "func", None)):
            report_unguarded(self._runtime, tool.name, "a live session streams from it")
            return
        read, quote = partial(_read, tool_context), partial(_quote, tool, tool_context)
        use = ToolUse(self._runtime, tool.name, tool_args, read, quote)
        setattr(tool_context, _USE, use)
        # ADK has no hook around a tool, and this is the only one that a resumed call passes.
        run = vars(tool).get("run_async")
        if not isinstance(run, _Run):
            vars(tool)["run_async"] = _Run(tool, run)
        elif run.tool is not tool:  # A copy of a tool that has been here.
            vars(tool)["run_async"] = _Run(tool, run.own)

    async def on_tool_error_callback(
        self,
        *,
        tool: BaseTool,
        tool_args: dict[str, Any],
        tool_context: ToolContext,
        error: Exception,
    ) -> dict[str, Any] | None:
        use: ToolUse | None = getattr(tool_context, _USE, None)
        if use is None or not use.crashed_with(error):
            return None
        # ADK asks plugins first, but the agent's own recovery must come before the last resort.
        agent = tool_context._invocation_context.agent
        for callback in getattr(agent, "canonical_on_tool_error_callbacks", ()):
            answer = callback(tool=tool, args=tool_args, tool_context=tool_context, error=error)
            recovered: dict[str, Any] | None = (
                await answer if inspect.isawaitable(answer) else answer
            )
            if recovered is not None:
                return recovered
        return use.account()


async def as_tools(client: Remote, *, prefix: str = "") -> list[BaseTool]:
    """The tools of an `MCPClient`, or an `A2AClient` as one tool, for `LlmAgent(tools=...)`."""
    return [_Remote(tool) for tool in await remote_tools(client, prefix)]


class _Remote(BaseTool):
    def __init__(self, tool: RemoteTool) -> None:
        super().__init__(name=tool.name, description=tool.description)
        self._schema, self._ask = tool.schema, tool.function()

    def _get_declaration(self) -> FunctionDeclaration:
        return FunctionDeclaration(
            name=self.name, description=self.description, parameters_json_schema=self._schema
        )

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> Any:
        return {"result": await self._ask(**args)}


class _Run:
    """A tool's `run_async`. In an app without the plugin it changes nothing."""

    def __init__(self, tool: BaseTool, own: Any) -> None:
        self.tool = tool
        self.own = own

    async def __call__(self, *, args: dict[str, Any], tool_context: ToolContext) -> Any:
        tool = self.tool
        run = self.own or partial(type(tool).run_async, tool)
        use: ToolUse | None = getattr(tool_context, _USE, None)
        if use is None or use.name != tool.name:
            return await run(args=args, tool_context=tool_context)
        guarded = None if self.own else _with_wall(tool, use)
        if guarded is None:
            call = use.around(lambda: run(args=args, tool_context=tool_context))
            result = await _or_account(use, call)
        else:
            result = await type(tool).run_async(guarded, args=args, tool_context=tool_context)
            if use.crashed:  # The tool's class has swallowed the exception, as MCP tools do.
                return use.account()
            if use.call is None and _is_an_answer(tool_context, result):
                report_unguarded(use.runtime, tool.name, "its own run_async goes around ADK's")
        return use.with_note(result)


def _with_wall(tool: Any, use: ToolUse) -> Any:
    """A copy of the tool with the wall inside its confirmation and authentication steps."""

    async def invoke_callable(target: Any, kwargs: dict[str, Any]) -> Any:
        if target is not tool.func:
            return await tool._invoke_callable(target, kwargs)
        return await _or_account(use, use.run(tool._get_compatible_func(), (), kwargs))

    async def run_async_impl(**kwargs: Any) -> Any:
        return await _or_account(use, use.around(lambda: tool._run_async_impl(**kwargs)))

    guarded = copy.copy(tool)
    if isinstance(tool, FunctionTool) and not is_generator(tool.func):
        vars(guarded)["_invoke_callable"] = invoke_callable
    elif hasattr(tool, "_run_async_impl"):
        vars(guarded)["_run_async_impl"] = run_async_impl
    else:
        return None
    return guarded


async def _or_account(use: ToolUse, call: Awaitable[Any]) -> Any:
    try:
        return await call
    except Exception:
        if not use.refused:
            raise
        return use.account()


def _asks_a_person(context: ToolContext) -> bool:
    actions = context.actions
    return bool(actions.requested_tool_confirmations or actions.requested_auth_configs)


def _is_error(result: Any) -> bool:
    return isinstance(result, dict) and bool(result.get("isError") or result.get("error"))


def _is_an_answer(context: ToolContext, result: Any) -> bool:
    return not (_asks_a_person(context) or _is_error(result))


def _read(context: ToolContext, result: Any, contract: Contract | None) -> Any:
    if result is None or _asks_a_person(context):
        return result  # No answer yet.
    if not isinstance(result, dict):
        return read_plain(result, contract)
    if _is_error(result):
        raise tool_error(result)
    if contract is not None and contract.structured and _is_mcp(result):
        return check_tool_result(result, contract)
    return read_plain(result, contract)


def _is_mcp(result: Any) -> bool:
    return (
        isinstance(result, dict) and "isError" in result and isinstance(result.get("content"), list)
    )


def _said(block: dict[str, Any]) -> Any:
    resource = block.get("resource")
    return (resource if isinstance(resource, dict) else block).get("text") or block


def _quote(tool: BaseTool, context: ToolContext, result: Any, contract: Contract) -> Any:
    is_adks = tool.name in _READ_BY_ADK and type(tool).__module__.startswith("google.adk.tools.")
    if is_adks or _asks_a_person(context):
        return result
    if _is_mcp(result):
        # ADK shows the model the whole result as JSON, so no field may ride along unquoted.
        quoted = quote_tool_result(result, contract, validated=contract.has_schema)
        content = [{"type": "text", "text": contract.quoted(_said(b))} for b in quoted["content"]]
        data = {key: quoted[key] for key in quoted.keys() & {"structuredContent"}}
        return {"content": content, **data, "isError": bool(result["isError"])}
    if _is_error(result):
        return {
            "error": quote_plain(
                result.get("error", result) if len(result) == 1 else result, contract
            )
        }
    return quote_plain(result, contract)
