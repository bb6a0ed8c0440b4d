"""The I/O of one attempt on a model: from the peer to a `ModelAttempt`, and on to the caller."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable
from urllib.parse import parse_qsl, unquote_plus
from weakref import WeakKeyDictionary

from seawall._engine.api import current_attempt
from seawall._gateway.front import FrontContext
from seawall._gateway.links import Link
from seawall._gateway.llm.access import holds_key
from seawall._http.exchange import Exchange
from seawall._http.headers import Headers
from seawall._http.upstream import Reply
from seawall._policy.faults import Failure
from seawall._protocols.common.metadata import BUDGET_KEY
from seawall._protocols.models.attempt import ModelAttempt, Sender, unread
from seawall._protocols.models.call import Answer, key_for_peer
from seawall._protocols.models.request import ModelRequest
from seawall._protocols.models.secrets import Secrets
from seawall._util.clock import detached
from seawall._util.timeouts import within

#: These choose the account that a key acts for, and a wrong one makes the key look bad.
_ABOUT_THE_KEY = ("openai-organization", "openai-project", "x-goog-user-project")
_NOT_SECRET = ("anthropic-version", "anthropic-beta", "api-version", "host", "user-agent")
_KEYS_IN_QUERY = frozenset(("key", "access_token", "api-key"))

#: Told of the ids that an answer shows, before the caller is.
Stored = Callable[[ModelAttempt], Awaitable[None]]


class _Peer:
    """What is worked out once for a link."""

    def __init__(self, link: Link) -> None:
        settings = link.settings
        query = dict(parse_qsl(link.upstream.query))
        sent = (*settings.headers_for(link.owner.peer).items(), *query.items())
        self.secrets = Secrets(value for name, value in sent if name not in _NOT_SECRET)
        self.holds_key = holds_key(settings)
        withheld = {*(_ABOUT_THE_KEY if self.holds_key else ()), BUDGET_KEY}
        self._withheld = withheld - set(settings.forward_credentials)
        self._not_in_query = query.keys() | (_KEYS_IN_QUERY if self.holds_key else set())

    def headers(self, headers: Headers) -> Headers:
        for name in self._withheld:
            headers.pop(name, None)
        return headers

    def query(self, query: str) -> str:
        """Google's parameters that begin with "$" can replace the method and the headers."""
        named = ((unquote_plus(pair.partition("=")[0]), pair) for pair in query.split("&"))
        own = self._not_in_query
        return "&".join([pair for name, pair in named if name not in own and name[:1] != "$"])


_peers: WeakKeyDictionary[Link, _Peer] = WeakKeyDictionary()


class Relay:
    """Reads one reply. One timer serves many events, since it is only set again when it fires."""

    _timer: asyncio.TimerHandle | None = None
    _due = math.inf

    def __init__(self, model: ModelAttempt, reply: Reply, stored: Stored | None) -> None:
        self.model = model
        self._stored = stored
        self.first = b""
        self._reply = reply
        self._loop = asyncio.get_running_loop()

    async def next(self) -> bytes:
        """Give the model attempt what comes next, and return what it passes on."""
        model, reply = self.model, self._reply
        while not (reply.parts or reply.complete):
            if (patience := model.patience()) <= 0:
                return model.broke(model.silence())
            if patience < math.inf:
                self._wake_in(patience)
            try:
                await reply.more()
            except Failure as failure:
                return model.broke(failure)
            model.waited()
        return model.feed(reply.take())

    async def head(self) -> None:
        model, reply = self.model, self._reply
        while not reply.status:
            if (patience := model.patience()) <= 0:
                raise model.silence()
            if patience < math.inf:
                self._wake_in(patience)
            await reply.more()
        await reply.head()
        model.head(reply.status, reply.headers)

    def _wake_in(self, seconds: float) -> None:
        if (due := self._loop.time() + seconds) < self._due:
            if self._timer is not None:
                self._timer.cancel()
            self._due, self._timer = due, self._loop.call_at(due, self._wake, context=detached())

    def _wake(self) -> None:
        self._due, self._timer = math.inf, None
        self._reply.wake()

    def close(self) -> None:
        self._reply.close()
        if self._timer is not None:
            self._timer.cancel()

    async def run(self, exchange: Exchange, headers: Headers) -> None:
        """Pass the rest of a stream on."""
        model, remote, last = self.model, self.model.remote, b""
        try:
            last = await within(remote.time_left(), self._pass_on(exchange, headers))
        except TimeoutError:
            if not model.over:
                last = model.broke(unread() if exchange.stalled else remote.attempt.timed_out())
        finally:
            self.close()
            last = last or model.leave("the caller left, or the gateway is stopping")
            if model.must_abort or not exchange.started:
                exchange.abort()
            else:
                exchange.end(last)

    async def _pass_on(self, exchange: Exchange, headers: Headers) -> bytes:
        """Returns the last bytes."""
        model, stored, known = self.model, self._stored, self.model.stored_ids
        if stored is not None:
            await stored(model)
        exchange.start(model.report.status, headers, self.first, comments=model.takes_comments)
        self.first = b""
        while True:
            data = await self.next()
            if stored is not None and model.stored_ids is not known:
                known = model.stored_ids
                await stored(model)
            if model.over:
                return data
            if data:
                await exchange.send(data)


class Send(Sender):
    """A call's function."""

    def __init__(
        self, app: FrontContext, exchange: Exchange, request: ModelRequest, stored: Stored | None
    ) -> None:
        self.request = request
        self._stored = stored
        self._app = app
        self._exchange = exchange

    async def __call__(self) -> Answer | Relay:
        attempt, exchange = current_attempt(), self._exchange
        link = self._app.links.of_attempt(attempt)
        peer = _peers.get(link) or _peers.setdefault(link, _Peer(link))
        model = self.begin(attempt, self.request, link.upstream.path, peer.secrets, peer.holds_key)
        target = link.target(model.path or "/", exchange.query and peer.query(exchange.query))
        headers = peer.headers(link.headers(exchange))
        if (key := key_for_peer(attempt.call)) is not None:
            headers["idempotency-key"] = key
        sending = link.upstream.send(exchange.method, target, headers, model.body)
        try:
            relay = Relay(model, await within(model.patience(), sending), self._stored)
        except TimeoutError:
            raise model.silence() from None
        try:
            await relay.head()
            while model.holding:
                await relay.next()
            answer = model.hand_over()
        except BaseException:
            relay.close()
            raise
        if isinstance(answer, bytes):
            attempt.on_release(relay.close)  # The call may be cancelled before anyone has it.
            relay.first = answer
            return relay
        relay.close()
        if self._stored is not None:
            await self._stored(model)
        return answer
