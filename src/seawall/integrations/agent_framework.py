"""Puts every tool of a Microsoft Agent Framework agent behind walls."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any

from seawall._content.contract import Contract
from seawall._extras import needs_extra
from seawall._wall import Seawall
from seawall.integrations._tool_use import ToolUse, report_unguarded, runtime_of
from seawall.integrations._tool_use.remote import Remote, remote_tools
from seawall.integrations._tool_use.results import (
    Image,
    as_text,
    quote_plain,
    read_plain,
    tool_error,
)

with needs_extra("agent-framework"):
    from agent_framework import Content, FunctionMiddleware, FunctionTool
    from agent_framework.exceptions import ToolExecutionException

__all__ = ["Isolate", "as_tools"]

_Function = Callable[..., Any]

#: The call that the middleware is passing on, and the function that is to pick it up.
_USE: ContextVar[tuple[ToolUse, Any] | None] = ContextVar("seawall.maf", default=None)
#: Set on a tool's stand-in function: the stand-in itself, since `functools.wraps` copies marks.
_MARK = "__seawall_stand_in__"


class Isolate(FunctionMiddleware):
    """Middleware: `Agent(client, tools=tools, middleware=[Isolate(wall)])`.

    A refused or failed call reaches the model as a result, and the run goes on.
    """

    def __init__(self, wall: Seawall) -> None:
        self._runtime = runtime_of(wall)

    async def process(self, context: Any, call_next: Callable[[], Awaitable[None]]) -> None:
        tool = context.function
        use = ToolUse(self._runtime, tool.name, context.arguments, _read, _quote)
        if tool.func is None or getattr(tool, "_invoke_sync_on_event_loop", False):
            report_unguarded(self._runtime, tool.name, "the framework itself runs it")
            await call_next()
            return
        # Middleware cannot swap the tool, and around `call_next` a sync tool would share threads.
        if getattr(tool.func, _MARK, None) is not tool.func:
            tool.func = _stand_in(tool.func)
        token = _USE.set((use, tool.func))
        try:
            await call_next()
        except Exception as error:
            if not (use.refused or use.crashed_with(error)):
                raise
            account = use.account()
            if use.refused and account["executed"] == "no":
                # Or a busy spell would use up the tool's own limits, which never reset.
                tool.invocation_count -= 1
                tool.invocation_exception_count -= 1
            context.result = [Content.from_text(as_text(account))]
        finally:
            _USE.reset(token)
        if use.note is not None:
            context.result = _with_note(use, context.result)


async def as_tools(client: Remote, *, prefix: str = "") -> list[Any]:
    """The tools of an `MCPClient`, or an `A2AClient` as one tool, for `Agent(tools=...)`."""
    return [
        FunctionTool(
            name=tool.name,
            description=tool.description,
            input_model=tool.schema,
            func=tool.function(_with_images),
        )
        for tool in await remote_tools(client, prefix)
    ]


def _with_images(text: str, images: Sequence[Image]) -> list[Any]:
    shown = [Content.from_uri(image.url, media_type=image.media_type) for image in images]
    return [Content.from_text(text), *shown] if text else shown


def _stand_in(fn: _Function) -> _Function:
    """Calls `fn` as it is, unless `Isolate` is passing a call to this very tool."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        use, meant = _USE.get() or (None, None)
        if use is None or meant is not stand_in:
            return fn(*args, **kwargs)
        return _guarded(use, fn, args, kwargs)  # The framework awaits this on its loop.

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await plain(*args, **kwargs)

    chosen: _Function = awaiting if inspect.iscoroutinefunction(fn) else plain
    stand_in = functools.wraps(fn, updated=())(chosen)
    setattr(stand_in, _MARK, stand_in)
    return stand_in


async def _guarded(
    use: ToolUse, fn: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    token = _USE.set(None)
    try:
        if getattr(fn, "__module__", None) == "agent_framework._mcp":
            return await use.around(lambda: _call_mcp(fn, args, kwargs))
        return await use.run(fn, args, kwargs)
    finally:
        _USE.reset(token)


async def _call_mcp(fn: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The framework raises an `isError` result, and only a cause tells it from a dead server."""
    try:
        return await fn(*args, **kwargs)
    except ToolExecutionException as error:
        if error.__cause__ is not None:
            raise
        raise tool_error([Content.from_text(str(error))]) from None


def _contents(result: Any) -> list[Any] | None:
    """The result as the framework's own content items, if it has any."""
    parts = result if isinstance(result, list | tuple) else [result]
    if not any(isinstance(part, Content) for part in parts):
        return None
    items: list[Any] = FunctionTool.parse_result(result)
    return items


def _with_note(use: ToolUse, result: Any) -> list[Any]:
    items = FunctionTool.parse_result(result)
    if len(items) == 1 and items[0].type == "text":
        return [_reworded(items[0], as_text(use.with_note(items[0].text)))]
    return [Content.from_text(as_text(use.note)), *items]


def _reworded(item: Any, text: str) -> Any:
    """The properties hold security labels, which must stay with the text."""
    return Content.from_text(text, additional_properties=item.additional_properties)


def _is_text(item: Any) -> bool:
    return bool(item.type == "text")


def _read(result: Any, contract: Contract | None) -> Any:
    if contract is None or (items := _contents(result)) is None:
        return read_plain(result, contract)
    texts = list(filter(_is_text, items))
    if not contract.structured:
        contract.check([item.to_dict() for item in items])
        return items
    checked = read_plain("".join(item.text for item in texts), contract)
    return contract.kept(items, _is_text, lambda: _reworded((texts or items)[0], as_text(checked)))


def _quote(result: Any, contract: Contract) -> Any:
    if (items := _contents(result)) is None:
        return quote_plain(result, contract)
    return [
        _reworded(item, contract.quoted(item.text)) if item.type == "text" else item
        for item in items
    ]
