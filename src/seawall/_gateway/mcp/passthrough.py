"""What takes no slot: handshakes, listings, notifications, answers, tasks and open streams."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator

from seawall._content.limits import Meter
from seawall._content.violation import Violation
from seawall._gateway.front import FrontContext
from seawall._gateway.links import Events, Link, read_body, refuse_redirect
from seawall._gateway.mcp.http_relay import Caller
from seawall._gateway.mcp.messages import (
    ABOUT_A_TASK,
    LISTEN,
    TASK_RESULT,
    Answer,
    Request,
    is_past_handshake,
    parse,
)
from seawall._gateway.mcp.owners import SESSION
from seawall._gateway.mcp.server import Server
from seawall._gateway.mcp.upstream import UpstreamRequest, ask, refuse_denial
from seawall._http.headers import Headers
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.outcome import Fallback, Status
from seawall._protocols.common import jsonrpc, sse
from seawall._protocols.common.jsonrpc import INTERNAL_ERROR, INVALID_PARAMS, Json
from seawall._protocols.mcp import messages as mcp
from seawall._protocols.mcp.handshakes import Turns, too_late
from seawall._protocols.mcp.messages import HANDSHAKE_SECONDS, SESSION_HEADER


class Streams:
    """The requests that may never end by themselves, so that a drain can end them."""

    def __init__(self) -> None:
        self._open: set[UpstreamRequest] = set()
        self._draining = False

    @contextlib.contextmanager
    def holding(self, sent: UpstreamRequest) -> Iterator[None]:
        self._open.add(sent)
        if self._draining:
            sent.close()
        try:
            yield
        finally:
            self._open.discard(sent)

    def drain(self) -> None:
        self._draining = True
        for sent in self._open:
            sent.close()


class Passthrough:
    """One request that goes straight to a server, however full or broken its dependency is.

    It goes to the peer that has its session or its task, or else to the first that answers. Each
    method raises `Failure`.
    """

    _hear: Callable[[Json], None] | None = None

    def __init__(self, app: FrontContext, server: Server, caller: Caller, streams: Streams) -> None:
        self._app, self._server, self._caller, self._streams = app, server, caller, streams
        self._tenant, self._exchange = caller.tenant, caller.exchange
        self._owner = None if caller.session is None else caller.session.owner

    def _links(self) -> list[Link]:
        app, tenant, owner = self._app, self._tenant, self._owner
        if owner is None:
            turns = [(dep.dependency, url) for dep, url in self._server.dep.peers_in_turn(tenant)]
        else:
            turns = [(owner.dependency, owner.peer)]
        found = (app.links.of_peer(app.runtime.dep(name), tenant, url or "") for name, url in turns)
        return [link for link in found if link is not None]

    @contextlib.asynccontextmanager
    async def _waiting(
        self, kind: str, sent: UpstreamRequest, seconds: float | None = None
    ) -> AsyncIterator[None]:
        """Around a wait for a server, which is counted and timed. It hangs up if that fails."""
        # A `timeout` that suits a quick tool must not cut a handshake.
        seconds = seconds or max(HANDSHAKE_SECONDS, sent.link.settings.attempt_timeout)
        try:
            with sent.link.passthrough(kind, self._tenant):
                async with asyncio.timeout(seconds):
                    yield
        except BaseException as error:
            sent.close()
            if isinstance(error, TimeoutError):
                self._count(kind, sent, too_late(seconds))
                raise too_late(seconds) from None
            if isinstance(error, Failure):
                self._count(kind, sent, error)
            raise

    def _count(self, method: str, sent: UpstreamRequest, failure: Failure | None) -> None:
        owner, runtime = sent.link.owner, self._app.runtime
        if kind := mcp.request_kind(method):
            runtime.dep(owner.dependency).count_request(kind, owner.peer, failure)
        elif method in ABOUT_A_TASK and failure and failure.fault is not Fault.CANCELLED:
            about = {"origin": self._exchange, "skill": method, "peer": owner.peer}
            runtime.report_failure(owner.dependency, failure, **about)

    async def _send(self, kind: str, body: bytes, *, repeatable: bool) -> UpstreamRequest:
        """Returns when a reply's head has come. Raises the first peer's `Failure`."""
        exchange, failures = self._exchange, []
        for link in (turns := Turns(self._server.dep, self._links())):
            sent = UpstreamRequest(link, link.headers(exchange), exchange.query)
            dep, counted = self._app.runtime.dep(link.owner.dependency), mcp.request_kind(kind)
            try:
                async with (
                    turns.limit(counted, dep, link.owner.peer if repeatable else None),
                    self._waiting(kind, sent),
                ):
                    await sent.send(exchange.method, body)
                    if kind == TASK_RESULT:  # Its head may come only when the task has ended.
                        return sent
                    await sent.reply.head()
            except Failure as failure:
                failures.append(failure.with_traceback(None))
                if repeatable or failure.fault is Fault.NOT_SENT:
                    continue
                break
            status = sent.reply.status
            if not (turns.left and repeatable and mcp.is_outage(status)):
                return sent
            sent.close()
            failures.append(mcp.failure_of_error(None, status, sent.reply.headers))
            self._count(kind, sent, failures[-1])
        raise failures[0] if failures else refusal(Fault.NOT_SENT, "it has no peers")

    async def ping(self) -> None:
        """Returns if the session's replica answers at all."""
        for link in self._links():
            headers = link.headers(self._exchange)
            await ask(link, headers, self._exchange.query, Request.own("ping", {}))

    async def plain(self, body: bytes) -> Answer:
        """The reply to a message that has no JSON-RPC response, or to a DELETE."""
        return await self._whole(await self._send("notification", body, repeatable=False))

    async def _whole(self, sent: UpstreamRequest) -> Answer:
        async with self._waiting("notification", sent, HANDSHAKE_SECONDS):
            refuse_redirect(sent.reply)
            refuse_denial(sent)
            raw = await read_body(sent.reply, Meter(), self._exchange)
        if self._caller.session is not None and sent.reply.status == 400:
            with contextlib.suppress(Violation):
                return Answer(await parse(raw, self._exchange), raw, 400, sent.reply.headers)
        return Answer(None, raw, sent.reply.status, sent.reply.headers)

    async def ask(self, request: Request) -> Answer:
        """The answer to a request, whose events have gone to the caller as they came."""
        method, server, tenant = request.method, self._server, self._tenant
        tasks = [request.name] if method in ABOUT_A_TASK else []
        for task in request.watched_tasks() if method == LISTEN else tasks:
            if (owner := await server.owners.of_task(tenant, task)) is None:
                status = 400 if request.stateless else 200
                return Answer.of_error(request.id, INVALID_PARAMS, "no such task", status)
            self._owner = self._owner or owner
        if method in (LISTEN, TASK_RESULT):
            with self._app.open_stream(tenant):
                sent = await self._send(method, request.raw, repeatable=True)
                answer = await self._await_untimed(request, sent)
        else:
            sent = await self._send(method, request.raw, repeatable=True)
            headers = sent.reply.headers
            if method == "initialize" and sent.reply.status < 300 and SESSION_HEADER in headers:
                self._caller.session, id_ = None, headers[SESSION_HEADER]
                headers[SESSION_HEADER] = server.owners.seal(tenant, SESSION, id_, sent.link.owner)
            async with self._waiting(method, sent):
                answer = await sent.answer(request.id, Meter(), self._relay, self._exchange)
            self._count(method, sent, failure := answer.failure())
            # Such a status would end some clients' sessions, so they get the gateway's own words.
            if failure and mcp.is_outage(answer.status) and is_past_handshake(self._exchange):
                raise failure
        await server.check_answer(tenant, request, answer, target := sent.link.owner.dependency)
        if target != server.dep.name:
            tag = Fallback(server.dep.name, target, Status.FAILED)
            answer.change(lambda result: mcp.with_fallback(result, tag, tool=method == TASK_RESULT))
        return answer

    async def _await_untimed(self, request: Request, sent: UpstreamRequest) -> Answer:
        """Wait for as long as the server takes and the caller listens."""
        meter = None if request.method == LISTEN else Meter()
        with self._streams.holding(sent), contextlib.closing(sent):
            await sent.reply.head()
            return await sent.answer(request.id, meter, self._relay, self._exchange)

    async def _relay(self, events: list[sse.Event], messages: list[Json], headers: Headers) -> None:
        await self._caller.relay([await self._checked(event) for event in events], headers)

    async def _checked(self, event: sse.Event) -> sse.Event:
        """An event that belongs to no call, with nothing in it that a wall would stop."""
        if not event.message:
            return event
        message = await parse(event.message, self._exchange)
        if "method" in message:
            if self._hear is not None:
                self._hear(message)
            checked = await self._server.check_notification(self._tenant, message)
            if checked is message:
                return event
            if checked is None:
                return sse.Event(b": withheld")
            data = jsonrpc.dumps(checked)
        elif self._tenant is not None or self._server.changes_listings:
            reason = "the gateway no longer has this call, whose result is unknown"
            data = jsonrpc.error(message.get("id"), INTERNAL_ERROR, reason)
        else:
            return event
        return sse.Event(event.with_data(data)[:-2])

    async def listen(self, hear: Callable[[Json], None]) -> None:
        """The GET stream of the 2025 revisions. `hear` is shown the server's messages."""
        self._hear = hear
        exchange, sent = self._exchange, await self._send("GET", b"", repeatable=True)
        if not sent.reply.is_stream:
            self._caller.finish(await self._whole(sent))
            return
        with self._streams.holding(sent), contextlib.closing(sent):
            events = Events(sent.reply, None, exchange)
            self._caller.open(sent.reply.headers)
            with contextlib.suppress(Failure):
                while batch := mcp.unbatched_events(await events.next()):
                    await exchange.send(b"".join([(await self._checked(e)).raw for e in batch]))
            exchange.end()
