"""Puts every tool of a CrewAI crew or agent behind walls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from seawall._content.contract import Contract
from seawall._engine.api import ASYNC, Runtime, kind_of
from seawall._extras import needs_extra
from seawall._wall import Seawall
from seawall.integrations._tool_use import ToolUse, runtime_of
from seawall.integrations._tool_use.remote import Remote, remote_tools
from seawall.integrations._tool_use.results import as_text, quote_plain, read_plain, tool_error
from seawall.integrations._tool_use.subclass import give_subclass

with needs_extra("crewai"):
    from crewai import Agent, Crew
    from crewai.tools.base_tool import Tool
    from crewai.tools.tool_failure import ToolFailure
    from crewai.utilities.string_utils import sanitize_tool_name

__all__ = ["as_tools", "isolate"]

A = TypeVar("A")

#: Set on the function of a guarded copy of a tool: the tool that it is a copy of.
_MARK = "__seawall_tool__"


def isolate(wall: Seawall, crew: A) -> A:
    """Guard a crew's agents, or one agent, in place: `crew = isolate(wall, Crew(...))`.

    This covers the tools of agents, of tasks and of MCP servers, and copies of the crew. A refused
    or failed call reaches the model as a result, and the run goes on.
    """
    runtime = runtime_of(wall)
    agents: list[Any] = [crew]
    if isinstance(crew, Crew):
        named = [*crew.agents, crew.manager_agent, *(task.agent for task in crew.tasks)]
        agents = [agent for agent in named if agent is not None]
    for agent in agents:
        if not isinstance(agent, Agent):
            raise TypeError(f"expected a Crew or an Agent, not a {type(agent).__name__}")
    for agent in agents:
        give_subclass(runtime, agent, _overrides)
    return crew


async def as_tools(client: Remote, *, prefix: str = "") -> list[Any]:
    """The tools of an `MCPClient`, or an `A2AClient` as one tool, for an agent's `tools`.

    Calls come back to this event loop, so start the crew with `await crew.kickoff_async()`.
    """
    return [
        Tool(
            name=tool.name,
            description=tool.description,
            args_schema=tool.model(),
            func=tool.function(),
            cache_function=_never,  # A refusal is text here, and must not be served again.
        )
        for tool in await remote_tools(client, prefix)
    ]


def _never(*_: object) -> bool:
    return False


def _overrides(runtime: Runtime, base: Any) -> dict[str, Any]:
    """CrewAI's tool hooks come before and after a call, and cannot time it out or move it."""

    def guarded(tools: Iterable[Any] | None) -> list[Any]:
        return [_guarded(runtime, tool) for tool in tools or ()]

    def create_agent_executor(self: Any, tools: Any = None, task: Any = None) -> None:
        base.create_agent_executor(self, guarded(self.tools if tools is None else tools), task)

    # An agent that is started outside a crew reads its own list, and adds to it.

    def kickoff(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.tools = guarded(self.tools)
        return base.kickoff(self, *args, **kwargs)

    async def kickoff_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.tools = guarded(self.tools)
        return await base.kickoff_async(self, *args, **kwargs)

    def get_mcp_tools(self: Any, mcps: Any) -> list[Any]:
        return guarded(base.get_mcp_tools(self, mcps))

    def get_platform_tools(self: Any, apps: Any) -> list[Any]:
        return guarded(base.get_platform_tools(self, apps))

    methods = (create_agent_executor, kickoff, kickoff_async, get_mcp_tools, get_platform_tools)
    return {method.__name__: method for method in methods}


class _Worded(str):
    """Text that is ready for the model, whatever the tool's `result_schema` says."""


class _Degraded(_Worded):
    """A fallback's answer, which the crew's cache must not serve once the backend is back."""


def _guarded(runtime: Runtime, tool: Any) -> Any:
    """A copy of the tool with the wall around its function, inside its hooks and validation."""
    attribute = "func" if isinstance(tool, Tool) else "_run"
    owner, original = getattr(getattr(tool, attribute), _MARK, (None, tool))
    if owner is runtime:
        return tool
    tool, fn = original, getattr(original, attribute)
    guard = _behind_wall(runtime, sanitize_tool_name(tool.name), fn)
    setattr(guard, _MARK, (runtime, tool))

    def cache_function(arguments: Any = None, result: Any = None) -> bool:
        return not isinstance(result, _Degraded) and bool(tool.cache_function(arguments, result))

    def format_output_for_agent(result: Any) -> Any:
        return str(result) if isinstance(result, _Worded) else tool.format_output_for_agent(result)

    copy = tool.model_copy(update={"cache_function": cache_function})
    vars(copy).update({attribute: guard, "format_output_for_agent": format_output_for_agent})
    return copy


def _behind_wall(runtime: Runtime, name: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    def blocking(*args: Any, **kwargs: Any) -> Any:
        use = ToolUse(runtime, name, kwargs, _read, _quote)
        try:
            return _answer(use, use.run_blocking(fn, args, kwargs))
        except Exception as error:
            return _failure(use, error)

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        use = ToolUse(runtime, name, kwargs, _read, _quote)
        try:
            return _answer(use, await use.run(fn, args, kwargs))
        except Exception as error:
            return _failure(use, error)

    chosen: Callable[..., Any] = awaiting if kind_of(fn) is ASYNC else blocking
    return functools.wraps(fn, updated=())(chosen)


def _answer(use: ToolUse, value: Any) -> Any:
    if use.note is not None:
        return _Degraded(as_text(use.with_note(value)))
    return _Worded(value) if use.quoting is not None and isinstance(value, str) else value


def _failure(use: ToolUse, error: Exception) -> Any:
    """Returned, because CrewAI would show the model an exception's text, or call again."""
    if not use.failed:
        raise error
    account = use.account()
    retryable = account["retry_after_ms"] is not None
    return ToolFailure(message=as_text(account), retryable=retryable, details=account)


def _read(result: Any, contract: Contract | None) -> Any:
    if isinstance(result, ToolFailure):
        raise tool_error(result)
    return read_plain(result, contract)


def _quote(result: Any, contract: Contract) -> Any:
    if isinstance(result, ToolFailure):
        said = contract.quoted(result.as_agent_message())
        return result.model_copy(update={"message": said, "code": None})
    return quote_plain(result, contract)
