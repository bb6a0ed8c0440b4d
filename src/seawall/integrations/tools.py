"""Runs one turn's tool calls behind walls, for an agent loop written by hand. Needs no extra."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from seawall._content.data import NOT_JSON
from seawall._engine.api import ASYNC, Runtime, kind_of
from seawall._policy.outcome import Executed, Outcome, Status
from seawall._util.threads import Threads
from seawall._wall import Seawall
from seawall.integrations._tool_use import (
    MAX_CALLS_IN_A_TURN,
    ToolUse,
    is_generator,
    report_unguarded,
    runtime_of,
)
from seawall.integrations._tool_use.results import as_text, turned_down

__all__ = ["run_tools", "run_tools_sync"]

_Function = Callable[..., Any]
_Tools = Mapping[str, _Function] | Iterable[_Function]
_Result = dict[str, Any]

_MAX_NAME = 200
_RESPONSES_TYPES = ("function_call", "custom_tool_call")


@dataclass(frozen=True, slots=True)
class _Request:
    #: The `type` of the call, which tells the provider's shape.
    shape: str
    id: str
    name: str
    #: JSON text or a dict; for an OpenAI custom tool, free text.
    arguments: Any

    def result(self, value: Any, *, failed: bool = False) -> _Result:
        text = as_text(value)
        if self.shape == "tool_use":
            block = {"type": "tool_result", "tool_use_id": self.id, "content": text}
            return {**block, "is_error": True} if failed else block
        if self.shape in _RESPONSES_TYPES:
            return {"type": f"{self.shape}_output", "call_id": self.id, "output": text}
        return {"role": "tool", "tool_call_id": self.id, "content": text}

    def turned_down(self, why: str) -> _Result:
        return self.result(turned_down(self.name[:_MAX_NAME], why), failed=True)


@dataclass(frozen=True, slots=True)
class _Job:
    request: _Request
    use: ToolUse
    fn: _Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    async def run(self) -> _Result:
        try:
            return self._answer(await self.use.run(self.fn, self.args, self.kwargs))
        except Exception as error:
            return self._failure(error)

    def run_blocking(self) -> _Result:
        try:
            return self._answer(self.use.run_blocking(self.fn, self.args, self.kwargs))
        except Exception as error:
            return self._failure(error)

    def _answer(self, value: Any) -> _Result:
        try:
            return self.request.result(self.use.with_note(value))
        except NOT_JSON:  # It contains itself, say. The work is done, and so may its siblings' be.
            name = self.request.name
            outcome: Outcome[None] = Outcome(
                status=Status.INVALID_OUTPUT, dependency=name, tool=name, executed=Executed.YES
            )
            return self.request.result(outcome.for_model(), failed=True)

    def _failure(self, error: Exception) -> _Result:
        if not self.use.failed:
            raise error
        return self.request.result(self.use.account(), failed=True)


async def run_tools(wall: Seawall, calls: Iterable[Any] | None, tools: _Tools) -> list[_Result]:
    """Run the calls side by side, and return a result for each, in order and in their own shape.

    A refusal, a tool's exception, an unknown tool and bad arguments are results too.

    Args:
        calls: `message.tool_calls` (OpenAI chat), `response.output` (OpenAI responses) or
            `message.content` (Anthropic), as SDK objects or dicts. Other items are passed over.
        tools: Sync or async functions, as a list or by name.
    """
    steps = _plan(runtime_of(wall), calls, _by_name(tools, blocking=False))
    tasks = {i: asyncio.create_task(s.run()) for i, s in enumerate(steps) if isinstance(s, _Job)}
    try:
        await asyncio.gather(*tasks.values())
    except BaseException:
        for task in tasks.values():
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)
        raise
    return [tasks[i].result() if isinstance(s, _Job) else s for i, s in enumerate(steps)]


def run_tools_sync(wall: Seawall, calls: Iterable[Any] | None, tools: _Tools) -> list[_Result]:
    """`run_tools` for blocking code. Tools with `isolation = "inline"` run on this thread."""
    steps = _plan(runtime_of(wall), calls, _by_name(tools, blocking=True))
    waiters = Threads("turn")
    try:
        started = {
            i: waiters.submit(contextvars.copy_context().run, step.run_blocking)
            for i, step in enumerate(steps)
            if isinstance(step, _Job) and not step.use.is_inline(step.fn)
        }
        here = [
            step.run_blocking() if isinstance(step, _Job) and i not in started else step
            for i, step in enumerate(steps)
        ]
        return [started[i].result() if isinstance(s, _Job) else s for i, s in enumerate(here)]
    finally:
        waiters.shutdown(wait=False)


def _by_name(tools: _Tools, *, blocking: bool) -> dict[str, _Function]:
    named: dict[str, _Function] = {}
    pairs = (
        tools.items()
        if isinstance(tools, Mapping)
        else ((getattr(fn, "__name__", None), fn) for fn in tools)
    )
    for name, fn in pairs:
        if not callable(fn) or not isinstance(name, str):
            raise TypeError("`tools` is a list of named functions, or a dict of name to function")
        if name in named:
            raise ValueError(f"two tools are named {name!r}")
        if is_generator(fn):
            raise TypeError(f"the tool {name!r} is a generator: a tool returns one result")
        if blocking and kind_of(fn) is ASYNC:
            raise TypeError(f"the tool {name!r} is async: use `await run_tools(...)`")
        named[name] = fn
    return named


def _plan(
    runtime: Runtime, calls: Iterable[Any] | None, tools: dict[str, _Function]
) -> list[_Job | _Result]:
    """Everything is read before anything runs, so that a malformed turn has no effects."""
    requests = list(_requests(runtime, calls))
    if (count := len(requests)) > MAX_CALLS_IN_A_TURN:
        raise ValueError(f"a turn may have {MAX_CALLS_IN_A_TURN} tool calls, and this has {count}")
    return [_step(runtime, request, tools) for request in requests]


def _step(runtime: Runtime, request: _Request, tools: dict[str, _Function]) -> _Job | _Result:
    if (fn := tools.get(request.name)) is None:
        return request.turned_down("There is no tool of this name.")
    given = request.arguments
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    if request.shape.startswith("custom"):
        args = (given,)
    else:
        try:
            given = json.loads(given.strip() or "{}") if isinstance(given, str) else given
        except NOT_JSON:
            return request.turned_down("The arguments are not valid JSON.")
        if not isinstance(given, Mapping | None):
            return request.turned_down("The arguments must be a JSON object.")
        given = kwargs = dict(given or {})
    try:
        inspect.signature(fn).bind(*args, **kwargs)
    except TypeError as error:
        return request.turned_down(f"The arguments do not fit: {str(error)[:_MAX_NAME]}.")
    except ValueError:
        pass  # A built-in with no signature.
    return _Job(request, ToolUse(runtime, request.name, given), fn, args, kwargs)


def _field(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


def _requests(runtime: Runtime, calls: Iterable[Any] | None) -> Iterator[_Request]:
    if isinstance(calls, str | bytes | Mapping) or hasattr(calls, "model_fields_set"):
        raise TypeError("pass a list: message.tool_calls, response.output or message.content")
    for index, item in enumerate(calls or ()):
        shape = _field(item, "type") or ("function" if _field(item, "function") else None)
        if not isinstance(shape, str):
            raise ValueError(f"item {index} is not a tool call or a content block: it has no type")
        if shape in ("function", "custom"):
            call_id, body = _field(item, "id"), _field(item, shape)
        elif shape in ("tool_use", *_RESPONSES_TYPES):
            call_id, body = _field(item, "id" if shape == "tool_use" else "call_id"), item
        else:
            if shape.endswith(("_call", "_tool_use")):
                why = "it is not a function call, so it was not run here"
                report_unguarded(runtime, str(_field(item, "name") or shape), why)
            continue
        name = _field(body, "name")
        if not (isinstance(call_id, str) and isinstance(name, str)):
            raise ValueError(f"tool call {index} has no id or no name")
        key = "arguments" if shape.startswith("function") else "input"
        yield _Request(shape, call_id, name, _field(body, key))
