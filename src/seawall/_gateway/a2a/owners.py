"""Whose task or context it is, and which peer has it.

With tenants, a task is the caller's if its context bears the caller's mark (see `contexts`), or if
it is on record for the caller. Only the record speaks for an agent that names its own contexts, and
for what an earlier release stored. Without tenants, the record only saves asking every peer.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from seawall._engine.api import DependencyState
from seawall._gateway.a2a.agents import Agent
from seawall._gateway.a2a.answers import unwrap
from seawall._gateway.a2a.contexts import Alias, context_in, is_marked, is_scoped, scoped
from seawall._gateway.a2a.requests import A2ARequest, Op
from seawall._gateway.front import FrontContext, Route
from seawall._gateway.links import Link
from seawall._policy.cells import cells_of
from seawall._policy.faults import Failure, Fault, refusal
from seawall._protocols.common.jsonrpc import INVALID_PARAMS, Json, Malformed
from seawall._services.ownership import Owner, OwnerTable, owners_of

#: The kinds of record. A task's note is its context, and a context's is the caller's name for it,
#: where the caller chose one. Claims are only read: they hold a tenant in place of a peer.
TASK, CONTEXT, _PEER, _CLAIM = "task", "context", "peer", "claim"
_MAX_REFERENCES = 100
_LONGEST_SOUGHT = 2048
_LONGEST_ALIAS = 64 * 1024


def not_found() -> Failure:
    failure = refusal(Fault.CALLER, "no such task")
    failure.code = "TASK_NOT_FOUND"
    return failure


class Running(Protocol):
    """A send that holds a slot."""

    request: A2ARequest
    task_id: str | None
    agent: Agent
    told: bool
    cancel_asked: bool

    def saw(self, task: Json) -> None: ...


class Owners:
    def __init__(self, app: FrontContext) -> None:
        self.app = app
        self.agents: dict[Link, Agent] = {}
        #: By task id, the sends that Get and Cancel can find. Each lists itself while it runs.
        self.running: dict[str | None, list[Running]] = {}
        #: Whether a caller's next request could reach a process that has only the store to ask.
        self.must_store = False
        #: Agents that have taken a context id of the gateway's, and routes whose agent takes none.
        self._take_contexts: set[Agent] = set()
        self._name_own_contexts: set[Route] = set()

    def reloaded(self) -> None:
        app = self.app
        many = app.has_tenants or app.config.gateway.workers > 1
        self.must_store = app.runtime.storage is not None and many
        for agent in self.agents.values():
            self._file(agent)
        self._take_contexts.clear()
        self._name_own_contexts.clear()
        cards = {link.owner: agent.cards for link, agent in self.agents.items()}
        self.agents = {link: Agent(link, self.app.runtime) for link in self.app.links}
        for link, agent in self.agents.items():
            if link.owner in cards:
                agent.cards.inherit(cards[link.owner])

    # Sends that are running

    def runs_of(self, request: A2ARequest) -> list[Running]:
        runs = self._runs(request, request.task_id)
        return [run for run in runs if run.request.tenant == request.tenant]

    def _runs(self, request: A2ARequest, task_id: str | None) -> list[Running]:
        return [run for run in self.running.get(task_id, ()) if run.request.route is request.route]

    def was_cancelled_by_caller(self, run: Running) -> bool:
        """With a store, the request may have gone through another worker or instance."""
        return run.cancel_asked or (run.told and self.app.runtime.storage is not None)

    # Recording

    def remember(
        self, request: A2ARequest, agent: Agent, task_id: str | None, context_id: object
    ) -> None:
        """An agent has accepted a message. The ids are the agent's."""
        route, tenant, task = request.route, request.tenant, task_id or ""
        context = context_id if isinstance(context_id, str) else ""
        if tenant is not None:
            if request.assigns_context and is_marked(tenant, context):
                self._take_contexts.add(agent)
            elif request.was_resent and agent.link.owner.dependency == route.dep.name:
                self._name_own_contexts.add(route)
        self._record(request, agent, task, context)

    def _record(self, request: A2ARequest, agent: Agent, task: str, context: str) -> None:
        route, tenant, owner = request.route, request.tenant, agent.link.owner
        table, alias = self._table(request), request.alias
        # A write to the store costs more than the call: share only what cannot be worked out.
        hint = tenant is not None and is_marked(tenant, context)
        share = not route.has_one_peer or (tenant is not None and not hint)
        if tenant is None or not is_scoped(tenant, context):
            table.remember(tenant, TASK, task, owner, share=share, hint=hint)
            table.remember(tenant, CONTEXT, context, owner, share=share, hint=hint)
        else:
            table.remember(tenant, TASK, task, replace(owner, note=context), share=share, hint=True)
            if alias is not None and alias.agents == context:
                name = alias.callers if len(alias.callers) <= _LONGEST_ALIAS else ""
                table.remember(tenant, CONTEXT, context, replace(owner, note=name), hint=True)
        if tenant is not None and route.dep.cells:
            table.remember(tenant, _PEER, owner.peer, owner, hint=True)

    def _table(self, request: A2ARequest) -> OwnerTable:
        if request.route.has_one_peer and request.tenant is None:
            for link in self.app.links.of_dependency(request.route.dep):
                self._file(self.agents[link])
        return owners_of(request.route.dep)

    def _file(self, agent: Agent) -> None:
        owner = agent.link.owner
        table = owners_of(self.app.runtime.dep(owner.dependency))
        while agent.unfiled:
            task, context = agent.unfiled.popleft()
            table.remember(None, TASK, task, owner, share=False)
            table.remember(None, CONTEXT, context, owner, share=False)

    async def stored(self, request: A2ARequest) -> None:
        await owners_of(request.route.dep).stored(request.tenant)

    # Peers

    def candidates(self, request: A2ARequest, *, every_cell: bool = False) -> list[Agent]:
        """The peers of this caller's cells, then of their fallbacks. With no tenants, all cells."""
        links, seen = self.app.links, set[str]()

        def walk(whole: DependencyState) -> Iterator[Link]:
            seen.add(whole.name)
            own = cells_of(whole.configured, request.tenant) if whole.cells else []
            if every_cell or request.tenant is None:
                own += [name for name in whole.cells if name not in own]
            parts = [whole.cells[name] for name in own] or [whole]
            for part in parts:
                yield from links.of_dependency(part)
            for part in parts:
                if isinstance(target := part.settings.fallback, str) and target not in seen:
                    yield from walk(self.app.runtime.dep(target))

        return [self.agents[link] for link in walk(request.route.dep)]

    async def to_list(self, request: A2ARequest) -> list[Agent]:
        """The candidates, and the peers of cells that the tenant has left tasks in."""
        agents = self.candidates(request)
        others = [a for a in self.candidates(request, every_cell=True) if a not in agents]
        urls = [agent.link.owner.peer for agent in others]
        used = await self._table(request).owners(request.tenant, _PEER, urls)
        return agents + [agent for agent, record in zip(others, used, strict=True) if record]

    def _agent_of(self, request: A2ARequest, owner: Owner | None) -> Agent | None:
        if owner is None or owner.dependency not in self.app.config.dependency:
            return None
        whole = self.app.runtime.dep(owner.dependency)
        link = self.app.links.of_peer(whole, request.tenant, owner.peer)
        return None if link is None else self.agents[link]

    # Tasks

    async def of_task(self, request: A2ARequest) -> Agent:
        """The peer to ask about `request.task_id`. Raises `Failure` when there is none."""
        if runs := self.runs_of(request):
            request.alias = request.alias or runs[0].request.alias
            return self.agents.get(runs[0].agent.link, runs[0].agent)
        if request.tenant is None:
            return await self._of_anyones_task(request)
        agent, context = await self._of_tenants_task(request, request.task_id or "")
        if request.alias is None and request.op is not Op.PUSH:
            request.alias = await self.alias_of(request, context)
        return agent

    async def _of_anyones_task(self, request: A2ARequest) -> Agent:
        agents, task_id = self.candidates(request), request.task_id
        if not task_id or len(agents) == 1:
            return agents[0]
        owner = await self._table(request).hint(None, TASK, task_id)
        if agent := self._agent_of(request, owner):
            return agent
        return (await self._search(request, task_id, agents) or (agents[0], ""))[0]

    async def _of_tenants_task(self, request: A2ARequest, task_id: str) -> tuple[Agent, str]:
        """The peer, and the task's context if that has an alias."""
        table, unsure, owner = self._table(request), None, None
        try:
            owner = await table.owner(request.tenant, TASK, task_id)
            agents = await self.to_list(request) if owner is None else []
        except Failure as failure:
            unsure, agents = failure, self.candidates(request)
        if owner is not None and (agent := self._agent_of(request, owner)):
            return agent, owner.note
        runs = self._runs(request, task_id)
        anothers = [run.agent for run in runs if run.request.tenant != request.tenant]
        agents = [agent for agent in agents or self.candidates(request) if agent not in anothers]
        is_plausible = 0 < len(task_id) <= _LONGEST_SOUGHT
        if is_plausible and (found := await self._search(request, task_id, agents)):
            return found
        raise unsure or table.doubt_for(request.tenant) or not_found()

    async def _search(
        self, request: A2ARequest, task_id: str, agents: list[Agent]
    ) -> tuple[Agent, str] | None:
        """Ask each peer for the task. With tenants, only one with the caller's mark counts."""
        tenant = request.tenant

        async def has_it(agent: Agent) -> tuple[Agent, str] | None:
            with agent.link.passthrough("search", tenant):
                answer = await agent.call(request, Op.GET, {"id": task_id, "historyLength": 0})
            if (failure := answer.failure()) is not None:
                if failure.fault is Fault.CALLER:
                    return None
                if tenant is not None:
                    failure.value = None  # The peer's words may be about another tenant's task.
                raise failure
            if tenant is None:
                return agent, ""
            task = unwrap(answer.result)[1]
            is_callers = task.get("id") == task_id and is_marked(tenant, context_in(task))
            return (agent, context_in(task)) if is_callers else None

        searches = [asyncio.ensure_future(has_it(agent)) for agent in agents]
        unsure: Failure | None = None
        try:
            for search in asyncio.as_completed(searches):
                try:
                    if found := await search:
                        owner = replace(found[0].link.owner, note=found[1])
                        table = self._table(request)
                        table.remember(tenant, TASK, task_id, owner, share=False, hint=True)
                        return found
                except Failure as failure:
                    unsure = failure
        finally:
            for each in searches:
                each.cancel()
                self.app.runtime.keep(each)
        if unsure is not None:  # "Not found" could be a lie.
            raise unsure
        return None

    async def own_tasks(self, request: A2ARequest, tasks: list[Json]) -> list[Json]:
        """Those of a peer's tasks that are the tenant's, with its names for their contexts."""
        tenant, table = request.tenant, self._table(request)
        assert tenant is not None
        marked = [is_marked(tenant, context_in(task)) for task in tasks]
        ids = [str(task.get("id")) for task, mark in zip(tasks, marked, strict=True) if not mark]
        found = await table.owners(tenant, TASK, ids)
        if None in found and (doubt := table.doubt()):
            raise doubt
        records = iter(found)
        own = [task for task, mark in zip(tasks, marked, strict=True) if mark or next(records)]
        chosen = [task for task in own if is_scoped(tenant, context_in(task))]
        names = await table.owners(tenant, CONTEXT, [context_in(task) for task in chosen])
        for task, record in zip(chosen, names, strict=True):
            if record is not None and record.note:
                Alias(context_in(task), record.note).show(task)
        return own

    # Contexts

    async def alias_of(self, request: A2ARequest, context: str) -> Alias | None:
        """Where the caller's name is forgotten, it is shown the agent's, which works as well."""
        if request.tenant is None or not is_scoped(request.tenant, context):
            return None
        table = self._table(request)
        # A cancel must not wait for the store to come back.
        look_up = table.hint if request.op is Op.CANCEL else table.owner
        record = await look_up(request.tenant, CONTEXT, context)
        return Alias(context, record.note) if record is not None and record.note else None

    async def agents_name(self, request: A2ARequest, context: str) -> str:
        """The id under which the agent knows what the caller calls `context`."""
        tenant, table = request.tenant, self._table(request)
        if tenant is None or is_marked(tenant, context) or table.known(tenant, CONTEXT, context):
            return context
        own = scoped(tenant, context)
        if table.known(tenant, CONTEXT, own):
            return own
        record, claim, squatter = await table.read(
            tenant, [(tenant, CONTEXT, context), (None, _CLAIM, context), (None, _CLAIM, own)]
        )
        if record is not None and (claim is None or claim.peer == tenant):
            table.remember(tenant, CONTEXT, context, record)
            return context
        if squatter is not None and squatter.peer != tenant:
            raise Malformed(INVALID_PARAMS, "this 'contextId' cannot be used")
        return own

    # Messages

    async def admit(self, request: A2ARequest) -> None:
        """Check and scope the ids in a tenant's message, or raise. Nothing new is recorded."""
        route = request.route
        self._table(request).check_room(request.tenant)
        for task_id in request.other_task_ids(_MAX_REFERENCES):
            await self._of_tenants_task(request, task_id)
        if context := request.message.get("contextId"):
            if (own := await self.agents_name(request, context)) != context:
                request.alias = Alias(own, context)
            request.context_id = own
        elif request.task_id is None:
            request.assigns_context = (
                route.dep.settings.assign_contexts and route not in self._name_own_contexts
            )

    def sends_again(self, request: A2ARequest, agent: Agent, failure: Failure) -> bool:
        """Whether to repeat a refused message with no context id. A2A lets an agent refuse ours."""
        if not request.assigns_context or failure.fault is not Fault.CALLER:
            return False
        if agent in self._take_contexts:
            return False
        request.assigns_context, request.was_resent = False, True
        return True

    async def of_message(self, request: A2ARequest) -> Agent | None:
        """The peer that a message must go to, or None for fresh work."""
        tenant, table = request.tenant, self._table(request)
        references = request.other_task_ids(_MAX_REFERENCES)
        if request.task_id is not None:
            return await self.of_task(request)
        context = request.context_id or request.message.get("contextId") or ""
        if request.route.has_one_peer:
            owner = table.known(tenant, CONTEXT, context)
        elif tenant is None:
            owner = await table.hint(None, CONTEXT, context)
        else:
            owner = await table.owner(tenant, CONTEXT, context)
        agent = self._agent_of(request, owner)
        for task_id in references:
            agent = agent or self._agent_of(request, await table.hint(tenant, TASK, task_id))
        return agent
