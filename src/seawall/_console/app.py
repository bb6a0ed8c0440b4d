"""The dashboard and its API, as an ASGI app.

Anyone who can reach it may read state and metrics. Payloads, the audit trail and every action need
the token, in a header that no other site can make a browser send. Handlers run on threads, since
the gateway's own loop serves this app.
"""

from __future__ import annotations

import asyncio
import hmac
import json
import threading
import time
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Annotated, Any, TypeVar

from pydantic import Field

from seawall._config.admin import TOKEN_VARIABLE
from seawall._config.problems import ConfigError
from seawall._config.values import Section
from seawall._console import reviews
from seawall._console.page import for_page
from seawall._console.placement import placement, tenants_of
from seawall._console.report import Refusal, checked, without_history
from seawall._console.sources import AUDIT_LINES, RuntimeSource, Source
from seawall._engine.api import checked_tenant
from seawall._extras import needs_extra
from seawall._services.monitoring.counts import Json
from seawall._services.monitoring.failures import Query
from seawall._services.monitoring.overrides import Order
from seawall._services.review.records import ReviewError
from seawall._store import StoreError

with needs_extra("dashboard"):
    from starlette.applications import Starlette
    from starlette.concurrency import run_in_threadpool
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import Response
    from starlette.routing import Route

S = TypeVar("S", bound=Section)

MAX_BODY = 16 * 2**10
_READ_TIMEOUT = 10.0
#: However many people watch, a report is made at most this often.
_FRESH = 0.5
_MAX_MATCHES = 20
_SCRIPTS = (
    *("dashboard", "dom", "api", "charts", "fleet", "dependencies", "peers", "limits"),
    *("tenants", "failures", "overrides", "review", "audit"),
)
_FILES = {
    "/": ("index.html", "text/html"),
    "/dashboard.css": ("dashboard.css", "text/css"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


class _AuditPage(Section):
    offset: Annotated[int, Field(ge=0, le=50_000)] = 0
    limit: Annotated[int, Field(ge=1, le=1000)] = AUDIT_LINES


def console(source: Source, token: str | None = None) -> Starlette:
    """`token` is for when the configuration and the environment have none."""
    api = _Api(source, token)
    routes = [
        *(Route(path, _file) for path in _FILES),
        Route("/api/status", _handler(api.status_page)),
        Route("/api/page", _handler(api.page)),
        Route("/api/failures", _handler(api.failures)),
        Route("/api/tenant", _handler(api.tenant)),
        Route("/api/tenants", _handler(api.tenants)),
        Route("/api/review", _handler(api.review_page)),
        Route("/api/audit", _handler(api.audit, api.authorise)),
        Route("/api/session", _handler(lambda *_: {}, api.authorise)),
        Route("/api/review/{id}", _handler(api.review_show, api.authorise)),
        Route("/api/review/{id}", _handler(api.review_act, api.authorise), methods=["POST"]),
        Route("/api/overrides", _handler(api.override, api.authorise), methods=["POST"]),
    ]
    if isinstance(source, RuntimeSource):
        routes.append(Route("/metrics", lambda request: _metrics(source, request)))
    return Starlette(routes=routes)


def _file(request: Request) -> Response:
    name, kind = _FILES[request.scope["path"]]
    body = files("seawall._console").joinpath("static", name).read_bytes()
    return Response(body, headers=_HEADERS, media_type=kind)


def _metrics(source: RuntimeSource, request: Request) -> Response:
    try:
        from seawall.integrations.prometheus import _exposition
    except ModuleNotFoundError as error:
        return Response(f"{error}\n", 501, _HEADERS, "text/plain")
    body, kind = _exposition(source.gateway, request.headers.get("accept", ""))
    return Response(body, headers=_HEADERS | {"content-type": kind})


def _handler(
    work: Callable[[Request, bytes], Json], guard: Callable[[Request], None] | None = None
) -> Callable[[Request], Awaitable[Response]]:
    async def handle(request: Request) -> Response:
        data: Json
        try:
            if guard is not None:
                guard(request)
            body = await _body(request) if request.method == "POST" else b""
            status, data = 200, await run_in_threadpool(work, request, body)
        except HTTPException as error:
            status, data = error.status_code, {"error": error.detail}
        except reviews.Unconfirmed as error:
            status, data = 409, {"error": str(error), "confirm": True}
        except (Refusal, ReviewError, ConfigError, ModuleNotFoundError) as error:
            status, data = 400, {"error": str(error)}
        except StoreError as error:
            status, data = 503, {"error": str(error)}
        return Response(json.dumps(data), status, _HEADERS, "application/json")

    return handle


async def _body(request: Request) -> bytes:
    body = b""
    try:
        async with asyncio.timeout(_READ_TIMEOUT):
            async for piece in request.stream():
                if len(body := body + piece) > MAX_BODY:
                    raise HTTPException(413, f"a request is at most {MAX_BODY:,} bytes")
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, "the request's body did not arrive") from None
    return body


def _parsed(model: type[S], body: bytes) -> S:
    try:
        data: Any = json.loads(body)
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise Refusal("the body must be a JSON object")
    return checked(model, data)


class _Api:
    def __init__(self, source: Source, token: str | None) -> None:
        self._source = source
        self._token = token
        self._lock = threading.Lock()
        self._latest: tuple[float, Json] | None = None

    def authorise(self, request: Request) -> None:
        headers = request.headers
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        site = headers.get("sec-fetch-site")
        # A proxy may rewrite Host, so the browser's own word on the site comes first.
        foreign = origin is not None and origin.lower().partition("://")[2] != host
        if foreign if site is None else site not in ("same-origin", "none"):
            raise HTTPException(403, "requests from other sites are refused")
        try:
            token = self._source.config.admin.secret() or self._token
        except ValueError as error:
            raise HTTPException(403, f"actions are off: {error}") from None
        if token is None:
            raise HTTPException(
                403, f"actions are off until the server has a token: set {TOKEN_VARIABLE} for it"
            )
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode("latin-1"), token.encode())
        if scheme.lower() != "bearer" or not matches:
            raise HTTPException(401, f"this needs the admin token ({TOKEN_VARIABLE})")

    def status_page(self, request: Request, _: bytes) -> Json:
        """Histories are most of a report, so only the sickest's and the one asked for are sent."""
        found = self.status()
        parts = found["dependencies"]
        charted = (next(iter(parts), None), request.query_params.get("history"))
        wanted = {name: parts[name] for name in charted if name in parts}
        return found | {"dependencies": without_history(parts) | wanted}

    def page(self, request: Request, _: bytes) -> Json:
        return for_page(self.status(), request.query_params.get("selected", ""))

    def status(self) -> Json:
        with self._lock:
            if self._latest is None or time.monotonic() - self._latest[0] >= _FRESH:
                found = self._source.report()
                self._latest = time.monotonic(), found
            return self._latest[1]

    def failures(self, request: Request, _: bytes) -> Json:
        return {"failures": self._source.failures(checked(Query, dict(request.query_params)))}

    def tenant(self, request: Request, _: bytes) -> Json:
        try:
            name = checked_tenant(request.query_params.get("name"))
        except ValueError as error:
            raise Refusal(str(error)) from None
        parts, source = self.status()["dependencies"], self._source
        return {"places": placement(source.config, parts, name, source.callers())}

    def tenants(self, request: Request, _: bytes) -> Json:
        """Those whose names hold some text, the shortest first, so that an exact match leads."""
        wanted, source = request.query_params.get("search", "").casefold(), self._source
        known = tenants_of(source.config, self.status()["dependencies"], source.callers())
        names = [name for name in set().union(*known.values()) if wanted in name.casefold()]
        names.sort(key=lambda name: (len(name), name))
        rows = [
            {"name": name, "dependencies": [key for key in known if name in known[key]]}
            for name in names[:_MAX_MATCHES]
        ]
        return {"tenants": rows, "matches": len(names)}

    def audit(self, request: Request, _: bytes) -> Json:
        page = checked(_AuditPage, dict(request.query_params))
        entries = self._source.audit((end := page.offset + page.limit) + 1)
        return {"audit": entries[page.offset : end], "next": end if entries[end:] else None}

    def override(self, _: Request, body: bytes) -> Json:
        warning = self._source.override(order := _parsed(Order, body))
        self._forget()
        return order.account() | ({"warning": warning} if warning else {})

    def review_page(self, request: Request, _: bytes) -> Json:
        before = request.query_params.get("before")
        if before is not None and not (before.isascii() and before.isdigit() and len(before) < 16):
            raise Refusal("`before` is the `next` of the page before")
        if (state := request.query_params.get("state", "open")) not in ("open", "closed"):
            raise Refusal("`state` is open or closed")
        cursor = None if before is None else int(before)
        return reviews.page(self._source, cursor, closed=state == "closed")

    def review_show(self, request: Request, _: bytes) -> Json:
        show = reviews.as_text if "text" in request.query_params else reviews.show
        return show(self._source, request.path_params["id"])

    def review_act(self, request: Request, body: bytes) -> Json:
        done = reviews.act(self._source, request.path_params["id"], _parsed(reviews.Action, body))
        self._forget()
        return done

    def _forget(self) -> None:
        with self._lock:
            self._latest = None
