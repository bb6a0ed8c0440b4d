"""What a protocol implements to be served, what it is given, and what is checked before it."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from typing import Any
from urllib.parse import urlsplit

from seawall._config.dependency import DependencySettings
from seawall._config.gateway import Gateway
from seawall._config.root import Config
from seawall._content.contract import Contract
from seawall._engine.api import DependencyState, Runtime
from seawall._gateway.access_log import report_refused
from seawall._gateway.links import Link, Links
from seawall._gateway.pacing import Pacer
from seawall._gateway.route_access import RouteAccess
from seawall._http.exchange import Exchange, Refused
from seawall._http.headers import Headers
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.limits.memory import SharedLimit
from seawall._protocols.common import jsonrpc
from seawall._protocols.common.metadata import Limits
from seawall._protocols.common.refusal import in_words, is_429, retry_after_header, write_refusal
from seawall._services.identity.identifier import identifier_of
from seawall._services.identity.upstream import tokens_for
from seawall._util.hosts import KnownHosts

JSON: Headers = {"content-type": "application/json"}
_UTF8 = re.compile(r'charset\s*=\s*"?utf-?8"?\s*(;|$)')
_EXPOSED = (
    "a2a-extensions, etag, mcp-protocol-version, mcp-session-id, retry-after, www-authenticate"
)


class Route:
    """A dependency as callers see it, at `path`. A reload that keeps the name keeps the route.

    Attributes:
        has_one_peer: All of its work goes to the same place.
    """

    access: RouteAccess
    budget: Limits
    has_one_peer: bool

    def __init__(self, front: Front, dep: DependencyState, path: str) -> None:
        self.front = front
        self.dep = dep
        self.path = path
        self.pacer = Pacer()

    def configure(self, settings: DependencySettings) -> None:
        """Copy what every request reads, since a model is slow to read."""
        self.budget = Limits.of(settings.budget)
        self.has_one_peer = len(settings.peers) == 1 and settings.fallback is None


class RequestValidator:
    def __init__(self, settings: Gateway) -> None:
        self._public_url = (settings.public_url or "").rstrip("/")
        self._scheme = "http" if settings.tls is None else "https"
        self._origins = [origin.lower().rstrip("/") for origin in settings.allowed_origins]
        admin, public = settings.admin and settings.admin.host, urlsplit(self._public_url).hostname
        hosts = KnownHosts(
            filter(None, [*settings.allowed_hosts, settings.listen.host, admin, public])
        )
        self.knows_host = lru_cache(256)(hosts.knows)

    def base_url(self, exchange: Exchange) -> str:
        """The URL by which this caller knows the gateway."""
        return self._public_url or f"{self._scheme}://{exchange.headers['host']}"

    def admit(self, exchange: Exchange) -> bool:
        """Raise Refused, or return whether the request is still to be answered."""
        headers = exchange.headers
        if not self.knows_host(headers.get("host", "")):
            raise Refused(421, "the Host header is not one of gateway.allowed_hosts")
        if "origin" in headers and not self._admit_page(exchange, headers["origin"]):
            return False
        if "content-encoding" in headers and headers["content-encoding"].lower() != "identity":
            raise Refused(415, "the gateway reads no compressed requests")
        kind = headers.get("content-type", "")
        if ";" in kind and kind.lower().count("charset") != len(_UTF8.findall(kind.lower())):
            raise Refused(415, "the only charset is UTF-8")
        if "#" in exchange.query:
            raise Refused(400, "the request's target has a fragment")
        return True

    def _admit_page(self, exchange: Exchange, origin: str) -> bool:
        if origin.lower().partition("://")[2] == exchange.headers["host"].lower():
            return True
        if not any(fnmatchcase(origin.lower(), pattern) for pattern in self._origins):
            raise Refused(403, "the Origin header is not one of gateway.allowed_origins")
        exchange.extra = {
            "access-control-allow-origin": origin,
            "access-control-expose-headers": _EXPOSED,
            "vary": "origin",
        }
        if exchange.method != "OPTIONS":
            return True
        allowed = {
            "access-control-allow-methods": "GET, POST, DELETE",
            "access-control-allow-headers": exchange.headers.get(
                "access-control-request-headers", ""
            ),
            "access-control-max-age": "600",
        }
        exchange.respond(204, allowed)
        return False


class FrontContext:
    """What the fronts share. Read it afresh for each request, since a reload replaces its parts.

    Attributes:
        stopping: The drain is over, and the requests that remain are being cancelled.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.stopping = False
        self.streams = SharedLimit(runtime.config.gateway.max_connections // 2)

    def configure(self, config: Config) -> None:
        self._identifier = identifier = identifier_of(self.runtime)
        self.has_tenants = identifier.enabled
        self.links = Links(config, identifier.headers, partial(tokens_for, self.runtime))
        self.config, self.validator = config, RequestValidator(config.gateway)
        self.max_nesting = config.gateway.max_nesting

    async def tenant_of(self, exchange: Exchange, access: RouteAccess) -> str:
        """Who is calling a route, where there are tenants. Raises `Refused` if it may not."""
        if exchange.tenant is not None:
            return exchange.tenant
        connection = exchange.connection
        tenant = await access.identify(self._identifier, exchange)
        if tenant != connection.tenant and not connection.claim(tenant):
            exchange.keep_alive = False
            reason = "the tenant has its share of connections (max_connections)"
            raise Refused(429, reason, {"retry-after": "1"})
        exchange.tenant = tenant
        return tenant

    def contract_of(self, link: Link) -> Contract | None:
        """The output contract for an answer that did not come through the walls."""
        output = link.settings.output
        if output is None or self.runtime.dep(link.owner.dependency).observing:
            return None
        return Contract.of(output).named(link.owner.dependency)

    def json_of(self, exchange: Exchange) -> Any:
        """The request's body, parsed. Raises Malformed."""
        if exchange.held is None or (parsed := exchange.held.request) is None:
            return jsonrpc.loads(exchange.body, self.max_nesting)
        if isinstance(parsed, tuple):
            raise jsonrpc.Malformed(*parsed)
        return parsed.value

    def malformed(self, exchange: Exchange | None, name: str, bad: jsonrpc.Malformed) -> None:
        """Report a message to route `name` that will not be relayed, if it came by HTTP."""
        if exchange is not None:
            reason = f"JSON-RPC {bad.code}: {bad.reason}"
            report_refused(self.runtime, exchange, name, reason, message_id=bad.id)

    @contextmanager
    def open_stream(self, tenant: str | None) -> Iterator[None]:
        """Count a stream that holds no slot, or raise the refusal.

        A tenant's streams stop short of its connections, so it can still call and cancel.
        """
        if tenant is None:
            yield
            return
        if not self.streams.take(tenant, 1):
            reason = "the tenant has its share of open streams (max_connections)"
            raise refusal(Fault.BUSY, reason, 1.0, tenant_only=True)
        try:
            yield
        finally:
            self.streams.give_back(tenant, 1)


class Front(ABC):
    """One protocol. `rest` is what follows the route in the path: "", or "/" and more."""

    def __init__(self, app: FrontContext) -> None:
        self.app = app

    @abstractmethod
    async def handle(self, exchange: Exchange, route: Route, rest: str) -> None:
        """Answer the request, or raise `Refused`."""

    @abstractmethod
    def refuse(self, exchange: Exchange, rest: str, refused: Refused) -> None:
        """Send the refusal of a bad request. The route may be unknown and the body unread."""

    def starts_work(self, exchange: Exchange, route: Route, rest: str) -> bool:
        """Whether a large request, judged by its head alone, needs a slot of the route's."""
        return False

    def needs_id(self, exchange: Exchange) -> bool:
        """Whether the caller can take a refusal only as a JSON-RPC error with its request's id."""
        return False

    def error(self, name: str, rest: str, failure: Failure, id: Any) -> tuple[int, Headers, bytes]:
        """The status, headers and body that tell a caller of a failure of dependency `name`."""
        words, data = in_words(name, failure), write_refusal(failure)
        body = jsonrpc.error(id, jsonrpc.INTERNAL_ERROR, words, data)
        if is_429(failure):
            return 429, JSON | {"retry-after": retry_after_header(failure)}, body
        return 200, JSON, body

    def reloaded(self) -> None:  # noqa: B027
        """The app has a new config and new links."""

    def drain(self) -> None:  # noqa: B027
        """The gateway is about to stop: end the streams that carry no call."""
