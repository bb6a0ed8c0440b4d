"""`/mcp/<dependency>`: streamable HTTP, in the 2025 revisions and in 2026-07-28."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from typing import Any

from seawall._engine.api import RemoteAttempt
from seawall._gateway.front import JSON, Front, FrontContext, Route
from seawall._gateway.mcp import posts
from seawall._gateway.mcp.http_relay import Caller, HttpRelay
from seawall._gateway.mcp.messages import (
    PASSTHROUGH,
    TASK_RESULT,
    Answer,
    Request,
    check_header_names,
    is_past_handshake,
)
from seawall._gateway.mcp.owners import Session
from seawall._gateway.mcp.passthrough import Passthrough, Streams
from seawall._gateway.mcp.resumable import Resumable
from seawall._gateway.mcp.server import Servers
from seawall._http.exchange import Exchange, Refused
from seawall._policy.faults import Failure, Fault
from seawall._policy.outcome import Executed
from seawall._protocols.common.jsonrpc import (
    INTERNAL_ERROR,
    INVALID_REQUEST,
    Malformed,
)
from seawall._protocols.mcp.lines import Unread
from seawall._protocols.mcp.messages import (
    CALL_TOOL,
    CANCELLED,
    NO_SESSION,
    NO_SESSION_WORDS,
    SESSION_HEADER,
    VERSION_HEADER,
    is_stateless,
)
from seawall._protocols.mcp.questions import heed_answer, heed_question
from seawall._services.ownership import seals_of


class McpFront(Front):
    def __init__(self, app: FrontContext) -> None:
        super().__init__(app)
        self.servers = Servers()
        self._resumable = Resumable()
        self._streams = Streams()
        #: Calls in sessions, by session and request id, for `notifications/cancelled`.
        self._running: dict[tuple[Session | None, object], HttpRelay] = {}
        self._silent = posts.SilentCalls(app)

    def reloaded(self) -> None:
        if any(own.protocol == "mcp" for own in self.app.config.dependency.values()):
            seals_of(self.app.runtime)  # So that the keys are here before the store is first down.

    def drain(self) -> None:
        self._streams.drain()
        for server in self.servers.values():
            server.tasks.close()

    def refuse(self, exchange: Exchange, rest: str, refused: Refused) -> None:
        code = INTERNAL_ERROR if refused.status >= 500 else INVALID_REQUEST
        code = NO_SESSION if refused.reason == NO_SESSION_WORDS else code
        id, is_about_one = exchange.request_id, refused.status in (413, 429)
        if id is None and is_about_one:
            id = Unread.of(exchange.body).request_id
        answer = Answer.of_error(id, code, refused.reason, refused.status)
        answer.is_refusal = is_about_one and id is not None
        answer.respond(exchange, JSON | refused.headers, answer.raw)

    def needs_id(self, exchange: Exchange) -> bool:
        return exchange.method == "POST" and is_past_handshake(exchange)

    def starts_work(self, exchange: Exchange, route: Route, rest: str) -> bool:
        """After a handshake, a large body may be the answer to a request of the server's."""
        headers, walls = exchange.headers, self.servers[route.dep].walls
        if (method := headers.get("mcp-method")) is None:
            return not (is_past_handshake(exchange) or walls.all)
        if method == CALL_TOOL and walls.all:
            name = headers.get("mcp-name", "=?")
            return not name.startswith("=?") and walls.of(name) is route.dep
        return not (method in PASSTHROUGH or method.startswith("notifications/"))

    async def handle(self, exchange: Exchange, route: Route, rest: str) -> None:
        app, headers = self.app, exchange.headers
        if rest not in ("", "/"):
            raise Refused(404, "no such route: use /mcp/<dependency>, for a server with `peers`")
        tenant = await app.tenant_of(exchange, route.access) if app.has_tenants else None
        caller = Caller(exchange, tenant, self._resumable)
        try:
            check_header_names(headers)
            if exchange.method != "POST":
                await self._without_a_body(caller, route)
                return
            message = posts.json_in(app, exchange)
            if type(message) is list:
                await self._batch(caller, route, message)
                return
            request = Request(message, exchange.body)
            request.check_headers(headers)
            if request.method:
                caller.id = exchange.request_id = request.id
            if SESSION_HEADER in headers:
                await self._join(caller, route, request.stateless)
            caller.finish(await self._answer(request, caller, route))
        except Malformed as bad:
            app.malformed(exchange, route.dep.name, bad)
            answer = Answer.of_malformed(bad, headers)
            answer.respond(exchange, JSON, answer.raw)
        except Failure as failure:
            caller.finish(await self._failed(caller, route, failure))

    async def _failed(self, caller: Caller, route: Route, failure: Failure) -> Answer:
        """The answer to a request that failed outside the walls."""
        failure.__traceback__ = None  # Its frames hold the body, and perhaps the failure.
        if failure.fault is Fault.CANCELLED:
            failure.reason = "the gateway is stopping"
        elif failure.executed is Executed.NO:
            if caller.session and self.servers[route.dep].is_out_of_reach(caller.tenant, failure):
                return Answer.of_lost_session(caller.id)
            await route.pacer.wait(caller.exchange)
        if caller.id is None and caller.exchange.method == "POST":  # Its sender may not be told.
            route.dep.warn_rarely("notification", "undelivered", failure.reason)
        return Answer.of_failure(caller.id, route.dep.name, failure)

    async def _join(self, caller: Caller, route: Route, stateless: bool) -> None:
        """Find the caller's session. A request that can have none loses the header."""
        headers = caller.exchange.headers
        shown = headers.pop(SESSION_HEADER)
        if stateless:
            return
        session = await self.servers[route.dep].owners.of_session(caller.tenant, shown)
        if session is None:
            raise Refused(404, NO_SESSION_WORDS)
        caller.session, headers[SESSION_HEADER] = session, session.id

    async def _answer(self, request: Request, caller: Caller, route: Route) -> Answer:
        takes_slot = request.is_call and request.method not in PASSTHROUGH
        if takes_slot or request.method == TASK_RESULT:
            self._silent.add(caller)
        try:
            if caller.tenant is not None and request.is_call:
                await self.servers[route.dep].owners.check_related(caller.tenant, request)
            return await (self._call if takes_slot else self._pass_through)(request, caller, route)
        finally:
            self._silent.discard(caller)
            request.close()

    async def _call(self, request: Request, caller: Caller, route: Route) -> Answer:
        exchange, tenant, session = caller.exchange, caller.tenant, caller.session
        server, owner = self.servers[route.dep], None if session is None else session.owner
        header = None if caller.in_batch else exchange.headers.get("idempotency-key")
        scope, key = request.scope_and_key(tenant, route.budget, header)
        if "requestState" in request.params:
            began_at = await server.owners.of_state(tenant, request)
            owner = owner or began_at
        relay, name = HttpRelay(self.app, server, request, caller), (session, request.id)
        if session is not None:
            if self._running.setdefault(name, relay) is not relay:
                raise Malformed(INVALID_REQUEST, "this 'id' is in use in the session", request.id)
            relay.task = asyncio.current_task()  # type: ignore[assignment]
        try:
            if session is not None and server.is_suspect(tenant, session.owner, request):
                direct = Passthrough(self.app, server, caller, self._streams)
                if await server.has_gone(tenant, session.owner, direct.ping):
                    return Answer.of_lost_session(request.id)
            answer = await relay.run(scope, key, owner)
        except asyncio.CancelledError:
            if relay.cancellation is None or relay.task.uncancel():
                raise
            return posts.cancelled(request.id)
        finally:
            if session is not None:
                del self._running[name]
        if relay.lost_session and session is not None:
            return Answer.of_lost_session(request.id)
        if relay.refused:
            await route.pacer.wait(exchange)
        return answer

    async def _pass_through(self, request: Request, caller: Caller, route: Route) -> Answer:
        if request.method == CANCELLED and self._cancel(request, caller):
            return Answer(None, b"", 202, {})
        if not request.method:
            heed_answer(request.id, self._calls_in(caller.session))
        direct = Passthrough(self.app, self.servers[route.dep], caller, self._streams)
        try:
            return await (direct.ask(request) if request.is_call else direct.plain(request.raw))
        except asyncio.CancelledError:
            if caller.stream is not None:  # Or the caller, resuming, would wait for ever.
                caller.finish(posts.cancelled(request.id, "the stream was cut"))
            raise

    def _calls_in(self, session: Session | None) -> Iterator[RemoteAttempt]:
        for (own, _), relay in self._running.items():
            if own == session:
                yield from relay.awaited

    def _cancel(self, request: Request, caller: Caller) -> bool:
        """Whether it is for a call of ours. Outside a session, an id could be anybody's."""
        id = request.params.get("requestId")
        relay = self._running.get((caller.session, id)) if type(id) in (str, int) else None
        if relay is not None and relay.cancellation is None:
            relay.cancellation = request.raw
            relay.task.cancel()
        return relay is not None

    async def _without_a_body(self, caller: Caller, route: Route) -> None:
        exchange, server = caller.exchange, self.servers[route.dep]
        posts.check_verb(exchange)
        if SESSION_HEADER in exchange.headers:
            await self._join(caller, route, _is_stateless(exchange))
        direct, session = Passthrough(self.app, server, caller, self._streams), caller.session
        if exchange.method == "DELETE":
            caller.finish(await direct.plain(b""))
            return
        last = exchange.headers.get("last-event-id", "").encode("latin-1")
        with self.app.open_stream(caller.tenant):
            if session is not None and (stream := self._resumable.find(session, last)):
                await stream.resume(exchange, last)
                return
            if session is None and self.app.has_tenants:
                exchange.headers.pop("last-event-id", None)
            await direct.listen(lambda message: heed_question(message, self._calls_in(session)))

    async def _batch(self, whole: Caller, route: Route, messages: list[Any]) -> None:
        """Each member meets the walls, and goes to the server, on its own."""
        exchange = whole.exchange
        requests = await posts.read_batch(exchange, messages)
        if SESSION_HEADER in exchange.headers:
            await self._join(whole, route, False)

        async def member(request: Request) -> None:
            caller = Caller(exchange, whole.tenant, self._resumable)
            caller.id, caller.session, caller.in_batch = request.id, whole.session, True
            try:
                answer = await self._answer(request, caller, route)
            except Malformed as bad:
                self.app.malformed(exchange, route.dep.name, bad)
                answer = Answer.of_error(request.id, bad.code, bad.reason)
            except Failure as failure:
                answer = await self._failed(caller, route, failure)
            if request.is_call:
                caller.finish(answer)

        await posts.serve_batch(exchange, requests, member)


def _is_stateless(exchange: Exchange) -> bool:
    return is_stateless(exchange.headers.get(VERSION_HEADER))
