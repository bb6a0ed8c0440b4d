"""Turns a request that has arrived into a call on the server's own walls."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from typing import Any

from seawall._engine.api import Call, DependencyState, Options, Runtime, Scope, run_call, scoped
from seawall._policy.budget import UNLIMITED
from seawall._policy.budget import Limits as AnyLimits
from seawall._policy.faults import Fault, refusal
from seawall._protocols.common.metadata import (
    Limits,
    MalformedBudget,
    clamped,
    read_budget,
    read_key,
)
from seawall._services.identity.identifier import identifier_of
from seawall._util.clock import now

_FOR_CALLERS = ("peers", "cell", "command", "protocol", "delegation", "fallback")


class BadRequest(ValueError):
    """A budget or a key that cannot be read. The text quotes nothing from the request."""


def own_walls(runtime: Runtime, name: str) -> DependencyState:
    """The dependency that stands for the server itself. Raises ValueError."""
    identifier_of(runtime)  # So that a missing extra shows at the start.
    dep = runtime.named(name)
    for key in _FOR_CALLERS:
        if getattr(dep.settings, key):
            raise ValueError(
                f"dependency {name!r} has `{key}`, which is for something that is called:"
                " give the server a name of its own"
            )
    for key in ("allow_tenants", "require_scopes"):
        if getattr(dep.settings, key) != getattr(runtime.config.defaults, key):
            raise ValueError(
                f"dependency {name!r} has `{key}`, which only the gateway's routes enforce"
            )
    return dep


def inbound_call(
    dep: DependencyState,
    tenant: str | None,
    metadata: dict[str, Any],
    options: Options,
    fn: Callable[[], Awaitable[Any]],
) -> Call:
    """The budget starts now, so time in the queue counts. Raises `BadRequest`."""
    try:
        sent, key = read_budget(metadata), read_key(metadata)
    except MalformedBudget as error:
        if not dep.observing:
            raise BadRequest(str(error)) from None
        sent = key = None
    scope = Scope(UNLIMITED.narrowed(_granted(dep, sent), now()), tenant)
    # Repeating a handler is its caller's decision.
    options = replace(options, key=key, front=True, streaming=True, idempotent=False)
    call = Call(dep, options, fn, (), {}, scope=scope)
    call.parent = None  # A connection's context may have been copied inside some other call.
    return call


def on_behalf_of(tenant: str | None) -> AbstractContextManager[None]:
    """Round a handler that takes no slot, so that its guarded calls are still the tenant's."""
    return scoped(Scope(UNLIMITED, tenant))


async def pass_walls(call: Call) -> None:
    """Run the call. A server that is closing refuses, so that its callers go elsewhere."""
    if call.dep.runtime.closed:
        call.failure = refusal(Fault.OPEN, "the server is shutting down")
    else:
        await run_call(call)


def _granted(dep: DependencyState, sent: Limits | None) -> AnyLimits:
    """What was sent, filled in from the default and cut down to the ceilings."""
    serve, own = dep.runtime.config.serve, dep.settings.budget
    most = _over(serve.max_budget, serve.budget)
    # Each ceiling stands in where the other is silent, so that either may raise the default depth.
    ceiling = clamped(_over(own, most), _over(most, own))
    return clamped(_over(sent or serve.budget, serve.budget), ceiling)


def _over(upper: AnyLimits, lower: AnyLimits) -> Limits:
    pairs = ((getattr(upper, each.name), getattr(lower, each.name)) for each in fields(Limits))
    return Limits(*(below if above is None else above for above, below in pairs))
