"""One server's lists, kept so that no listing waits for a server that is slow or dead."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

from seawall._content.limits import Meter
from seawall._gateway.hub.clients import Client
from seawall._gateway.hub.connection import Connection, View
from seawall._gateway.hub.pool import Pool
from seawall._gateway.mcp.restarts import LONGEST_PAUSE
from seawall._gateway.mcp.server import Server
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.limits.memory import footprint
from seawall._policy.streaks import RequestKind
from seawall._protocols.common.jsonrpc import Json
from seawall._protocols.mcp import messages as mcp
from seawall._protocols.mcp.catalog import KINDS, TOOLS, Catalog, Kind, usable
from seawall._protocols.mcp.handshakes import Turns
from seawall._protocols.mcp.tools import read_items
from seawall._util.backoff import pauses
from seawall._util.bounded import FairMap
from seawall._util.clock import detached, now
from seawall._util.single_flight import SingleFlight

#: In bytes: one list with all its pages, as it is sent, and all of a server's lists in memory.
MAX_LIST, MAX_KEPT = 2 * 2**20, 32 * 2**20
#: A listing of anything older has it read again, in the background.
FRESH_FOR = 60.0
#: In bytes, for a listing that is still trying to reach its server. It limits their number.
_COST_OF_A_READING = 32 * 2**10
#: A server that refuses within this long is not silent: to wait for it costs a client little.
_PROMPTLY = 1.0
#: A server that nobody has tried for this long may have been mended, so it is waited for again.
_GIVEN_UP_FOR = 300.0

#: Gives the connections of a server's replicas and fallbacks in turn, each with its pool.
Reach = Callable[[Client], Iterable[tuple[Pool, str | None]]]


class Listing:
    """What is known for one view, or for one session whose calls may have changed its lists.

    Attributes:
        watchers: The clients to tell of a change.
        tried: Done when the first reading has ended, however it did.
    """

    catalog: Catalog | None = None
    poll: asyncio.TimerHandle | None = None

    def __init__(self) -> None:
        self.watchers: WeakSet[Client] = WeakSet()
        self.reading: SingleFlight[None] = SingleFlight()
        self.begin()

    def begin(self) -> None:
        self.began = self.wanted_at = self.read_at = now()
        self.tried: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def end_wait(self) -> None:
        if not self.tried.done():
            self.tried.set_result(None)

    def close(self) -> None:
        self.reading.cancel()
        self.end_wait()
        if self.poll is not None:
            self.poll.cancel()


class Catalogs:
    def __init__(self, server: Server, pool: Pool, reach: Reach) -> None:
        self._server, self._pool, self._reach = server, pool, reach
        self._kept: FairMap[View | str, Listing] = FairMap(MAX_KEPT)
        #: For each connection whose server has reported changes: those, and the task that reads.
        self._changes: WeakKeyDictionary[Connection, tuple[set[str], SingleFlight[None]]]
        self._changes = WeakKeyDictionary()
        #: Since when the server has been asked in vain, and whether that has been logged.
        self._silent_since: float | None = None
        self._is_missed = False
        self._tried_at = now()
        #: What has been logged of the tools that are left out.
        self._left_out = ""

    def want(self, client: Client) -> Listing:
        """The client's listing, which is read in the background if it is missing or old."""
        view = self._pool.view_of(client)
        own = client.id and self._kept.get(view.tenant, client.id)
        if (listing := own or self._kept.touch(view.tenant, view)) is None:
            self._keep(view.tenant, view, listing := Listing())
        listing.watchers.add(client)
        listing.wanted_at = at = now()
        if client.stream is not None and listing.poll is None and not self._pool.is_process:
            self._poll_later(listing)
        # A process that has been stopped is not started just to be listed.
        if listing.catalog is not None and (
            at - listing.read_at < FRESH_FOR
            or (self._pool.is_process and not self._pool.is_open(view))
        ):
            return listing
        if at - self._tried_at > _GIVEN_UP_FOR:
            self._silent_since = None
        if listing.tried.done() and not listing.catalog and at - listing.read_at > _GIVEN_UP_FOR:
            listing.begin()
        listing.reading.start(partial(self._read_until_answered, listing, client))
        return listing

    def _poll_later(self, listing: Listing) -> None:
        loop = asyncio.get_running_loop()
        listing.poll = loop.call_later(FRESH_FOR, self._poll, listing, context=detached())

    def _poll(self, listing: Listing) -> None:
        """A client that only listens may have no session at the server, in which to hear of it."""
        listing.poll = None
        for client in list(listing.watchers):
            if client.stream is not None and self.want(client) is listing:
                return

    def patience(self, listing: Listing, wait: float) -> float:
        """How much longer a listing may wait. Later ones do not wait for the same silence again."""
        if listing.catalog is not None or listing.tried.done():
            return 0.0
        return min(listing.began, self._silent_since or listing.began) + wait - now()

    def missed(self, reason: str) -> None:
        """Log, once until it answers, that the server could not be listed."""
        if not self._is_missed:
            self._is_missed = True
            self._pool.dep.emit("server", state="unlisted", reason=reason)

    def known(self, listing: Listing, client: Client) -> Catalog | None:
        """While the server is silent, a new kind of client gets what its tenant last got."""
        if listing.catalog is not None:
            return listing.catalog
        view, found = self._pool.view_of(client), None
        for tenant, key, other in self._kept.items():
            if (
                tenant == view.tenant
                and isinstance(key, View)
                and key._replace(profile=view.profile, stateless=view.stateless) == view
            ):
                found = other.catalog or found
        return found

    def _keep(self, tenant: str | None, key: View | str, listing: Listing) -> None:
        size = (listing.catalog.size if listing.catalog else _COST_OF_A_READING) + len(str(key))
        for _, _, lost in self._kept.put(tenant, key, listing, size):
            lost.close()

    async def _read_until_answered(self, listing: Listing, client: Client) -> None:
        for pause in pauses(0.25, LONGEST_PAUSE):
            failure, began = refusal(Fault.NOT_SENT, "it has no peers"), now()
            self._silent_since, self._tried_at = self._silent_since or began, began
            for pool, url in (turns := Turns(self._pool.dep, self._reach(client))):
                try:
                    with pool.using(client, url) as connection:
                        kind: RequestKind = "listing" if connection.transport else "handshake"
                        async with turns.limit(kind, pool.dep, url):
                            await self._read(connection, KINDS.values(), self._pool.view_of(client))
                    listing.end_wait()
                    return
                except Failure as error:
                    failure = error.with_traceback(None)
            listing.read_at = now()
            listing.end_wait()
            # One caller's bad token, or its full share, must not cut the next one's wait short.
            if self._silent_since == began and listing.read_at - began < _PROMPTLY:
                self._silent_since = None
            if failure.fault is not Fault.CANCELLED:
                self.missed(failure.reason)
            await asyncio.sleep(pause)
            watchers = [each for each in listing.watchers if not each.is_closed]
            is_awaited = any(each.stream is not None for each in watchers)
            if not is_awaited and now() - listing.wanted_at > self._pool.stop_after:
                return
            if client.is_closed and client.id is not None:
                if not watchers:
                    return
                client = watchers[0]

    async def _read(self, connection: Connection, kinds: Iterable[Kind], view: View) -> set[str]:
        """Read some lists into the connection's listing. Returns what clients have been told."""
        await connection.open()
        offered = connection.greeting.capabilities
        kinds = [kind for kind in kinds if kind.capability in offered]
        found = await asyncio.gather(
            *(self._read_list(connection, kind) for kind in kinds), return_exceptions=True
        )
        failure = next((each for each in found[:1] if isinstance(each, Failure)), None)
        connection.dep.count_request("listing", connection.url, failure)
        for kind, each in zip(kinds, found, strict=True):
            if isinstance(each, BaseException) and (kind is TOOLS or not isinstance(each, Failure)):
                raise each
        owner = connection.audience.owner
        if connection.is_closed:
            raise refusal(Fault.CANCELLED, "the server was stopped")
        # What a session's own calls have made of its lists is no other client's business.
        key = view if owner is None or connection.is_pristine else owner.id or view
        shared = self._kept.get(view.tenant, view)
        target = self._kept.get(view.tenant, key) or Listing()
        before = target.catalog or (shared and shared.catalog) or None
        source, instructions = connection.dep.name, connection.greeting.instructions
        catalog = (before or Catalog()).greeted(source, instructions, offered)
        for kind, each in zip(kinds, found, strict=True):
            if not isinstance(each, BaseException):
                catalog = catalog.with_list(kind, *each)
        if owner is not None:
            target.watchers.add(owner)
        was_awaited = target.catalog is None and not target.tried.done()
        target.catalog, target.read_at = catalog, now()
        self._keep(view.tenant, key, target)
        target.end_wait()
        if self._is_missed:
            self._pool.dep.emit("server", state="listed", reason=f"{len(catalog.of(TOOLS))} tools")
        self._silent_since, self._is_missed = None, False
        told = catalog.changes_since(before)
        self._tell(target, told, was_awaited)
        return told

    def _tell(self, listing: Listing, changes: set[str], was_awaited: bool = False) -> None:
        for client in list(listing.watchers):
            if not (was_awaited and client.is_listing):
                for method in sorted(changes):
                    client.notify(method)

    def _announce_releases(self) -> None:
        """From now on, tell clients when a held tool may have been released."""
        loop = asyncio.get_running_loop()

        def tell() -> None:
            for _, _, listing in self._kept.items():
                self._tell(listing, {TOOLS.changed})

        def released() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(tell, context=detached())

        self._server.access.approvals.listeners["hub"] = released

    def opened(self, connection: Connection, again: bool) -> None:
        """A server that has been started again may be another version."""
        view = connection.view
        listing = self._kept.get(view.tenant, view)
        self._announce_releases()
        if listing is None or (listing.reading.task is not None and not again):
            return
        if again or listing.catalog is None or now() - listing.read_at > FRESH_FOR:
            self._server.lists.changed()
            self._follow(connection)

    def changed(self, connection: Connection, method: str) -> None:
        if method == TOOLS.changed:
            self._server.lists.changed()
        self._follow(connection, method)

    def _follow(self, connection: Connection, method: str = "") -> None:
        changes, reading = self._changes.setdefault(connection, (set(), SingleFlight()))
        changes.add(method)
        reading.start(partial(self._read_changes, connection, changes), detached())

    async def _read_changes(self, connection: Connection, changes: set[str]) -> None:
        """Clients are told once the new list is here. A server that goes on is read less often."""
        for pause in pauses(0.05, LONGEST_PAUSE):
            reported = set(changes)
            changes.clear()
            view, owner = connection.view, connection.audience.owner
            listing = self._kept.get(view.tenant, view)
            is_all = "" in reported or listing is None or listing.catalog is None
            with contextlib.suppress(Failure):
                kinds = [kind for kind in KINDS.values() if is_all or kind.changed in reported]
                told = await self._read(connection, kinds, view)
                own = owner and self._kept.get(view.tenant, owner.id or view)
                if (target := own or listing) is not None and not connection.is_pristine:
                    self._tell(target, reported - told - {""})
            await asyncio.sleep(pause)
            if not changes or connection.transport is None:
                return

    def closed(self, connection: Connection) -> None:
        if (following := self._changes.pop(connection, None)) is not None:
            following[1].cancel()
        view, owner = connection.view, connection.audience.owner
        own = owner and self._kept.pop(view.tenant, owner.id or "")
        shared = self._kept.get(view.tenant, view)
        if own:
            own.close()
        if own and own.catalog and shared and shared.catalog:
            self._tell(own, shared.catalog.changes_since(own.catalog))

    def reset(self) -> None:
        """The config names another server, or the gateway is stopping. Watchers will ask again."""
        for _, _, listing in self._kept.items():
            listing.close()
        self._kept.clear()
        self._silent_since, self._is_missed = None, False

    async def _read_list(self, connection: Connection, kind: Kind) -> tuple[dict[str, Json], int]:
        """A list by the names in it, and its size in memory."""
        listed, size = await _read_pages(connection, kind)
        items, left_out = {}, []
        for number, given in enumerate(listed, 1):
            if (item := usable(kind, given)) is not None:
                items[item[kind.key]] = item
            elif kind is TOOLS:
                left_out.append(repr(given.get("name"))[:64])
            if number % 100 == 0:
                await asyncio.sleep(0)
        if left_out and (names := ", ".join(left_out[:5])) != self._left_out:
            self._left_out, why = names, "they are malformed, or run only as tasks"
            self._pool.dep.warn_rarely("tools", "left out", f"{why}: {names}")
        return items, size


async def _read_pages(connection: Connection, kind: Kind) -> tuple[list[Json], int]:
    meter, size = Meter(MAX_LIST), 0

    async def get_page(cursor: str | None) -> Json:
        nonlocal size
        params = {} if cursor is None else {"cursor": cursor}
        answer = await connection.ask(kind.method, params, meter)
        if (failure := answer.failure()) is not None:
            raise failure
        size += footprint(answer.raw)
        return answer.result or {}

    try:
        async with asyncio.timeout(mcp.HANDSHAKE_SECONDS):
            listed = await read_items(get_page, kind.member)
    except TimeoutError:
        raise Failure(Fault.TIMEOUT, f"no list within {mcp.HANDSHAKE_SECONDS:g} s") from None
    return listed, size
