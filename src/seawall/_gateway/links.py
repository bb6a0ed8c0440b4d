"""The way to each configured peer, and its replies. There is no other way out of the gateway."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

from seawall._config.dependency import DependencySettings
from seawall._config.findings import lacks_peers
from seawall._config.problems import ConfigError, Problem
from seawall._config.root import Config
from seawall._content.limits import DEFAULT_MAX_BYTES, ENDLESS, Decompressor, Meter
from seawall._engine.api import Attempt, DependencyState
from seawall._gateway.holdings import Holdings
from seawall._http import headers as header_rules
from seawall._http.exchange import Exchange
from seawall._http.headers import Headers
from seawall._http.upstream import Reply, Tokens, Trouble, Upstream
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.limits.memory import COPIES, footprint
from seawall._policy.outcome import Executed
from seawall._protocols.common import jsonrpc, sse
from seawall._protocols.common.json_slices import SlicedParser
from seawall._services.ownership import Owner

_LEAST_PASSTHROUGH = 256
_FAULTS = {
    Trouble.CUT: Fault.TRANSIENT,
    Trouble.MALFORMED: Fault.INVALID_OUTPUT,
    Trouble.CLOSED: Fault.CANCELLED,
}
#: An answer of up to this many bytes is soon gone, and is not counted.
_UNCOUNTED = 4096
#: What the objects around an event's content take. They are not gathered.
_ENVELOPE = 2048


def failure_of(trouble: Trouble, reason: str) -> Failure:
    if trouble is Trouble.NOT_SENT:
        return refusal(Fault.NOT_SENT, reason)
    return Failure(_FAULTS[trouble], reason)


class Link:
    """One peer of one dependency or cell, with its credentials and connections."""

    def __init__(
        self,
        owner: Owner,
        settings: DependencySettings,
        tls: ssl.SSLContext | None,
        config: Config,
        credentials: frozenset[str],
        tokens: Tokens | None,
    ) -> None:
        self.owner = owner
        self.settings = settings
        headers = settings.headers_for(owner.peer)
        self.upstream = Upstream(
            owner.peer, headers, tls, config.gateway.connect_timeout, failure_of
        )
        self.upstream.tokens = tokens
        self._withheld = header_rules.withheld(settings.forward_credentials, credentials)
        #: Whether a 401 is about the gateway's credentials, which no caller can mend.
        self.answers_for_credentials = tokens is not None or (
            not settings.forward_credentials
            and bool(credentials or not header_rules.CREDENTIALS.isdisjoint(headers))
        )
        self._open: dict[tuple[str, str | None], int] = {}

    @contextmanager
    def passthrough(self, kind: str, tenant: str | None) -> Iterator[None]:
        """Count a request that starts no work and takes no slot, or raise the refusal.

        Without a cap, a flood of them to a peer that hangs would take every connection. Each kind
        and tenant has its own, so that no flood keeps anyone from cancelling.
        """
        key, most = (kind, tenant), max(_LEAST_PASSTHROUGH, 2 * self.settings.slots)
        if self._open.get(key, 0) >= most:
            reason = f"{most} {kind} requests are open, the most that `slots` allows"
            raise refusal(Fault.BUSY, reason, 1.0, tenant_only=tenant is not None)
        self._open[key] = self._open.get(key, 0) + 1
        try:
            yield
        finally:
            if left := self._open.pop(key) - 1:
                self._open[key] = left

    def headers(self, exchange: Exchange) -> Headers:
        """A new dict of the caller's headers that this peer gets."""
        return header_rules.without(exchange.headers, self._withheld)

    def target(self, path: str | None = None, query: str = "") -> str:
        """A request target: the peer's own path unless another is given, and both queries."""
        upstream = self.upstream
        if upstream.query:
            query = f"{upstream.query}&{query}" if query else upstream.query
        path = upstream.path if path is None else path
        return f"{path}?{query}" if query else path


class Links:
    """Raises ConfigError for a dependency that the gateway cannot serve.

    Args:
        credentials: Headers that name a tenant, which are withheld like any other credential.
        tokens_for: Gives the OAuth tokens of a dependency that has any.
    """

    def __init__(
        self,
        config: Config,
        credentials: frozenset[str],
        tokens_for: Callable[[str, DependencySettings], Tokens | None],
    ) -> None:
        if problems := list(_problems(config)):
            raise ConfigError(str(config.path or "config"), problems)
        self._config, self._credentials, self._tokens_for = config, credentials, tokens_for
        self._links: dict[tuple[str, str | None], Link] = {}
        for name, whole in config.dependency.items():
            for cell, settings in _parts_of(whole):
                self._links |= self._made(name, cell, settings)

    def _made(
        self, name: str, cell: str | None, settings: DependencySettings
    ) -> dict[tuple[str, str | None], Link]:
        part, tls = name if cell is None else f"{name}/{cell}", settings.ssl_context()
        tokens = self._tokens_for(name, settings)
        return {
            (part, url): self._links.get((part, url))
            or Link(Owner(name, url), settings, tls, self._config, self._credentials, tokens)
            for url in settings.peers
            if _is_http(url)
        }

    def follow(self, dep: DependencyState) -> bool:
        """Take up the peers of a dependency without cells. Returns whether they have changed.

        Any thread may call it. A link that goes closes its idle connections by itself.
        """
        others = {key: link for key, link in self._links.items() if key[0] != dep.name}
        if self._links.keys() - others.keys() == {(dep.name, url) for url in dep.settings.peers}:
            return False
        own = self._made(dep.name, None, dep.configured)
        for link in own.values():
            link.settings = dep.configured
        self._links = others | own
        return True

    def __iter__(self) -> Iterator[Link]:
        return iter(self._links.values())

    def of_attempt(self, attempt: Attempt) -> Link:
        """The peer that the engine chose, which may be a cell's or a fallback's."""
        link = self._links.get((attempt.call.dep.name, attempt.peer.url))
        if link is None:
            raise refusal(Fault.NOT_SENT, "the peer is no longer configured")
        return link

    def of_peer(self, whole: DependencyState, tenant: str | None, url: str) -> Link | None:
        """A dependency's peer, in whichever cell it is, if it is still configured."""
        part = whole.cell_for(tenant, url) if whole.cells else whole
        return self._links.get((part.name, url))

    def of_dependency(self, part: DependencyState) -> list[Link]:
        """The peers of one cell, or of a dependency that has none."""
        links = [self._links.get((part.name, url)) for url in part.settings.peers]
        return [link for link in links if link is not None]

    def close(self) -> None:
        for link in self:
            link.upstream.close()


def _is_http(url: str) -> bool:
    return urlsplit(url).scheme in ("http", "https")


def _parts_of(whole: DependencySettings) -> list[tuple[str | None, DependencySettings]]:
    """Each cell, or the dependency itself. A function has no peers to reach."""
    if whole.protocol is None:
        return []
    return list(whole.cell.items()) or [(None, whole)]


def _problems(config: Config) -> Iterator[Problem]:
    for name, whole in config.dependency.items():
        for cell, settings in _parts_of(whole):
            where = ("dependency", name, *(() if cell is None else ("cell", cell)))
            if not all(map(_is_http, settings.peers)):
                yield Problem((*where, "peers"), "the gateway reaches peers by http or https")
            if cause := lacks_peers(settings):
                yield Problem((*where, "peers"), cause)
            target = settings.fallback
            if isinstance(target, str) and config.dependency[target].protocol is None:
                cause = f'{target!r} needs protocol = "{whole.protocol}" and peers of its own'
                yield Problem((*where, "fallback"), cause)


def refuse_redirect(reply: Reply) -> None:
    """Following one would send credentials to a host that the configuration does not name."""
    if 300 <= reply.status < 400:
        reason = f"the peer redirects (HTTP {reply.status}); list its final URL in `peers`"
        raise refusal(Fault.CALLER, reason)


async def read_body(reply: Reply, meter: Meter, exchange: Exchange | None = None) -> bytes:
    """The whole body, counted as `exchange`'s until its next. Raises `Failure`."""
    if not reply.status:
        await reply.head()
    while not reply.complete and reply.size <= min(_UNCOUNTED, meter.max_bytes):
        await reply.more()
    if reply.complete and reply.size <= _UNCOUNTED and "content-encoding" not in reply.headers:
        body = reply.take()
        if meter.max_depth is not None or len(body) > meter.max_bytes:  # It has a contract.
            meter.feed(body)
        return body
    held: Holdings | None = None if exchange is None else exchange.account()
    # The gateway asks for no compression, but some peers compress anyway.
    decoder = Decompressor(reply.headers.get("content-encoding"), meter.max_bytes)
    declared = min(int(reply.headers.get("content-length", "").lstrip("0") or 0), meter.max_bytes)
    pieces, size, counted = [], 0, 0
    try:
        while data := await reply.chunk():
            for piece in decoder.feed(data):
                meter.feed(piece)
                pieces.append(piece)
                size += len(piece)
                # All at once where possible, or answers that are half read could wait in a ring.
                if held is not None and (more := COPIES * max(size, declared) - counted):
                    await held.wait_for(more)
                    counted += more
                if len(pieces) % 8 == 0:
                    await asyncio.sleep(0)
        decoder.finish()
        body = b"".join(pieces)
        pieces.clear()
        if held is not None:
            await held.take_answer(body, counted)
            counted = 0
        return body
    finally:
        pieces.clear()
        if held is not None:
            held.add(-counted)


async def parse_large(
    data: bytes, *, exact: bool = True, relayed: bool = True, exchange: Exchange | None = None
) -> Any:
    """`jsonrpc.loads` for a peer's document of any size. It lets the event loop turn."""
    if len(data) > jsonrpc.SLICE:
        try:
            if exchange is not None:
                return await exchange.account().parse_answer(data, exact)
            parser = SlicedParser(data)
            for _ in chain(parser.scan(), parser.parse(exact=exact)):
                await asyncio.sleep(0)
            return parser.value
        except jsonrpc.Malformed as bad:
            if relayed or bad.reason != jsonrpc.DUPLICATE_KEY:
                raise
    return jsonrpc.loads(data, exact=exact, relayed=relayed)


class Events:
    """The events of a streamed reply. With no meter it may be endless, at 16 MiB an event.

    They count as `exchange`'s until they have been relayed. If it relays no stream, they are being
    gathered into one answer, and so count until it ends.
    """

    __slots__ = (
        *("_counted", "_decoder", "_exchange", "_gathered"),
        *("_meter", "_pieces", "_reader", "_unfinished", "_unmetered", "reply"),
    )

    def __init__(self, reply: Reply, meter: Meter | None, exchange: Exchange | None = None) -> None:
        self._exchange = exchange
        #: Bytes: of the event being read, of those that were gathered, and in the account.
        self._unfinished = self._gathered = self._counted = self._unmetered = 0
        self.reply = reply
        self._meter = meter
        self._reader = sse.Reader(meter.max_bytes if meter else DEFAULT_MAX_BYTES)
        encoding = reply.headers.get("content-encoding")
        self._decoder = Decompressor(encoding, ENDLESS) if encoding else None
        self._pieces: Iterator[bytes] | None = None

    async def next(self) -> list[sse.Event]:
        """The events that have arrived, comments included: one or more, or none at the end.

        Raises `Failure` for a cut or oversized stream. Cancelling it loses nothing.
        """
        reply, meter = self.reply, self._meter
        while True:
            data = None if self._pieces is None else next(self._pieces, None)
            if data is None:
                if reply.size > jsonrpc.SLICE and self._exchange is not None:
                    size = self._gathered + COPIES * (self._unfinished + reply.size)
                    await self._exchange.account().wait_for(size - self._counted)
                    self._counted = size
                if not (data := reply.take()):
                    if reply.complete:
                        return []
                    await reply.more()
                    continue
                if self._decoder is not None:
                    self._pieces = self._decoder.feed(data)
                    continue
            if meter is not None:
                self._unmetered += len(data)
                if meter.max_depth is not None or self._unmetered > meter.max_bytes:
                    meter.count(self._unmetered)  # With no contract, this is only to raise.
                    self._unmetered = 0
            try:
                events = self._reader.feed(data)
            except sse.EventTooLarge as error:
                raise Failure(Fault.INVALID_OUTPUT, str(error)) from None
            if meter is not None and meter.max_depth is not None:
                for event in events:
                    meter.document(event.data or b"")
            self._unfinished += len(data)
            if self._unfinished > _UNCOUNTED or self._counted:
                self._count(events)
            elif events and self._exchange is not None and self._exchange.started:
                self._unfinished = 0
            if events:
                return events

    def _count(self, events: list[sse.Event]) -> None:
        if (exchange := self._exchange) is None:
            return
        sizes = [footprint(event.data) for event in events if event.data]
        self._unfinished = self._reader.pending
        size = self._gathered + sum(sizes) + COPIES * self._unfinished
        exchange.account().take(size - self._counted, Executed.UNKNOWN)
        self._counted = size
        if not exchange.started:
            self._gathered += sum([max(each - _ENVELOPE, each // 16) for each in sizes])
