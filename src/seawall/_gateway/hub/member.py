"""One server as hubs see it. Hubs that list the same server share its processes and its walls."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Iterator
from functools import partial

from seawall._content.limits import Meter
from seawall._engine.api import DependencyState
from seawall._gateway.front import FrontContext
from seawall._gateway.hub.calls import HubRelay, PausedCalls, answers_for, take_roots
from seawall._gateway.hub.catalogs import Catalogs
from seawall._gateway.hub.clients import Client, Inbound
from seawall._gateway.hub.connection import Connection
from seawall._gateway.hub.pool import Pool, can_be_asked
from seawall._gateway.mcp.messages import Answer, Request
from seawall._gateway.mcp.server import Servers
from seawall._gateway.mcp.tasks import may_become_a_task
from seawall._policy.faults import Failure, Fault, refusal
from seawall._protocols.common.jsonrpc import INTERNAL_ERROR, INVALID_PARAMS, Json, Malformed
from seawall._protocols.common.metadata import Limits
from seawall._protocols.mcp import messages as mcp
from seawall._protocols.mcp.catalog import TOOLS, Catalog
from seawall._protocols.mcp.names import label_of
from seawall._protocols.mcp.revisions import CAPABILITIES_KEY, ROOTS
from seawall._services.ownership import Owner

#: How often a server of 2026-07-28 may ask a session for input in one call.
MAX_ROUNDS = 10
#: The URIs that one process or session may be asked to follow, and the length of each.
MAX_SUBSCRIPTIONS, MAX_URI = 256, 2_048
#: In bytes, of the subscriptions of all the clients that share one process or session.
MAX_FOLLOWED, _COST_OF_A_FOLLOWER = 2 * 2**20, 200


class Members(dict[str, "Member"]):
    def __init__(self, app: FrontContext, servers: Servers) -> None:
        self.app, self.servers = app, servers
        self.paused = PausedCalls()

    def __missing__(self, name: str) -> Member:
        return self.setdefault(name, Member(self, self.app.runtime.dep(name)))

    def pool(self, name: str) -> Pool:
        return self[name].pool

    def reloaded(self) -> None:
        for name, member in list(self.items()):
            if name in self.app.config.dependency:
                member.configure()
            else:
                self.pop(name).stop()

    def stop(self, *, at_once: bool = False) -> list[asyncio.Task[None]]:
        """End every process and session, and return the tasks that do."""
        self.paused.cancel()
        return [task for member in self.values() for task in member.stop(at_once=at_once)]


class Member:
    def __init__(self, members: Members, dep: DependencyState) -> None:
        self._members, self.dep = members, dep
        self.label, self.server = label_of(dep.name), members.servers[dep]
        self.pool = Pool(members.app, dep)
        self.pool.catalogs = self.catalogs = Catalogs(self.server, self.pool, self._reach)
        self.configure()

    def configure(self) -> None:
        settings = self.dep.settings
        self._budget = Limits.of(settings.budget)
        self._has_replicas = len(settings.peers) > 1 or bool(settings.cell)
        if self.pool.configure():
            self.catalogs.reset()

    def stop(self, *, at_once: bool = False) -> set[asyncio.Task[None]]:
        self.catalogs.reset()
        return self.pool.stop(at_once=at_once)

    def _reach(self, client: Client) -> Iterator[tuple[Pool, str | None]]:
        """Where to try a request that takes no slot."""
        own = [(self.dep, url) for url in self._peers_of(client)]
        for dep, url in own or self.dep.peers_in_turn(client.tenant):
            yield self._members.pool(dep.dependency), url

    def _peers_of(self, client: Client) -> list[str | None]:
        """The replica that has the session's state, for as long as that answers."""
        return [each.url for each in self.pool.find(client) if each.has_session]

    def call(self, inbound: Inbound) -> Awaitable[Answer]:
        """The answer to a request that names things as the server does. Raises Malformed."""
        request, client = inbound.request, inbound.client
        if client.id is not None:
            return self._call_in_session(inbound)
        if request.meta.get(CAPABILITIES_KEY) and may_become_a_task(request):
            # A hub offers no tasks, and a profile names none.
            request.meta = request.meta | {CAPABILITIES_KEY: json.loads(client.profile)}
        if "requestState" in request.params and PausedCalls.is_resumed_by(request):
            return self._members.paused.resume(inbound)
        if self.pool.speaks_stateless or not can_be_asked(client.profile):
            return self._run(inbound, request)
        return self._call_across_revisions(inbound)

    async def _call_across_revisions(self, inbound: Inbound) -> Answer:
        """For a client of 2026-07-28, to which a server of 2025 may put questions."""
        request = inbound.request
        is_first = "requestState" not in request.params and request.method in mcp.WORK
        needs_roots = is_first and self.pool.takes_roots and inbound.client.can_answer(ROOTS)
        if needs_roots and (question := take_roots(inbound)) is not None:
            return question
        return await self._members.paused.run(inbound, self._run(inbound, request))

    async def _call_in_session(self, inbound: Inbound) -> Answer:
        request = inbound.request
        for _ in range(MAX_ROUNDS):
            answer = await self._run(inbound, request)
            result = answer.result
            if result is None or result.get("resultType") != "input_required":
                return answer
            if (more := await answers_for(inbound, result)) is None:
                break
            request = Request.of(
                inbound.request.message | {"params": inbound.request.params | more}
            )
        reason = f"{self.dep.name} needs input that the client has not given"
        return Answer.of_error(request.id, INTERNAL_ERROR, reason)

    async def _run(self, inbound: Inbound, request: Request) -> Answer:
        client, owner, home = inbound.client, None, None
        scope, key = request.scope_and_key(client.tenant, self._budget, inbound.key)
        if client.tenant is not None:
            await self.server.owners.check_related(client.tenant, request)
        if "requestState" in request.params:
            owner = await self.server.owners.of_state(client.tenant, request)
        elif self._has_replicas and (home := await self._home_of(client, request)) is not None:
            owner = Owner(self.dep.name, home.url or "")
        relay = HubRelay(self.server, request, inbound, self._members.pool, self._schema_of)
        answer = await relay.run(scope, key, owner)
        if relay.lost_session and home is not None:
            self.pool.retire(home)
            return await self._run(inbound, request)
        inbound.refused = relay.refused
        return answer

    async def _home_of(self, client: Client, request: Request) -> Connection | None:
        """The session that the client has with a replica, unless that replica has gone."""
        home = next((each for each in self.pool.find(client) if each.has_session), None)
        if home is None:
            return None
        owner, ping = Owner(self.dep.name, home.url or ""), partial(home.ask, "ping", {}, Meter())
        is_suspect = self.server.is_suspect(client.tenant, owner, request)
        if is_suspect and await self.server.has_gone(client.tenant, owner, ping):
            self.pool.retire(home)
            return None
        return home

    def _schema_of(self, client: Client, tool: str) -> Json:
        catalog = self.catalogs.known(self.catalogs.want(client), client) or Catalog()
        return mcp.object_in(catalog.of(TOOLS).get(tool, {}), "inputSchema")

    async def subscribe(self, client: Client, uri: str, shown: str) -> Answer | None:
        """Returns the server's answer if it refuses. Raises `Failure`."""
        failure = refusal(Fault.NOT_SENT, "it has no peers")
        for pool, url in self._reach(client):
            connection = pool.get(client, url)
            followed = connection.audience.subscribers
            if len(uri) > MAX_URI or (len(followed) >= MAX_SUBSCRIPTIONS and uri not in followed):
                most = f"{MAX_SUBSCRIPTIONS} subscriptions, to URIs of {MAX_URI} characters"
                raise Malformed(INVALID_PARAMS, f"a server takes up to {most}")
            kept = sum(len(own) * (len(key) + _COST_OF_A_FOLLOWER) for key, own in followed.items())
            if kept >= MAX_FOLLOWED and client not in followed.get(uri, ()):
                raise refusal(Fault.BUSY, "the server has too many subscribers", 1.0)
            connection.users += 1
            try:
                async with asyncio.timeout(mcp.STDIO_START_SECONDS):
                    return await connection.subscribe(client, uri, shown)
            except Failure as error:
                failure = error
            except TimeoutError:
                failure = Failure(Fault.TIMEOUT, f"no answer in {mcp.STDIO_START_SECONDS:g} s")
            finally:
                pool.release(connection)
        raise failure

    @staticmethod
    async def unsubscribe(client: Client, shown: str) -> None:
        for connection in [each for each in client.attachments if isinstance(each, Connection)]:
            for uri, clients in list(connection.audience.subscribers.items()):
                was_last = clients.get(client) == shown and connection.unsubscribe(client, uri)
                if was_last and connection.transport and not connection.is_stateless:
                    with contextlib.suppress(Failure, TimeoutError):
                        async with asyncio.timeout(mcp.HANDSHAKE_SECONDS):
                            await connection.ask("resources/unsubscribe", {"uri": uri}, Meter())
