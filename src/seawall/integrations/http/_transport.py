"""Drives the call path for each request."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from seawall._engine.api import (
    ASYNC,
    NO_INPUT,
    SYNC,
    Call,
    Dependency,
    DependencyState,
    Lazy,
    RemoteAttempt,
    current_attempt,
    run_blocking,
    run_call,
    with_options,
)
from seawall._policy.exceptions import failure_of_send
from seawall._sim.faults import HttpFault
from seawall.integrations.http._errors import raise_failure
from seawall.integrations.http._injected import Injecting
from seawall.integrations.http._keys import key_after_redirect, key_for
from seawall.integrations.http._library import as_stream, library_of
from seawall.integrations.http._pool import Pool
from seawall.integrations.http._reply import Reply, response_of
from seawall.integrations.http._request import READS, Outgoing, in_memory, limit_timeouts
from seawall.integrations.http._streams import AsyncHeld, SyncHeld, Watch, is_late, sync_failure

#: Left on a write's extensions, so that a 307 or 308 takes the same key to where it is done.
_KEY = "seawall.key"

if TYPE_CHECKING:
    _AnyTransport = Any  # It stands in for four unrelated base classes.
else:
    _AnyTransport = object


@dataclass(frozen=True, slots=True)
class _Send:
    """A call's function. A fallback function gets the same argument: the caller's request."""

    send: Callable[[Outgoing, HttpFault | None], Any]
    outgoing: Outgoing
    fault: HttpFault | None = None

    def __call__(self, request: Any) -> Any:
        return self.send(self.outgoing, self.fault)

    def with_fault(self, fault: HttpFault) -> _Send:
        return replace(self, fault=fault)


class Transport(_AnyTransport):  # type: ignore[misc]
    """Sends each request through a dependency's walls, over connections of its own.

    One class serves httpx and httpx2, sync and async clients alike.

    Args:
        dependency: `wall[name]`, with any `.options(...)` that hold for all requests.
        options: Those of `httpx.HTTPTransport`, such as `verify`, `proxy` and `uds`.
    """

    def __init__(self, dependency: Dependency, **options: Any) -> None:
        if not isinstance(dependency, Dependency):
            raise TypeError('expected a dependency, as in wall["search"]')
        self._dependency = dependency
        self._options = options
        dep = dependency._dep
        self._pools = {dep: Pool(dep, **options)}

    def handle_request(self, request: Any) -> Any:
        call = self._call(request, self._send, SYNC)
        run_blocking(call)
        if call.attempt is not None:
            reply, watch = call.value
            return _streamed(call, reply, as_stream(SyncHeld, request)(reply, watch))
        return _whole(call, request)

    async def handle_async_request(self, request: Any) -> Any:
        call = self._call(request, self._send_async, ASYNC)
        await run_call(call)
        if call.attempt is not None:
            return _streamed(call, call.value, as_stream(AsyncHeld, request)(call.value))
        return _whole(call, request)

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.close()

    async def aclose(self) -> None:
        for pool in list(self._pools.values()):
            await pool.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _call(self, request: Any, send: Callable[..., Any], kind: str) -> Call:
        dep = self._dependency._dep
        options = with_options(self._dependency._options, request.extensions.get("seawall", {}))
        outgoing, reads = Outgoing.of(request, dep), request.method in READS
        described = Lazy(lambda: [request.method, str(request.url), b"".join(request.stream)])
        idempotent = True if reads and options.idempotent is None else options.idempotent
        options = replace(
            options,
            front=True,
            peer=outgoing.pin,
            key=key_after_redirect(options.key, request) if outgoing.redirected else options.key,
            input=described if in_memory(request) and options.input is NO_INPUT else options.input,
            idempotent=idempotent if in_memory(request) else False,
            streaming=options.key is None,
        )
        call = Call(dep, options, _Send(send, outgoing), (request,), {}, kind, kind is SYNC)
        if "idempotency-key" not in request.headers and (options.key or not reads):
            key = request.extensions.get(_KEY) if outgoing.redirected else None
            key = request.extensions[_KEY] = key or key_for(call, request)
            outgoing.key = key.encode("ascii", "backslashreplace").decode()
        return call

    def _pool_of(self, dep: DependencyState, fault: HttpFault | None) -> Pool | Injecting:
        """A cell or a fallback dependency has its own connections."""
        pool = self._pools.get(dep) or self._pools.setdefault(dep, Pool(dep, **self._options))
        return pool if fault is None else Injecting(pool, fault)

    async def _send_async(self, outgoing: Outgoing, fault: HttpFault | None) -> Any:
        attempt = current_attempt()
        remote, request = RemoteAttempt(attempt), outgoing.for_attempt(attempt)
        try:
            response = await self._pool_of(attempt.call.dep, fault).handle_async_request(request)
        except Exception as error:
            raise failure_of_send(error) from None
        attempt.on_release(response.stream.abandon)
        reply = Reply(remote, request, response)
        if not reply.whole:
            remote.commit()
            return reply
        async for chunk in response.stream:
            reply.feed(chunk)
        return reply.value()

    def _send(self, outgoing: Outgoing, fault: HttpFault | None) -> Any:
        attempt = current_attempt()
        remote, request = RemoteAttempt(attempt), outgoing.for_attempt(attempt)
        limit_timeouts(request, remote.time_left())
        try:
            response = self._pool_of(attempt.call.dep, fault).handle_request(request)
        except Exception as error:
            raise (attempt.timed_out() if is_late(remote) else failure_of_send(error)) from None
        attempt.on_release(response.stream.abandon)
        reply = Reply(remote, request, response)
        watch = Watch(reply)
        if not reply.whole:
            remote.commit()
            return reply, watch
        try:
            for chunk in response.stream:
                reply.feed(chunk)
        except Exception as error:
            raise sync_failure(remote, error) from None
        if watch.struck:
            raise attempt.timed_out()
        return reply.value()


def _streamed(call: Call, reply: Reply, body: object) -> Any:
    head = reply.response
    call.value = call.attempt = None
    extensions = head.extensions | {"seawall": call.account()}
    return type(head)(head.status_code, headers=head.headers, stream=body, extensions=extensions)


def _whole(call: Call, request: Any) -> Any:
    """As ever in httpx, an error status is a response and not an exception."""
    library = library_of(type(request))
    if call.failure is not None and call.failure.value is None:
        raise_failure(call, library)
    value = call.value if call.failure is None else call.failure.value
    if isinstance(value, library.Response):
        response = value
    elif call.fallback is not None and not (isinstance(value, dict) and "version" in value):
        raise TypeError(f"a request's fallback function must return a {library.__name__}.Response")
    else:
        response = response_of(value, library)
    if call.failure is not None and call.attempts > 1:
        # Only the innermost layer retries. The OpenAI and Anthropic SDKs obey this header.
        response.headers["x-should-retry"] = "false"
    response.extensions["seawall"] = replace(call.account(), value=None)
    call.forget_failure()
    return response
