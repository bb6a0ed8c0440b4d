"""One request to one server over streamable HTTP: its answer, its resumption, its cancellation."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from seawall._content.limits import Meter
from seawall._content.violation import Violation
from seawall._engine.api import RemoteAttempt
from seawall._gateway.links import Events, Link, read_body, refuse_redirect
from seawall._gateway.mcp.messages import Answer, Request, mirrors_of, parse
from seawall._http.exchange import Exchange
from seawall._http.headers import Headers
from seawall._http.upstream import Reply
from seawall._policy.faults import Failure, Fault
from seawall._policy.outcome import Executed
from seawall._protocols.common import jsonrpc, sse
from seawall._protocols.common.jsonrpc import Json
from seawall._protocols.mcp.messages import (
    AFTER_A_CANCEL,
    SESSION_HEADER,
    cancellation,
    is_outage,
    unbatched,
    unbatched_events,
)
from seawall._util.backoff import pauses

#: Takes the events before the answer, the messages in them, and the reply's headers.
Sink = Callable[[list[sse.Event], list[Json], Headers], Awaitable[None]]

#: The pause before resuming: what the server's `retry` asks for, within these.
_LEAST_PAUSE, _USUAL_PAUSE, _LONGEST_PAUSE = 0.05, 0.25, 30.0
_MAX_CUTS = 3
_NOTIFY_SECONDS = 5.0
_ABOUT_THE_BODY = ("mcp-method", "mcp-name", "mcp-param-", "idempotency-key")


def without_mirrors(headers: Headers) -> Headers:
    """The headers for another message in the same session."""
    return {name: value for name, value in headers.items() if not name.startswith(_ABOUT_THE_BODY)}


def _is_for(message: Json, id: Any) -> bool:
    got = message.get("id")
    return (got == id and type(got) is type(id)) or (got is None and "error" in message)


def _stray() -> Violation:
    return Violation("the reply answers another request", executed=Executed.UNKNOWN)


async def _ignore(events: list[sse.Event], messages: list[Json], headers: Headers) -> None:
    """Takes the events of a request of the gateway's own."""


def refuse_denial(sent: UpstreamRequest) -> None:
    """A client would take the server's challenge for its own, and sign in again in vain."""
    status = sent.reply.status
    is_challenge = status == 401 or (status == 403 and "www-authenticate" in sent.reply.headers)
    if is_challenge and sent.link.answers_for_credentials:
        reason = f"the server refused the gateway's credentials (HTTP {status})"
        raise Failure(Fault.CALLER, reason, executed=Executed.NO, code=str(status))


async def ask(link: Link, headers: Headers, query: str, request: Request) -> Answer:
    """Send a request of the gateway's own, with the headers of a caller's. Raises `Failure`."""
    mirrors = mirrors_of(request.message) if "mcp-method" in headers else {}
    sent = UpstreamRequest(link, without_mirrors(headers) | mirrors, query)
    await sent.send("POST", request.raw)
    try:
        await sent.reply.head()
        return await sent.answer(request.id, Meter(), _ignore)
    except BaseException:
        sent.close()
        raise


class UpstreamRequest:
    """Call `send`, `reply.head` and `answer` in turn. Each raises `Failure`."""

    __slots__ = ("headers", "link", "on_pause", "reply", "target")

    reply: Reply

    def __init__(self, link: Link, headers: Headers, query: str) -> None:
        self.link = link
        self.headers = headers
        self.target = link.target(None, query)
        #: Called when the server has closed a stream that is about to be resumed.
        self.on_pause: Callable[[], object] | None = None

    async def send(self, method: str, body: bytes = b"") -> None:
        self.reply = await self.link.upstream.send(method, self.target, self.headers, body)

    def close(self) -> None:
        """Hang up, if the request has been sent and its reply has not ended."""
        if hasattr(self, "reply"):
            self.reply.close()

    async def answer(
        self, id: Any, meter: Meter | None, sink: Sink, caller: Exchange | None = None
    ) -> Answer:
        """The response to request `id`. With no meter, the stream before it may be endless.

        What is read counts against the memory of `caller`.
        """
        reply = self.reply
        if reply.is_stream:
            return await self._from_stream(id, meter, sink, caller)
        refuse_redirect(reply)
        refuse_denial(self)
        raw = await read_body(reply, meter or Meter(), caller)
        try:
            response = raw if raw[:1] == b"{" else unbatched(raw)[-1]
            message = await parse(response, caller)
            if "method" in message or (reply.status < 400 and not _is_for(message, id)):
                raise _stray()
        except Violation:
            if reply.status < 400:
                raise
            return Answer(None, raw, reply.status, reply.headers)
        is_error = reply.status < 400 or "result" not in message
        return Answer(message if is_error else None, response, reply.status, reply.headers)

    async def _from_stream(
        self, id: Any, meter: Meter | None, sink: Sink, caller: Exchange | None
    ) -> Answer:
        headers, events = self.reply.headers, Events(self.reply, meter, caller)
        resumable = SESSION_HEADER in self.headers
        last_id, pause, cuts = None, _USUAL_PAUSE, 0
        if not self.reply.parts:
            await sink([], [], headers)
        while True:
            try:
                batch = unbatched_events(await events.next())
            except Failure as failure:
                cuts += 1
                if failure.fault is not Fault.TRANSIENT or last_id is None or cuts >= _MAX_CUTS:
                    raise
                batch = []
            if not batch:
                await self._resume(last_id, pause)
                events = Events(self.reply, meter, caller)
                continue
            messages: list[Json] = []
            for index, event in enumerate(batch):
                if data := event.message:
                    message, cuts = await parse(data, caller), 0
                    if "method" not in message:
                        if not _is_for(message, id):
                            raise _stray()
                        if index:
                            await sink(batch[:index], messages, headers)
                        self.reply.finish()
                        return Answer(message, data, 200, headers, event)
                    messages.append(message)
                if resumable:
                    last_id = event.field(b"id") or last_id
                    if (retry := event.field(b"retry")) and retry.isdigit():
                        pause = min(max(int(retry[:9]) / 1000, _LEAST_PAUSE), _LONGEST_PAUSE)
            await sink(batch, messages, headers)

    async def _resume(self, last_id: bytes | None, pause: float) -> None:
        """A 2025 server may close a stream, and expect to be asked for the rest."""
        event_id = (last_id or b"").decode("latin-1")
        if event_id and event_id.isascii() and event_id.isprintable():
            if self.on_pause is not None and self.reply.complete:
                self.on_pause()
            await asyncio.sleep(pause)
            own = {"last-event-id": event_id, "accept": "text/event-stream"}
            headers = without_mirrors(self.headers) | own
            with contextlib.suppress(Failure):
                self.reply = await self.link.upstream.send("GET", self.target, headers)
                await self.reply.head()
                if self.reply.is_stream:
                    return
            self.reply.close()
        raise Failure(Fault.TRANSIENT, "the stream ended before the answer")

    def give_up(
        self, remote: RemoteAttempt, id: Any, *, stateless: bool, failed: bool, own: bytes = b""
    ) -> None:
        """Cancel a call that has ended early. `own` is the caller's `notifications/cancelled`."""
        if failed or stateless:
            self.close()
        if not stateless and not (failed and self.reply.status >= 300):
            cancelling = remote.cancel(self.cancel(own or jsonrpc.dumps(cancellation(id))))
            cancelling.add_done_callback(lambda _: self.close())

    async def cancel(self, notification: bytes) -> None:
        """Cancel in the way of 2025, and return when the server has ended its reply.

        A server that has taken in a cancellation need not do that, so it is not awaited long.
        Outside a session, though, a server cannot tell which request was meant, and goes on.
        """
        reply, status = self.reply, None
        for pause in pauses(0.1, 1.0):
            if (status := await self._notify(notification)) or reply.complete or reply.failure:
                break
            await asyncio.sleep(pause)
        has_stopped = status is not None and status < 300 and SESSION_HEADER in self.headers
        with contextlib.suppress(Failure, TimeoutError):
            async with asyncio.timeout(AFTER_A_CANCEL if has_stopped else None):
                while await reply.chunk():
                    pass

    async def _notify(self, notification: bytes) -> int | None:
        """The status of the reply. None if it is worth sending again."""
        upstream, headers = self.link.upstream, without_mirrors(self.headers)
        with contextlib.suppress(Failure, TimeoutError):
            async with asyncio.timeout(_NOTIFY_SECONDS):
                with await upstream.send("POST", self.target, headers, notification) as told:
                    await told.head()
                    await told.read(2**16)
                    return None if is_outage(told.status) else told.status
        return None
