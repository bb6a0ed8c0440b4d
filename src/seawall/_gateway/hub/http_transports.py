"""A hub's session with a server over streamable HTTP, or over the legacy HTTP+SSE."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from urllib.parse import urljoin, urlsplit

from seawall._content.limits import Meter
from seawall._content.violation import Violation
from seawall._gateway.hub.transport import (
    LOST_SESSION,
    Hear,
    Transport,
    Work,
    counted,
    written,
)
from seawall._gateway.links import Events, Link, refuse_redirect
from seawall._gateway.mcp.messages import Answer, mirrors_of, parse
from seawall._gateway.mcp.upstream import UpstreamRequest
from seawall._http.headers import Headers
from seawall._http.upstream import Reply
from seawall._policy.faults import Failure, Fault, refusal
from seawall._protocols.common import jsonrpc, sse
from seawall._protocols.common.jsonrpc import Json
from seawall._protocols.common.redirects import quoted
from seawall._protocols.mcp import messages as mcp
from seawall._protocols.mcp.messages import SESSION_HEADER, VERSION_HEADER
from seawall._protocols.mcp.revisions import STATELESS
from seawall._util.backoff import pauses
from seawall._util.clock import detached

_POST = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
_GET = {"accept": "text/event-stream"}
#: For a notification, for the head of a standing stream, and for the end of a session.
_BRIEF = 2.0
_MAX_REPLY = 2**16


class _Http(Transport):
    _reading: asyncio.Task[None] | None = None

    def __init__(self, hear: Hear, link: Link, credentials: Headers) -> None:
        super().__init__(hear)
        self.ended = asyncio.get_running_loop().create_future()
        self._link, self._headers = link, credentials | _POST

    def _end(self, reason: str) -> None:
        if not self.ended.done():
            self.ended.set_result(reason)

    async def _send(
        self, method: str, headers: Headers, body: bytes = b"", target: str | None = None
    ) -> Reply:
        """A reply whose head has come. The caller closes it."""
        sent = UpstreamRequest(self._link, headers, "")
        sent.target = target or sent.target
        try:
            await sent.send(method, body)
            await sent.reply.head()
            refuse_redirect(sent.reply)
        except BaseException:
            sent.close()
            raise
        return sent.reply

    async def _events(self, reply: Reply) -> AsyncIterator[sse.Event]:
        events = Events(reply, None)
        while batch := mcp.unbatched_events(await events.next()):
            for event in batch:
                if event.data:
                    yield event
                else:
                    await self.pace(0)

    async def close(self, *, at_once: bool = False) -> None:
        self._end("the session was ended")
        if self._reading is not None:
            self._reading.cancel()


class StreamableTransport(_Http):
    relates = True

    @property
    def has_session(self) -> bool:
        return SESSION_HEADER in self._headers

    def _headers_for(self, message: Json) -> Headers:
        if self.version is None:
            return self._headers
        mirrors = mirrors_of(message) if self.version == STATELESS else {}
        return self._headers | {VERSION_HEADER: self.version} | mirrors

    async def ask(self, message: Json, meter: Meter | None, work: Work | None = None) -> Answer:
        headers, id = self._headers_for(message), message["id"]
        if work is not None and work.headers:
            headers = work.headers | headers
        sent = UpstreamRequest(self._link, headers, "")
        if work is not None:
            sent.on_pause = work.inbound.output.pause
        body = await written(message, work)
        try:
            await sent.send("POST", body)
        except Failure as failure:
            if work is not None and self.has_session and self._link.settings.peers[1:]:
                self._end(failure.reason)  # So that the client's next call may go to another.
            raise
        try:
            await sent.reply.head()
            if message["method"] == "initialize" and SESSION_HEADER in sent.reply.headers:
                self._headers[SESSION_HEADER] = sent.reply.headers[SESSION_HEADER]
            origin = None
            if work is not None:
                origin = work.inbound.origin
                work.remote.heard(sent.reply.headers)
            answer = await sent.answer(id, meter, partial(self._take, work), origin)
        except BaseException as error:
            if work is None:
                sent.close()
            else:
                stateless, failed = self.version == STATELESS, isinstance(error, Failure)
                sent.give_up(work.remote, id, stateless=stateless, failed=failed)
            raise
        if answer.status >= 400 and SESSION_HEADER in headers and answer.is_lost_session:
            self._end(LOST_SESSION)
            raise refusal(Fault.NOT_SENT, LOST_SESSION)
        return answer

    async def _take(
        self, work: Work | None, events: list[sse.Event], messages: list[Json], headers: Headers
    ) -> None:
        size = sum(len(event.data or b"") for event in events) // max(1, len(messages))
        for message in messages:
            await self.heard(message, work, size)

    async def tell(self, message: Json) -> None:
        with await self._send("POST", self._headers_for(message), jsonrpc.dumps(message)) as reply:
            await reply.read(_MAX_REPLY)

    async def listen(self) -> None:
        """A server drops what it would send before the stream is open, such as `roots/list`."""
        opened = asyncio.Event()
        self._reading = asyncio.create_task(self._listen(opened), context=detached())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_BRIEF):
                await opened.wait()

    async def _listen(self, opened: asyncio.Event) -> None:
        for pause in pauses(0.5, 30.0):
            with contextlib.suppress(Failure):
                try:
                    reply = await self._send("GET", self._headers_for({}) | _GET)
                finally:
                    is_again = opened.is_set()
                    opened.set()
                with reply:
                    if 400 <= reply.status < 500 and reply.status not in (408, 409, 429):
                        if is_again and reply.status in (400, 404):
                            self._end(LOST_SESSION)
                        return
                    if reply.is_stream:
                        async for event in self._events(reply):
                            message = await parse(event.message, None) if event.message else {}
                            await self.heard(message, None, len(event.data or b""))
            await asyncio.sleep(pause)

    async def close(self, *, at_once: bool = False) -> None:
        is_known = not self.ended.done() and SESSION_HEADER in self._headers
        await super().close()
        with contextlib.suppress(Failure, TimeoutError):
            async with asyncio.timeout(_BRIEF):
                if is_known and not at_once:
                    with await self._send("DELETE", self._headers_for({})) as reply:
                        await reply.read(_MAX_REPLY)


class SseTransport(_Http):
    """Requests are posted to the address that the stream's first event gives, and the answers
    come on the stream."""

    async def open(self) -> None:
        self._waiting: dict[object, asyncio.Future[Answer]] = {}
        reply = await self._send("GET", self._headers | _GET)
        try:
            if not reply.is_stream:
                reason = f"the server has no HTTP+SSE stream (HTTP {reply.status})"
                raise refusal(Fault.NOT_SENT, reason)
            events = self._events(reply)
            first = await anext(events, None)
            if first is None or first.name != b"endpoint":
                raise refusal(Fault.NOT_SENT, "the server's stream has no `endpoint` event")
            self._target = self._target_of((first.data or b"").decode("latin-1").strip())
        except BaseException:
            reply.close()
            raise
        self._reading = asyncio.create_task(self._read(events), context=detached())
        self._reading.add_done_callback(lambda _: self._lost(reply))

    def _target_of(self, endpoint: str) -> str:
        """Another origin would get the credentials that are meant for this one."""
        upstream = self._link.upstream
        with contextlib.suppress(ValueError):
            parts = urlsplit(urljoin(upstream.origin + upstream.path, endpoint))
            if f"{parts.scheme}://{parts.netloc}".lower() == upstream.origin.lower():
                return quoted(f"{parts.path}?{parts.query}" if parts.query else parts.path)
        raise refusal(Fault.NOT_SENT, "the server's `endpoint` is on another origin")

    async def _read(self, events: AsyncIterator[sse.Event]) -> None:
        with contextlib.suppress(Failure):
            async for event in events:
                message: Json = {}
                with contextlib.suppress(Violation):
                    message = await parse(data := event.message or b"", None)
                id = None if "method" in message else message.get("id")
                if (answer := self._waiting.pop(id, None)) is None or answer.done():
                    await self.heard(message, None, len(data))
                else:
                    answer.set_result(Answer(message, data))

    def _lost(self, reply: Reply) -> None:
        reply.close()
        self._end(reason := "the server closed its stream")
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(Failure(Fault.TRANSIENT, reason))
                answer.exception()  # Its request may be failing already, and never look.

    async def ask(self, message: Json, meter: Meter | None, work: Work | None = None) -> Answer:
        if self.ended.done():
            raise refusal(Fault.NOT_SENT, self.ended.result())
        id = message["id"]
        waiting = self._waiting[id] = asyncio.get_running_loop().create_future()
        try:
            await self.tell(message)
            answer = await waiting
        except asyncio.CancelledError:
            if work is not None:
                work.remote.cancel(self._cancel(id))
            raise
        finally:
            self._waiting.pop(id, None)
        (meter or Meter()).feed(answer.raw)
        return counted(answer, work)

    async def _cancel(self, id: object) -> None:
        """Nothing answers a cancellation, so a ping follows it."""
        await self.tell(mcp.cancellation(id))
        await self.ask(mcp.request_of("ping"), None)

    async def tell(self, message: Json) -> None:
        with await self._send("POST", self._headers, jsonrpc.dumps(message), self._target) as reply:
            await reply.read(_MAX_REPLY)
        if reply.status == 404:
            self._end(LOST_SESSION)
            raise refusal(Fault.NOT_SENT, LOST_SESSION)
        if reply.status >= 400:
            raise mcp.failure_of_error(None, reply.status, reply.headers)
