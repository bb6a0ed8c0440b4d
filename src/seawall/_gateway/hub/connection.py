"""A hub's standing with one server: opened on demand, opened again when it is lost, and told again
what it had been told."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from seawall._content.limits import Meter
from seawall._engine.api import DependencyState
from seawall._gateway.hub.audience import Audience
from seawall._gateway.hub.clients import Client
from seawall._gateway.hub.handshake import SEAWALL, Greeting, NoHandshake, shake_hands
from seawall._gateway.hub.http_transports import SseTransport, StreamableTransport
from seawall._gateway.hub.transport import StdioTransport, Transport, Work
from seawall._gateway.links import Link
from seawall._gateway.mcp.messages import LISTEN, Answer
from seawall._gateway.mcp.restarts import LONGEST_PAUSE, Restarts
from seawall._policy.faults import Failure, Fault, refusal
from seawall._protocols.common.jsonrpc import Json
from seawall._protocols.mcp import messages as mcp
from seawall._protocols.mcp.catalog import KINDS
from seawall._protocols.mcp.handshakes import not_sent
from seawall._protocols.mcp.revisions import LEVELS, ROOTS_CHANGED, STATELESS, with_envelope
from seawall._protocols.mcp.roots import RootsGate
from seawall._util.backoff import pauses
from seawall._util.clock import detached, now
from seawall._util.single_flight import SingleFlight

#: A call waits out a pause of up to this long, and is refused during a longer one.
_WORTH_WAITING = 1.0
_CHANGES = frozenset(kind.changed for kind in KINDS.values())


class View(NamedTuple):
    """All that a server is told about a client, so clients with one view get the same lists.

    Attributes:
        tenant: None also where tenants share.
        credentials: The caller's own, for a server with `forward_credentials`.
        roots: The answer to `roots/list`, where there is no session to ask.
    """

    tenant: str | None
    profile: str
    stateless: bool
    credentials: tuple[tuple[str, str], ...] = ()
    roots: bytes = b""


class Watcher(Protocol):
    def opened(self, connection: Connection, again: bool) -> None: ...
    def changed(self, connection: Connection, method: str) -> None: ...
    def retire(self, connection: Connection) -> None: ...


class Connection:
    """Its coroutines raise `Failure`.

    Attributes:
        url: The peer, and `link` gives the way to it. Both are None for a process.
        transport: Set while it is open.
        is_pristine: No call has gone through it, so it holds no state of its owner's.
    """

    url: str | None = None
    transport: Transport | None = None
    greeting = Greeting({}, "")
    is_pristine = True
    is_closed = False

    def __init__(
        self,
        dep: DependencyState,
        view: View,
        owner: Client | None,
        link: Callable[[], Link] | None,
        watcher: Watcher,
    ) -> None:
        self.dep, self.view, self.link, self._watcher = dep, view, link, watcher
        self.audience = Audience(owner, view.roots)
        self.capabilities: Json = json.loads(view.profile)
        self.used_at = now()
        #: Calls and listings that are using it, or waiting for it to open.
        self.users = 0
        #: The end of the connection whose place it takes.
        self.after: asyncio.Future[None] | None = None
        self._opening: SingleFlight[Transport] = SingleFlight()
        self._settling: SingleFlight[None] = SingleFlight()
        self._listening: asyncio.Task[None] | None = None
        self._restarts, self._not_before, self._why = Restarts(), 0.0, ""
        self._level: str | None = None
        self._has_new_roots = False

    @property
    def is_stateless(self) -> bool:
        return self.transport is not None and self.transport.version == STATELESS

    @property
    def has_session(self) -> bool:
        return self.transport is not None and self.transport.has_session

    async def open(self) -> Transport:
        if self.transport is not None and not self.transport.ended.done():
            return self.transport
        if (pause := self._not_before - now()) > _WORTH_WAITING:
            raise refusal(Fault.NOT_SENT, f"{self._why}; it restarts in {pause:.0f} s", pause)
        try:
            return await self._opening.run(self._open)
        except Failure as failure:
            raise not_sent(failure) from None
        except asyncio.CancelledError:
            if self.is_closed and not asyncio.current_task().cancelling():  # type: ignore[union-attr]
                raise refusal(Fault.NOT_SENT, "the server was stopped") from None
            raise

    async def _open(self) -> Transport:
        if self.after is not None:
            await asyncio.wait([self.after])
        await asyncio.sleep(0)  # So that the end of the last transport has been seen.
        await asyncio.sleep(max(0.0, self._not_before - now()))
        if self.is_closed:
            raise refusal(Fault.NOT_SENT, "the server was stopped")
        seconds = mcp.HANDSHAKE_SECONDS if self.link else mcp.STDIO_START_SECONDS
        try:
            async with asyncio.timeout(seconds):
                transport = await self._connect()
        except (Failure, TimeoutError) as error:
            late = refusal(Fault.NOT_SENT, f"no handshake within {seconds:g} s")
            failure = error if isinstance(error, Failure) else late
            self.dep.count_request("handshake", self.url, failure)
            self._failed(failure.reason)
            raise failure from None
        self.dep.count_request("handshake", self.url, None)
        began, again = now(), bool(self._why)
        self.transport, self._level, self._has_new_roots = transport, None, False
        transport.ended.add_done_callback(
            lambda _: self._ended(transport, now() - began), context=detached()
        )
        self._listen_again()
        self._watcher.opened(self, again)
        return transport

    async def _connect(self) -> Transport:
        kind = "stdio" if self.link is None else self.dep.settings.transport
        try:
            return await self._connect_by(kind)
        except NoHandshake:
            if kind != "auto":
                raise
        return await self._connect_by("sse")

    async def _connect_by(self, kind: str) -> Transport:
        credentials, stateless = dict(self.view.credentials), self.view.stateless
        transport: Transport
        if self.link is None:
            transport = StdioTransport(self._hear)
            await transport.open(self.dep.name, self.dep.settings)
            # Some servers die of a method that they don't know.
            stateless &= self._restarts.failures % 2 == 0
        elif kind == "sse":
            transport, stateless = SseTransport(self._hear, self.link(), credentials), False
            await transport.open()
        else:
            transport = StreamableTransport(self._hear, self.link(), credentials)
        transport.gate = self._gate_for(transport, holds="roots" in self.capabilities)
        try:
            self.greeting = await shake_hands(transport, self.capabilities, stateless=stateless)
            if transport.version == STATELESS:
                transport.gate = self._gate_for(transport, holds=False)
            else:
                for uri in list(self.audience.subscribers):
                    await transport.ask(
                        mcp.request_of("resources/subscribe", {"uri": uri}), Meter()
                    )
        except BaseException:
            self.audience.withdraw()
            await transport.close(at_once=True)
            raise
        return transport

    def _gate_for(self, transport: Transport, *, holds: bool) -> RootsGate:
        def ping() -> Awaitable[Answer]:
            return transport.ask(mcp.request_of("ping", {}), Meter())

        gate = RootsGate(self.audience.roots, self.dep.name, ping, holds=holds)
        transport.ended.add_done_callback(lambda _: gate.server_ended(), context=detached())
        return gate

    def _hear(self, transport: Transport, message: Json, work: Work | None) -> bool:
        if self.is_closed:
            return False
        if (method := message.get("method")) in _CHANGES:
            self._watcher.changed(self, method)
            return False
        return self.audience.hear(transport, message, work)

    def _failed(self, reason: str, lived: float = 0.0) -> None:
        """Back off. Calls may still try a server over HTTP, where its breaker limits them."""
        pause, self._why = self._restarts.pause_after(lived), reason
        self._not_before = now() + pause if self.link is None else 0.0
        if not self.is_closed and (self.audience.subscribers or not self.is_pristine):
            self._restarts.later(pause, self._reopen)

    def _reopen(self) -> None:
        if self.transport is None and (self.link is None or self.audience.subscribers):
            self._opening.start(self._open)

    def _ended(self, transport: Transport, lived: float) -> None:
        if self.transport is not transport:
            return
        self.transport, reason = None, transport.ended.result()
        self._stop_tasks()
        self.dep.runtime.keep(asyncio.create_task(transport.close(), context=detached()))
        self._failed(reason, lived)
        self.dep.warn_rarely("server", "lost", reason)

    def _stop_tasks(self) -> None:
        self.audience.withdraw()
        if self._listening is not None:
            self._listening.cancel()

    async def ask(self, method: str, params: Json, meter: Meter | None) -> Answer:
        """Send a request of the hub's own."""
        transport = await self.open()
        if transport.version == STATELESS:
            params = params | {"_meta": with_envelope({}, self.capabilities, SEAWALL, None)}
        return await transport.ask(mcp.request_of(method, params), meter)

    def is_ready_for(self, client: Client) -> bool:
        transport = self.transport
        if transport is None or transport.ended.done() or self._has_new_roots:
            return False
        level = client.level
        return transport.gate.is_open and (level is None or not self._lacks_level(level))

    def _lacks_level(self, level: str | None) -> bool:
        if level is None or level == self._level or self.is_stateless:
            return False
        return self._level is None or LEVELS.index(level) < LEVELS.index(self._level)

    async def get_ready_for(self, client: Client) -> None:
        """Return when the server has all of the state that a call of the client's counts on."""
        try:
            while not self.is_ready_for(client):
                await self.open()
                if self._lacks_level(level := client.level):
                    if "logging" in self.greeting.capabilities:
                        await self.ask("logging/setLevel", {"level": level}, Meter())
                    self._level = level
                await self._settling.run(self._settle)
        except Failure as failure:
            raise not_sent(failure) from None

    async def _settle(self) -> None:
        transport = await self.open()
        while self._has_new_roots:
            self._has_new_roots = False
            transport.gate.changed()
            await _briefly(transport.tell({"jsonrpc": "2.0", "method": ROOTS_CHANGED}))
        await transport.gate.wait()

    def roots_changed(self, client: Client) -> None:
        if client is self.audience.owner and self.transport and not self.is_stateless:
            self._has_new_roots = True
            self._settling.start(self._settle)

    async def subscribe(self, client: Client, uri: str, shown: str) -> Answer | None:
        """Returns the server's answer if it refuses."""
        subscribers = self.audience.subscribers
        await self.open()
        if (is_new := uri not in subscribers) and not self.is_stateless:
            answer = await self.ask("resources/subscribe", {"uri": uri}, Meter())
            if answer.failure() is not None:
                return answer
        if not client.is_closed:
            subscribers.setdefault(uri, {})[client] = shown
            client.attachments[self] = None
            if is_new:
                self._listen_again()
        return None

    def unsubscribe(self, client: Client, uri: str) -> bool:
        """Returns whether the client was the last to follow `uri`."""
        clients = self.audience.subscribers.get(uri, {})
        if clients.pop(client, None) is None or clients:
            return False
        del self.audience.subscribers[uri]
        return True

    def leave(self, client: Client) -> None:
        client.attachments.pop(self, None)
        for uri in list(self.audience.subscribers):
            self.unsubscribe(client, uri)
        if client is self.audience.owner:
            self._watcher.retire(self)

    def _listen_again(self) -> None:
        """In 2026-07-28, one request asks for all the news of a server."""
        if self.is_stateless:
            if self._listening is not None:
                self._listening.cancel()
            self._listening = asyncio.create_task(self._listen(), context=detached())

    async def _listen(self) -> None:
        wanted: Json = {kind.filter: True for kind in KINDS.values()}
        if uris := list(self.audience.subscribers):
            wanted["resourceSubscriptions"] = uris
        for pause in pauses(0.5, LONGEST_PAUSE):
            with contextlib.suppress(Failure):
                failure = (await self.ask(LISTEN, {"notifications": wanted}, None)).failure()
                if failure is not None and failure.fault is Fault.CALLER:
                    return
            await asyncio.sleep(pause)

    async def close(self, *, at_once: bool = False) -> None:
        self.is_closed, transport, self.transport = True, self.transport, None
        clients = [each for clients in self.audience.subscribers.values() for each in clients]
        for client in filter(None, [self.audience.owner, *clients]):
            client.attachments.pop(self, None)
        self._stop_tasks()
        self._settling.cancel()
        self._restarts.cancel()
        await self._opening.stop()
        if transport is not None:
            await transport.close(at_once=at_once)


async def _briefly(request: Awaitable[object]) -> None:
    try:
        async with asyncio.timeout(mcp.HANDSHAKE_SECONDS):
            await request
    except TimeoutError:
        raise refusal(Fault.NOT_SENT, f"no answer within {mcp.HANDSHAKE_SECONDS:g} s") from None
