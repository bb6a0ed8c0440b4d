"""A hub's clients, and the ways to reach them."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any, Protocol

from seawall._gateway.mcp.messages import Request
from seawall._http.exchange import Exchange
from seawall._http.headers import Headers
from seawall._protocols.common import jsonrpc
from seawall._protocols.common.jsonrpc import INTERNAL_ERROR, METHOD_NOT_FOUND, Json
from seawall._protocols.mcp.messages import cancellation, fresh_id, member_of
from seawall._protocols.mcp.revisions import (
    LEVEL_KEY,
    LEVELS,
    QUESTIONS,
    SUBSCRIPTION_KEY,
    is_heard,
)

#: In bytes, of the messages that wait for a client to open a stream.
MAX_QUEUED = 8 * 2**10
_NO_HEADERS: Headers = {}


class Output(Protocol):
    """Where messages for a client go: a response's stream, a standing stream, or stdout."""

    def send(self, message: bytes) -> bool:
        """False if the client has gone or is not reading. It never waits, so that one client
        cannot hold up a server that others use."""

    def pause(self) -> None:
        """The server has closed its stream of the call, and will be asked for the rest."""


def declined(code: int, reason: str) -> Json:
    """The member of a response that says that a server's request was put to no client."""
    return {"error": {"code": code, "message": reason}}


class Client:
    """A session, or the sender of one request of 2026-07-28.

    Attributes:
        id: The session's. None in 2026-07-28.
        profile: Its capabilities, from `profile_of`.
        credentials: Those of its latest request's headers that some server is to get.
        stream: Its standing stream, and `requests` the outputs of its open requests.
        wanted: For a `subscriptions/listen`, its id and the list changes that it asks for.
        ended: Set to end that stream.
        is_listing: How many of its requests are waiting for a server's first lists.
        attachments: The connections that are its own, or on which it has subscriptions.
    """

    level: str | None = None
    stream: Output | None = None
    wanted: tuple[object, set[str]] | None = None
    credentials = _NO_HEADERS
    is_closed = has_given_roots = False
    is_listing = 0
    used_at = 0.0

    def __init__(self, tenant: str | None, profile: str, id: str | None = None) -> None:
        self.tenant, self.profile, self.id = tenant, profile, id
        self.requests: dict[object, tuple[Output, asyncio.Task[Any]]] = {}
        self.attachments: dict[Attachment, None] = {}
        self._queued: dict[bytes, None] = {}
        self._asked: dict[object, asyncio.Future[Json]] = {}

    @cached_property
    def ended(self) -> asyncio.Event:
        return asyncio.Event()

    def can_answer(self, method: str) -> bool:
        return QUESTIONS.get(method) in json.loads(self.profile)

    def notify(self, method: str, params: Json | None = None) -> None:
        """Send a notification that belongs to no request."""
        if self.wanted is not None:
            if params is None and method not in self.wanted[1]:
                return
            params = (params or {}) | {"_meta": {SUBSCRIPTION_KEY: self.wanted[0]}}
        elif self.id is None:
            return
        message = {"jsonrpc": "2.0", "method": method} | ({"params": params} if params else {})
        self._send(jsonrpc.dumps(message))

    def _send(self, message: bytes) -> bool:
        outputs = [self.stream, *(output for output, _ in self.requests.values())]
        if any(output is not None and output.send(message) for output in outputs):
            return True
        if sum(len(each) + 100 for each in (message, *self._queued)) > MAX_QUEUED:
            return False
        self._queued[message] = None
        return True

    def flush(self, output: Output) -> None:
        """Send what has been waiting for a stream."""
        if self._queued:
            self._queued = {each: None for each in self._queued if not output.send(each)}

    async def ask(self, question: Json, output: Output | None = None) -> Json:
        """Put a server's request to a session. Returns the response's `result` or `error` member.

        The client sees an id of the hub's, since two servers may use the same.
        """
        if not self.can_answer(question["method"]):
            return declined(METHOD_NOT_FOUND, "the client has not declared this capability")
        message = jsonrpc.dumps(question | {"id": (id := fresh_id())})
        if not ((output is not None and output.send(message)) or self._send(message)):
            return declined(INTERNAL_ERROR, "the client has no open stream")
        answer: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self._asked[id] = answer
        try:
            return await answer
        except asyncio.CancelledError:
            if self._queued.pop(message, True):
                self._send(jsonrpc.dumps(cancellation(id)))
            raise
        finally:
            del self._asked[id]

    def answered(self, response: Json) -> bool:
        """Whether a server's request was waiting for it."""
        if (answer := self._asked.get(response.get("id"))) is None or answer.done():
            return False
        answer.set_result(member_of(response))
        return True

    def close(self) -> None:
        self.is_closed = True
        self.ended.set()
        for id in self._asked:
            self.answered({"id": id} | declined(INTERNAL_ERROR, "the client has left"))
        for attachment in list(self.attachments):
            attachment.leave(self)


class Attachment(Protocol):
    """A connection to a server, as a client sees it."""

    def leave(self, client: Client) -> None: ...
    def roots_changed(self, client: Client) -> None: ...


class Inbound:
    """One request of a client's.

    Attributes:
        origin: The HTTP request, if it came by one.
        name: What it is about, as the client calls that.
        token: Its progress token, and `key` its `Idempotency-Key` header.
        refused: A wall has turned it away.
        roots: In 2026-07-28, the client's answer to `roots/list`, for a server of 2025.
        ask: Puts a server's request to the client, if there is a way to.
    """

    roots = b""
    key: str | None = None
    refused = False
    ask: Callable[[Json], Awaitable[Json]] | None = None

    def __init__(
        self, request: Request, client: Client, output: Output, origin: Exchange | None = None
    ) -> None:
        self.request, self.client, self.output, self.origin = request, client, output, origin
        self.name, self.token = request.name, request.meta.get("progressToken")
        if client.id is None and (level := request.meta.get(LEVEL_KEY)) in LEVELS:
            client.level = level

    def hears(self, level: object) -> bool:
        """In 2026-07-28 a client gets no log messages unless it asks."""
        client = self.client
        return (client.id or client.level) is not None and is_heard(level, client.level)

    async def answer(self, question: Json) -> Json:
        if self.client.id is not None:
            return await self.client.ask(question, self.output)
        if self.ask is None or not self.client.can_answer(question["method"]):
            return declined(METHOD_NOT_FOUND, "the client has not declared this capability")
        return await self.ask(question)
