"""The two sides of a request that came by HTTP: its caller, and its attempts on a server."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from seawall._content.limits import Meter
from seawall._engine.api import RemoteAttempt, current_attempt
from seawall._gateway.front import FrontContext
from seawall._gateway.mcp.messages import Answer, Request
from seawall._gateway.mcp.owners import Session
from seawall._gateway.mcp.relay import Relay
from seawall._gateway.mcp.resumable import EVENTS, Resumable, Stream
from seawall._gateway.mcp.server import Server
from seawall._gateway.mcp.tasks import Ask
from seawall._gateway.mcp.upstream import UpstreamRequest, ask
from seawall._http.exchange import Exchange
from seawall._http.headers import Headers, for_caller
from seawall._policy.faults import Failure, Fault
from seawall._protocols.common import sse
from seawall._protocols.mcp.messages import SESSION_HEADER, Json
from seawall._protocols.mcp.questions import heed_question


class Caller:
    """Sends a request's events and then its answer, as one body where that is still possible.

    Attributes:
        exchange: The request, which is also where the answer goes unless it is resumed.
        in_batch: Others share the stream, which is open, and somebody else ends it.
        stream: What it has been sent, once an event has had an id.
    """

    id: Any = None
    session: Session | None = None
    stream: Stream | None = None
    in_batch = False

    def __init__(self, exchange: Exchange, tenant: str | None, resumable: Resumable) -> None:
        self.exchange = exchange
        self.tenant = tenant
        self._resumable = resumable

    @property
    def output(self) -> Exchange:
        return (self.stream and self.stream.exchange) or self.exchange

    def open(self, headers: Headers = EVENTS) -> None:
        if not self.exchange.started:
            self.exchange.start(200, self._headers(headers))

    def _headers(self, from_server: Headers) -> Headers:
        headers = for_caller(from_server)
        if self.session is not None and SESSION_HEADER in headers:
            headers[SESSION_HEADER] = self.session.shown
        return headers

    async def relay(self, events: list[sse.Event], headers: Headers) -> None:
        self.open(headers)
        if self.session is not None and not self.in_batch:
            for event in events:
                if (event_id := event.field(b"id")) or (self.stream and event.data):
                    self.stream = self.stream or Stream(self.session, self.exchange)
                    self._resumable.keep(self.stream, event_id, event.raw)
        if not self.output.ended:
            await self.output.send(b"".join([event.raw for event in events]))

    def pause(self) -> None:
        """End the stream for now, as its server did. The caller will come back for the rest."""
        if self.stream and self.stream.events and not self.output.ended:
            self.output.end()

    def finish(self, answer: Answer) -> None:
        exchange = self.exchange
        if answer.status >= 400 and self.session is not None and answer.is_lost_session:
            answer = Answer.of_lost_session(self.id)
        if not exchange.started:
            body = answer.raw if answer.event is None else answer.as_event(self.id)
            answer.respond(exchange, self._headers(answer.headers), body)
            return
        last = answer.as_event(self.id)
        if self.in_batch:
            exchange.connection.stream(exchange.framed(last))
        elif not self.output.ended:
            self.output.end(last)
        if self.stream is not None:
            self._resumable.keep(self.stream, None, last)
            self.stream.end()


class HttpRelay(Relay):
    """Relays progress and the server's own requests as they come.

    Attributes:
        cancellation: The caller's `notifications/cancelled`, once it has sent one.
        awaited: Its attempts that are waiting for the server.
    """

    task: asyncio.Task[Any]
    cancellation: bytes | None = None

    def __init__(self, app: FrontContext, server: Server, request: Request, caller: Caller) -> None:
        super().__init__(server, request)
        self._app, self._caller, self.origin = app, caller, caller.exchange
        self.awaited: list[RemoteAttempt] = []
        if caller.session is not None:
            self.session = caller.session.id

    def asker(self, remote: RemoteAttempt) -> Ask:
        link, origin = self._app.links.of_attempt(remote.attempt), self._caller.exchange
        return partial(ask, link, link.headers(origin), origin.query)

    async def exchange(self, remote: RemoteAttempt, message: Json, meter: Meter) -> Answer:
        link, origin = self._app.links.of_attempt(remote.attempt), self._caller.exchange
        sent = UpstreamRequest(link, link.headers(origin), origin.query)
        if self._app.runtime.storage is None:
            # With a store there are other processes, to which the caller might come back.
            sent.on_pause = self._caller.pause
        id = message["id"]
        await sent.send("POST", await self.written(remote, message))
        # Before 2026, hanging up does not cancel: the work goes on, and so must its slot.
        origin.outlives = not self.request.stateless
        self.awaited.append(remote)
        try:
            await sent.reply.head()
            remote.heard(sent.reply.headers)
            return await sent.answer(id, meter, self._relay, origin)
        except BaseException as error:
            self._give_up(remote, sent, id, isinstance(error, Failure))
            raise
        finally:
            self.awaited.remove(remote)

    async def _relay(self, events: list[sse.Event], messages: list[Json], headers: Headers) -> None:
        for message in messages:
            self.heard(current_attempt().call, message)
            if self.session is not None:
                heed_question(message, self.awaited)
        await self._caller.relay(events, headers)

    def _give_up(self, remote: RemoteAttempt, sent: UpstreamRequest, id: Any, failed: bool) -> None:
        own = self.cancellation if id is self.request.id else None
        sent.give_up(remote, id, stateless=self.request.stateless, failed=failed, own=own or b"")
        if remote.attempt.expired and self._caller.output.stalled:
            remote.attempt.finish(Failure(Fault.CUT, "the caller stopped reading"))
