"""The httpx transport under a wrapped client: one call for each of the SDK's requests."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

from seawall._engine.api import (
    ASYNC,
    SYNC,
    Call,
    Dependency,
    current_attempt,
    run_blocking,
    run_call,
)
from seawall._policy.exceptions import failure_of_send
from seawall._policy.faults import Failure
from seawall._protocols.common.redirects import MAX_REDIRECTS, redirect_target
from seawall._protocols.models import call as calls
from seawall._protocols.models.attempt import ModelAttempt, Sender
from seawall._protocols.models.fields import parsed
from seawall._protocols.models.request import ModelRequest
from seawall._protocols.models.secrets import Secrets
from seawall._services.spend.metering import metered
from seawall._util.timeouts import within
from seawall.integrations.http._errors import raise_failure
from seawall.integrations.http._library import as_stream, library_of
from seawall.integrations.http._request import (
    KEY_HEADERS,
    Outgoing,
    in_memory,
    limit_timeouts,
    peers_of,
    tail_of,
)
from seawall.integrations.models._connections import Connections
from seawall.integrations.models._readers import AsyncReader, SyncReader, too_late

#: The caller has the key, or the config that holds it.
_NO_SECRETS = Secrets()


class _Send(Sender):
    """A call's function. A fallback function gets the same argument: the SDK's request."""

    def __init__(self, request: ModelRequest, outgoing: Outgoing, connections: Connections) -> None:
        self.request = request
        self._outgoing = outgoing
        self._connections = connections

    def _begin(self) -> tuple[ModelAttempt, Any, Any]:
        """The attempt, its request, and what sends that."""
        attempt, outgoing = current_attempt(), self._outgoing
        dep, theirs = attempt.call.dep, outgoing.request
        library, url = library_of(type(theirs)), theirs.url
        own_base, peer = _path_of(url).removesuffix(self.request.path), attempt.peer.url
        if peer is not None and outgoing.tail is not None:
            at = library.URL(peer)
            url = at.copy_merge_params(url.params).copy_merge_params(at.params)
            own_base = _path_of(at)
        configured = dep.settings.headers_for(peer or "")
        has_key = not configured.keys().isdisjoint(KEY_HEADERS)
        shared = has_key or attempt.tenant is None
        model = self.begin(attempt, self.request, own_base, _NO_SECRETS, shared)
        url = url.copy_with(raw_path=model.path.encode() + (url.query and b"?" + url.query))
        request = outgoing.for_attempt(attempt, url)
        for name in KEY_HEADERS if has_key else ():  # A provider takes a key in several headers.
            if name not in configured and name not in dep.settings.forward_credentials:
                request.headers.pop(name, None)
        if model.body is not self.request.body:
            request.stream = library.ByteStream(model.body)
            request.headers["Content-Length"] = str(len(model.body))
        return model, request, self._connections.to(url, dep)

    def _answer(self, reader: AsyncReader | SyncReader) -> Any:
        try:
            answer = reader.model.hand_over()
        except Failure as failure:
            if not in_memory(self._outgoing.request):
                failure.should_retry = False
            raise
        if not isinstance(answer, bytes):
            return answer
        reader.first = answer
        reader.handed_over()
        return reader


class _AsyncSend(_Send):
    async def __call__(self, _: Any) -> Any:
        model, request, way = self._begin()
        try:
            response = await within(model.patience(), _send_async(way, request))
        except TimeoutError:
            raise model.silence() from None
        except Exception as error:
            raise failure_of_send(error) from None
        reader = as_stream(AsyncReader, request)(model, response, library_of(type(request)))
        model.head(response.status_code, dict(response.headers))
        while model.holding:
            await reader.next()
        return self._answer(reader)


class _SyncSend(_Send):
    def __call__(self, _: Any) -> Any:
        model, request, way = self._begin()
        timeouts = request.extensions["timeout"]
        theirs = timeouts.get("read")
        limit_timeouts(request, min(model.patience(), model.remote.time_left()))
        try:
            response = _send(way, request)
        except Exception as error:
            late = min(model.patience(), model.remote.time_left()) <= 0
            raise (too_late(model) if late else failure_of_send(error)) from None
        timeouts["read"] = theirs  # httpx looks again when it reads the body.
        reader = as_stream(SyncReader, request)(model, response, library_of(type(request)))
        model.head(response.status_code, dict(response.headers))
        while model.holding:
            reader.next()
        return self._answer(reader)


async def _send_async(way: Any, request: Any) -> Any:
    for _ in range(MAX_REDIRECTS):
        response = await way.handle_async_request(request)
        if not _redirect(request, response):
            return response
        await response.aclose()
    return await way.handle_async_request(request)


def _send(way: Any, request: Any) -> Any:
    for _ in range(MAX_REDIRECTS):
        response = way.handle_request(request)
        if not _redirect(request, response):
            return response
        response.close()
    return way.handle_request(request)


def _redirect(request: Any, response: Any) -> bool:
    """Aim the request at where the response points, if it is to be sent again."""
    location = response.headers.get("location")
    target = location and redirect_target(str(request.url), response.status_code, location)
    if not (target and in_memory(request)):
        return False
    request.url = request.url.copy_with(raw_path=target.encode())
    return True


def _path_of(url: Any) -> str:
    path: str = url.raw_path.decode().partition("?")[0]
    return path


class ModelTransport:
    """Serves httpx and httpx2, sync and async.

    Args:
        http: The httpx client that the SDK had, and `base_url` the SDK's own.
    """

    def __init__(self, dependency: Dependency, protocol: str, http: Any, base_url: str) -> None:
        self._dependency = dependency
        self._protocol = protocol
        self._base_url = base_url
        self._connections = Connections(http)

    def handle_request(self, request: Any) -> Any:
        call = self._call(request, _SyncSend, SYNC)
        run_blocking(call)
        return _response(call, request)

    async def handle_async_request(self, request: Any) -> Any:
        call = self._call(request, _AsyncSend, ASYNC)
        await run_call(call)
        return _response(call, request)

    def _call(self, request: Any, send: Any, kind: str) -> Call:
        dep = self._dependency._dep
        peers = peers_of(dep)
        tail = tail_of(request.url, peers) or tail_of(request.url, [self._base_url])
        path = (tail or _path_of(request.url)).partition("?")[0]
        body = b"".join(request.stream) if in_memory(request) else b""
        data = parsed(body) if "json" in request.headers.get("content-type", "") else None
        asked = ModelRequest(self._protocol, request.method, path, body, data)
        options = calls.options_for(asked, dep, self._dependency._options)
        if not in_memory(request):
            options.idempotent = False
        # A URL that is under no base, such as that of an upload, gets no configured key.
        outgoing = Outgoing(
            request, dep.dependency, tail, False, None, tail is None and bool(peers)
        )
        function = send(asked, outgoing, self._connections)
        call = metered(Call(dep, options, function, (request,), {}, kind, kind is SYNC))
        outgoing.key = calls.key_for_peer(call)
        return call

    def close(self) -> None:
        self._connections.close()

    async def aclose(self) -> None:
        await self._connections.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def _response(call: Call, request: Any) -> Any:
    """Every failure is a response, for an SDK retries any error that its transport raises."""
    library, value, failure = library_of(type(request)), call.value, call.failure
    if failure is not None and failure.value is None and call.dep.observing:
        raise_failure(call, library)
    call_request = calls.request_of(call)
    assert call_request is not None
    if isinstance(value, AsyncReader | SyncReader):
        status, headers = value.model.report.status, value.model.headers | calls.headers_about(call)
        response = library.Response(status, headers=_raw(headers), stream=value)
    elif isinstance(value, library.Response):
        response = value
    elif failure is None and not (isinstance(value, dict) and "body" in value):
        raise TypeError(f"a request's fallback function must return a {library.__name__}.Response")
    else:
        answer = calls.answer_of(call, call_request.dialect)
        body = library.ByteStream(answer["body"].encode("latin-1"))
        response = library.Response(answer["status"], headers=_raw(answer["headers"]), stream=body)
    call.value = call.attempt = None
    response.extensions["seawall"] = replace(call.account(), value=None)
    call.forget_failure()
    return response


def _raw(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]
