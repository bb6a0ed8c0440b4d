"""ASGI middleware that names each request's tenant, and counts it, before an SDK sees it."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from seawall._engine.api import DependencyState, Runtime
from seawall._policy.faults import Failure
from seawall._protocols.common.jsonrpc_errors import INTERNAL_ERROR, INVALID_REQUEST
from seawall._protocols.common.refusal import in_words, retry_after_header, write_refusal
from seawall._services.identity.identifier import Unidentified, identifier_of
from seawall.integrations._serving.limits import RequestLimits

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

#: Where a request's ASGI scope holds its `RequestInfo`.
INFO_KEY = "seawall.request"

#: Only a body that is larger than this is refused unread. Cancels and reads are smaller.
_LARGE = 64 * 2**10


@dataclass(slots=True)
class RequestInfo:
    """One HTTP request. It has no tenant on a public path, or where there are no tenants."""

    tenant: str | None
    refusal: Failure | None = None


def joined(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Headers as `Identifier` reads them."""
    headers: dict[str, str] = {}
    for name, value in pairs:
        name = name.lower()
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def headers_in(scope: Scope) -> dict[str, str]:
    pairs = scope["headers"]
    return joined((name.decode("latin-1"), text.decode("latin-1")) for name, text in pairs)


def is_public(runtime: Runtime, path: str) -> bool:
    return matching(path, runtime.config.serve.public_paths) is not None


def matching(path: str, patterns: Iterable[str]) -> str | None:
    """An app that serves files resolves "..", which would lead out of the pattern's folder."""
    return None if ".." in path else next((p for p in patterns if fnmatchcase(path, p)), None)


async def identify(runtime: Runtime, scope: Scope) -> str | None:
    """The tenant that a request's credentials name. Raises `Unidentified`."""
    identifier, client = identifier_of(runtime), scope.get("client")
    if not identifier.enabled or is_public(runtime, scope["path"]):
        return None
    return await identifier.tenant_of(headers_in(scope), client[0] if client else None)


def tenant_of(runtime: Runtime, info: RequestInfo | None) -> str | None:
    """Raises `Unidentified` where there are tenants and the request came round the middleware."""
    tenant = None if info is None else info.tenant
    if tenant is None and identifier_of(runtime).enabled:
        raise Unidentified(
            "the server did not check this request's credentials: its app is not wrapped in"
            " protect(), or the path is one of serve.public_paths"
        )
    return tenant


async def refuse(
    send: Send, status: int, reason: str, headers: dict[str, str] | None = None
) -> None:
    error = {"code": INVALID_REQUEST, "message": reason}
    await send_json(send, status, headers or {}, {"jsonrpc": "2.0", "id": None, "error": error})


async def send_json(send: Send, status: int, headers: dict[str, str], document: object) -> None:
    body = json.dumps(document).encode()
    headers = {"content-type": "application/json", "content-length": str(len(body))} | headers
    await send({"type": "http.response.start", "status": status, "headers": encoded(headers)})
    await send({"type": "http.response.body", "body": body})


def encoded(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def _raise(failure: Failure | None) -> None:
    if failure is not None:
        raise failure


class TenantMiddleware(ABC):
    """`walls` is the dependency that stands for the server."""

    def __init__(self, walls: DependencyState, app: ASGIApp) -> None:
        self.walls = walls
        self.runtime = walls.runtime
        self.app = app
        self._limits = RequestLimits.of(walls.runtime)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
            return
        try:
            info = RequestInfo(await identify(self.runtime, scope))
        except Unidentified as stranger:
            if scope["type"] == "http":
                await refuse(send, stranger.status, stranger.reason, stranger.headers)
            else:
                await send({"type": "websocket.close", "code": 1008})
            return
        scope = {**scope, INFO_KEY: info}
        if scope["type"] != "http" or self.walls.observing:
            await self.enter(info, scope, receive, send)
            return
        with ExitStack() as held:
            try:
                receive = await self._admit(info.tenant, scope, receive, held)
            except Failure as failure:
                refused = failure.with_traceback(None)
            else:
                await self.enter(info, scope, receive, send)
                return
        self.walls.count_failure(refused)
        headers = {"retry-after": retry_after_header(refused)}
        await send_json(send, 429, headers, self.refusal(scope, refused))

    async def _admit(
        self, tenant: str | None, scope: Scope, receive: Receive, held: ExitStack
    ) -> Receive:
        """Count the request until `held` closes, and read its body. Raises `Failure`."""
        if tenant is None and identifier_of(self.runtime).enabled:
            tenant = ""  # Callers on public paths share one tenant's share.
        headers = dict(scope["headers"])
        is_stream = scope["method"] == "GET" and b"text/event-stream" in headers.get(b"accept", b"")
        is_stream |= headers.get(b"mcp-method") == b"subscriptions/listen"
        account = held.enter_context(self._limits.open(tenant, is_stream=is_stream))
        length = headers.get(b"content-length", b"").lstrip(b"0")[:18]
        is_large = length.isdigit() and int(length) > _LARGE
        if tenant and is_large and self.starts_work(scope):
            _raise(self.walls.refusal_at_cap(tenant))
        if scope["method"] in ("GET", "HEAD"):
            return receive
        return await self._limits.read(account, receive)

    def refusal(self, scope: Scope, failure: Failure) -> object:
        """The JSON that refuses a request whose body has not been parsed."""
        words, data = in_words(self.walls.dependency, failure), write_refusal(failure)
        error = {"code": INTERNAL_ERROR, "message": words, "data": data}
        return {"jsonrpc": "2.0", "id": None, "error": error}

    @abstractmethod
    def starts_work(self, scope: Scope) -> bool:
        """Whether a large request, judged by its head alone, needs a slot of `walls`."""

    @abstractmethod
    async def enter(self, info: RequestInfo, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass the request on to `self.app`."""
