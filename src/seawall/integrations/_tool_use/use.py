"""One tool call from a model.

An integration puts the wall as close to the tool's function as its framework allows, so that
approvals and deny hooks come first and hold no slot, and the engine sees the real function, value
and exception. A failure then rises through the framework's own error hooks. Further out, the
integration asks this object what the model should be told.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from types import FunctionType
from typing import Any

from seawall._content.contract import Contract
from seawall._engine.api import (
    ASYNC,
    GUARD_OPTIONS,
    GUARDED_BY,
    NO_OPTIONS,
    STREAM,
    SYNC,
    SYNC_STREAM,
    Call,
    Dependency,
    DependencyState,
    Event,
    Options,
    Runtime,
    kind_of,
    log_tool_error,
    run_blocking,
    run_call,
)
from seawall._policy.errors import SeawallError
from seawall._policy.exceptions import control_flow
from seawall._policy.faults import Fault
from seawall._policy.outcome import Outcome
from seawall._wall import Seawall
from seawall.integrations._tool_use.errors import hidden_failure
from seawall.integrations._tool_use.results import (
    Quoter,
    Reader,
    ResultCheck,
    quote_plain,
    read_plain,
)

MAX_CALLS_IN_A_TURN = 1_024
#: Set on the function of a tool from `as_tools`, whose client has walls of its own.
OWN_WALLS = "__seawall_own_walls__"
_MAX_REPORTED = 1_000
_MAX_NAME = 200


def runtime_of(wall: Seawall) -> Runtime:
    if not isinstance(wall, Seawall):
        raise TypeError(f"expected a Seawall, not a {type(wall).__name__}")
    return wall._runtime


def is_generator(fn: object) -> bool:
    return callable(fn) and kind_of(fn) in (STREAM, SYNC_STREAM)


def report_unguarded(runtime: Runtime, tool: str, why: str, state: str = "unguarded") -> None:
    """Log a warning and tell listeners, once for each tool."""
    reported: set[str] = runtime.services.setdefault("unguarded tools", set())
    tool = tool[:_MAX_NAME]
    if tool not in reported and len(reported) < _MAX_REPORTED:
        reported.add(tool)
        runtime.events.emit(Event(kind="tool", state=state, ref=tool, reason=why))


class ToolUse:
    """`arguments` are the model's: the loop guard compares them."""

    #: The call's contract, if it quotes.
    quoting: Contract | None = None
    _has_own_walls = False

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        arguments: Any,
        read: Reader = read_plain,
        quote: Quoter = quote_plain,
    ) -> None:
        self.runtime = runtime
        self.name = name
        self.arguments = arguments
        self.read = read
        self.quote = quote
        #: The last call made, if the tool got as far as its wall.
        self.call: Call | None = None

    async def run(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call the tool's own function, sync or async. Returns its value, or raises."""
        if getattr(fn, OWN_WALLS, False):
            self._has_own_walls = True
            return await fn(*args, **kwargs)
        if self._is_generator(fn):
            return fn(*args, **kwargs)
        call = self._call(fn, args, kwargs, blocking=False)
        await run_call(call)
        return self._result(call)

    def run_blocking(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._is_generator(fn):
            return fn(*args, **kwargs)
        call = self._call(fn, args, kwargs, blocking=True)
        run_blocking(call)
        return self._result(call)

    async def around(self, proceed: Callable[[], Awaitable[Any]]) -> Any:
        """Guard a tool that has no function to hand, such as an MCP server's."""

        async def opaque(**_: Any) -> Any:
            try:
                return await proceed()
            except Exception as error:
                if (failure := hidden_failure(error)) is None:
                    raise
                raise failure from None

        dep = self.runtime.dep_of_tool(self.name)
        if dep.uses_processes:
            report_unguarded(self.runtime, self.name, "it has no function to run in a process")
        # A fallback function is called with the model's arguments.
        kwargs = dict(self.arguments) if isinstance(self.arguments, Mapping) else {}
        call = self._checked(Call(dep, self._options(NO_OPTIONS), opaque, (), kwargs))
        await run_call(call)
        return self._result(call)

    def _is_generator(self, fn: Callable[..., Any]) -> bool:
        if found := is_generator(fn):
            report_unguarded(
                self.runtime, self.name, "a generator runs after its call has returned"
            )
        return found

    def is_inline(self, fn: Callable[..., Any]) -> bool:
        return self._walls_of(fn)[0].settings.isolation == "inline"

    def _call(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        blocking: bool,
    ) -> Call:
        dep, options, fn = self._walls_of(fn)
        kind = SYNC if blocking else kind_of(fn)
        if kind is ASYNC and dep.uses_processes:
            fn = _in_a_worker(dep, replace(options, key=None, resource=None), fn)
        call = Call(dep, self._options(options), fn, args, kwargs, kind, blocking)
        return self._checked(call)

    def _walls_of(
        self, fn: Callable[..., Any]
    ) -> tuple[DependencyState, Options, Callable[..., Any]]:
        """A tool that guards itself keeps its dependency and options, and makes one call."""
        own: DependencyState | None = getattr(fn, GUARDED_BY, None)
        mapped = self.runtime.config.dependency_of_tool(self.name)
        if own is None or own.runtime is not self.runtime or mapped not in (None, own.dependency):
            return self.runtime.dep_of_tool(self.name), NO_OPTIONS, fn
        # `functools.wraps` copies the guard's marks to any decorator above it.
        inner = getattr(fn, "__wrapped__", fn)
        options = getattr(fn, GUARD_OPTIONS, None)
        if options is None or type(fn) is not FunctionType or hasattr(inner, GUARDED_BY):
            return own, NO_OPTIONS, fn
        return own, options, inner

    def _options(self, base: Options) -> Options:
        return replace(base, skill=base.skill or self.name, input=self.arguments, from_model=True)

    def _checked(self, call: Call) -> Call:
        check = ResultCheck(call.contract, self.read)
        if call.contract is not None:
            call.gates += (check.follow,)
            self.quoting = call.contract if call.contract.quotes else None
        call.contract = check
        return call

    def _result(self, call: Call) -> Any:
        self.call = call
        failure = call.failure
        if failure is not None and failure.fault is Fault.TOOL_ERROR and failure.error is None:
            return self._passed_on(failure.value)
        if failure is not None and isinstance(failure.error, StopIteration):
            # A coroutine would swap it for an error that nobody knows as this tool's.
            stop, failure.error = failure.error, RuntimeError("the tool raised StopIteration")
            failure.error.with_traceback(stop.__traceback__).__cause__ = stop
        return self._passed_on(call.result())

    def _passed_on(self, value: Any) -> Any:
        """Quoting comes last, so that it covers an error's text and a fallback's answer too."""
        return value if self.quoting is None else self.quote(value, self.quoting)

    @property
    def met_a_wall(self) -> bool:
        return self.call is not None or self._has_own_walls

    @property
    def _error(self) -> BaseException | None:
        return None if self.call is None else self.call.raised

    @property
    def refused(self) -> bool:
        """The call ended with Seawall's verdict, not with an exception of the tool's own."""
        return isinstance(self._error, SeawallError)

    @property
    def crashed(self) -> bool:
        """The tool raised, and not in order to steer its framework."""
        return self._error is not None and not self.refused and not control_flow(self._error)

    @property
    def failed(self) -> bool:
        """The model is to get `account` in place of a result."""
        return self.refused or self.crashed

    def crashed_with(self, error: BaseException) -> bool:
        """`crashed`, and no hook of the user's has raised another error in its place."""
        return self._error is error and self.crashed

    def account(self) -> dict[str, Any]:
        """What the model is told of a failed call."""
        assert self.call is not None
        if not self.refused and (error := self._error) is not None:
            log_tool_error(self.call.dep, self.name, error)
        return replace(_truest(self.call), tool=self.name).for_model()

    @property
    def note(self) -> dict[str, Any] | None:
        """What the model is told beside an answer that came from a fallback."""
        if self.call is None or self.call.failure is not None or self.call.fallback is None:
            return None
        return replace(self.call.account(), tool=self.name).for_model()

    def with_note(self, value: Any) -> Any:
        note = self.note
        return value if note is None else note | {"result": value}


def _truest(call: Call) -> Outcome[Any]:
    """When the function is another dependency's guard, that one knows whether the work ran."""
    guard: DependencyState | None = getattr(call.fn, GUARDED_BY, None)
    error = call.raised
    if guard is not None and isinstance(error, SeawallError) and call.attempts == 1:
        inner = error.outcome
        if inner.dependency == guard.dependency:
            return inner
    return call.account()


def _in_a_worker(
    dep: DependencyState, options: Options, fn: Callable[..., Any]
) -> Callable[..., Any]:
    """The engine keeps a model's async call in this process, and sends the one inside it away."""
    if hasattr(fn, GUARDED_BY):
        return fn

    async def send(*args: Any, **kwargs: Any) -> Any:
        return await Dependency(dep, options).call(fn, *args, **kwargs)

    setattr(send, GUARDED_BY, dep)
    return send
