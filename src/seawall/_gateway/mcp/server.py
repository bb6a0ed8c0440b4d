"""What is kept about one MCP server, and the checks on what it says outside any call."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from seawall._content.contract import meter_for
from seawall._content.violation import Violation
from seawall._engine.api import DependencyState
from seawall._gateway.mcp.messages import ABOUT_A_TASK, TASK_RESULT, Answer, Request
from seawall._gateway.mcp.owners import TASK, TOOL, Owners
from seawall._gateway.mcp.tasks import TaskSlots, has_ended
from seawall._policy.faults import Failure, Fault
from seawall._policy.outcome import Executed, Outcome
from seawall._protocols.common import jsonrpc
from seawall._protocols.mcp import messages as mcp
from seawall._protocols.mcp.handshakes import short_wait
from seawall._protocols.mcp.messages import Json
from seawall._protocols.mcp.tools import ToolLists, ToolWalls
from seawall._services.ownership import Owner
from seawall._services.tool_access import ToolAccess
from seawall._util.bounded import FairMap
from seawall._util.single_flight import SingleFlight

_TASK_NEWS = ("notifications/tasks", "notifications/tasks/status")
_MAX_SUSPECTS = 2**20  # bytes


class Server:
    """A server as its callers see it, with its fallbacks, on any transport.

    The checks raise `Failure` when they need a store that is down.
    """

    def __init__(self, dep: DependencyState) -> None:
        self.dep = dep
        self.walls = ToolWalls(dep)
        self.lists = ToolLists()
        self.access = dep.extension(ToolAccess)
        self.owners = Owners(dep)
        self.tasks = TaskSlots()
        self._pings: dict[Owner, SingleFlight[bool]] = {}
        #: Until when each tenant's calls to a tool are watched for a loop. Fingerprinting every
        #: call would cost more than relaying it.
        self.suspects: FairMap[str, float] = FairMap(_MAX_SUSPECTS)

    @property
    def has_contracts(self) -> bool:
        parts = [wall.settings for wall in (self.dep, *self.walls.all)]
        return any(part.output or any(own.output for own in part.skill.values()) for part in parts)

    def has_others(self, tenant: str | None) -> bool:
        """Whether a new session could be on another replica, or on a fallback."""
        return len(self.dep.peers_in_turn(tenant)) > 1

    def is_out_of_reach(self, tenant: str | None, failure: Failure) -> bool:
        """Whether a session should move, after a request to its replica has failed so."""
        is_unsent = failure.fault is Fault.NOT_SENT and failure.executed is Executed.NO
        return is_unsent and self.has_others(tenant)

    async def has_gone(
        self, tenant: str | None, owner: Owner, ping: Callable[[], Awaitable[object]]
    ) -> bool:
        """Whether a session should move because its replica, which `is_suspect`, answers no ping.

        A replica that fails calls, but answers, keeps its sessions.
        """

        async def is_mute() -> bool:
            try:
                async with asyncio.timeout(short_wait(self.dep)):
                    await ping()
            except TimeoutError:
                return True
            except Failure as failure:
                return failure.fault in (Fault.NOT_SENT, Fault.TRANSIENT)
            finally:
                del self._pings[owner]
            return False

        if not self.has_others(tenant):
            return False
        return await self._pings.setdefault(owner, SingleFlight()).run(is_mute)

    def is_suspect(self, tenant: str | None, owner: Owner, request: Request) -> bool:
        """Whether the last calls to a replica, behind the request's wall, all had no answer."""
        if owner.dependency != self.dep.name:
            dep = self.dep.runtime.dep(owner.dependency)
        else:
            dep = self.walls.of(request.name) if request.method == mcp.CALL_TOOL else self.dep
        part = dep.cell_for(tenant, owner.peer) if dep.cells else dep
        if (peer := part.admission.router.peers.by_url.get(owner.peer)) is None or part.observing:
            return False
        return peer.streaks.is_silent(peer.attempts.ok)

    async def check_answer(
        self, tenant: str | None, request: Request, answer: Answer, source: str
    ) -> None:
        """Apply tenants and contracts to the answer that `source` gave a request with no slot."""
        method, result = request.method, answer.result
        if result is None:
            return
        if method == "tools/list":
            await self._check_listing(tenant, request, answer, source)
        elif method == "tasks/list" and tenant is not None:
            tasks = mcp.objects_in(result, "tasks")
            ids = [str(task.get("taskId")) for task in tasks]
            owners = await self.owners.table.owners(tenant, TASK, ids)
            if None in owners and (doubt := self.owners.table.doubt()):
                raise doubt
            own = [task for task, owner in zip(tasks, owners, strict=True) if owner]
            answer.replace_result(result | {"tasks": own})
        elif method == TASK_RESULT:
            self.tasks.ended(tenant, request.name)
            checked = await self._check_result(tenant, request.name, result, request.stateless)
            answer.replace_result(checked)
        elif method in ABOUT_A_TASK:
            answer.replace_result(await self._check_task(tenant, request.name, result))

    async def check_notification(self, tenant: str | None, message: Json) -> Json | None:
        """What the tenant gets of a message that belongs to no call. None if it is another's."""
        method = message.get("method")
        if method == mcp.TOOLS_CHANGED:
            self.lists.changed()
        if method not in _TASK_NEWS:
            return message
        task = mcp.object_in(message, "params")
        id_ = str(task.get("taskId"))
        if tenant is not None and await self.owners.of_task(tenant, id_) is None:
            return None
        checked = await self._check_task(tenant, id_, task)
        return message if checked is task else message | {"params": checked}

    async def listed_tools(
        self, tenant: str | None, tools: list[Json], source: str, *, is_whole: bool = True
    ) -> list[Json]:
        """The server's tools as the tenant sees them, on its own route and in hubs."""
        tools = await self.access.listed(tenant, tools, source, is_whole=is_whole)
        return [self.walls.as_listed(tool) for tool in tools] if self.has_contracts else tools

    @property
    def changes_listings(self) -> bool:
        return self.access.has_lists or self.access.holds_changes or self.has_contracts

    async def _check_listing(
        self, tenant: str | None, request: Request, answer: Answer, source: str
    ) -> None:
        changes = self.changes_listings or source != self.dep.name
        # Read again, so that the numbers in it keep every digit.
        page = jsonrpc.loads(answer.raw)["result"] if changes else answer.result or {}
        is_whole = not (request.params.get("cursor") or page.get("nextCursor"))
        listed = mcp.objects_in(page, "tools")
        tools = await self.listed_tools(tenant, listed, source, is_whole=is_whole)
        if changes:
            answer.change(lambda whole: mcp.with_tools(whole, tools))

    async def _check_task(self, tenant: str | None, id_: str, task: Json) -> Json:
        """In 2026-07-28 a task has its result inside."""
        if has_ended(task):
            self.tasks.ended(tenant, id_)
        if not isinstance(result := task.get("result"), dict):
            return task
        checked = await self._check_result(tenant, id_, result, True)
        return task if checked is result else task | {"result": checked}

    async def _check_result(
        self, tenant: str | None, task: str, result: Json, stateless: bool
    ) -> Json:
        """A task's result within the contract of its tool, or words that it is not."""
        if not self.has_contracts:
            return result
        started = await self.owners.table.owner(tenant, TOOL, task)
        name = started.peer if started else mcp.CALL_TOOL
        wall = self.walls.of(name)
        if (contract := wall.rules_for(name).contract) is None:
            return result
        tool = self.lists.find(tenant, name) if contract.uses_tool_schema else None

        def check(final: Json) -> Json:
            meter_for(contract).feed(jsonrpc.dumps(final))
            return self.lists.check(wall, tool, contract, final)

        # Whatever it calls itself, this is the task's last word.
        final = {key: value for key, value in result.items() if key != "resultType"}
        try:
            checked = wall.checked(check, final)
        except Violation as violation:
            outcome: Outcome[None] = Outcome(
                status=violation.status,
                dependency=wall.name,
                tool=name,
                executed=violation.executed,
            )
            return mcp.refusal_result(outcome, violation, stateless=stateless)
        kind = {key: result[key] for key in result.keys() & {"resultType"}}
        return result if checked is final else kind | checked


class Servers(dict[DependencyState, Server]):
    """One for each dependency, whether it is called at its own route or through hubs."""

    def __missing__(self, dep: DependencyState) -> Server:
        return self.setdefault(dep, Server(dep))
