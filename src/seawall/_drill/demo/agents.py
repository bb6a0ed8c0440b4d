"""The demo's agents: the official SDK and nothing of Seawall's."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from a2a.helpers import new_data_part, new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from starlette.applications import Starlette

from seawall._drill.demo.loopback import serve

_ANSWERS: dict[str, dict[str, Any]] = {
    "flights": {"flight": "TP 202", "usd": 412},
    "hotels": {"hotel": "Casa do Rio", "eur": 285},
    "fx": {"rate": 0.92},
}
#: Each task takes its agent's usual time multiplied by the next of these.
_SPREAD = (1.0, 0.9, 1.1, 0.95, 1.05, 0.85, 1.15)


class Agent(AgentExecutor):
    """Works for about `seconds`, and counts its own running tasks."""

    def __init__(self, name: str, seconds: float) -> None:
        self.name = name
        self.seconds = seconds
        self.url = ""
        self.running = self.most_running = self.cancelled = 0
        self._spread = itertools.cycle(_SPREAD)

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message is not None
        task = new_task_from_user_message(context.message)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await event_queue.enqueue_event(task)
            await asyncio.sleep(self.seconds * next(self._spread))
        finally:
            self.running -= 1
        await updater.add_artifact([new_data_part(_ANSWERS[self.name])])
        await updater.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        self.cancelled += 1
        await TaskUpdater(event_queue, context.task_id or "", context.context_id or "").cancel()

    def _card(self, url: str) -> AgentCard:
        about = f"Looks up {self.name}."
        interface = AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
        return AgentCard(
            name=self.name,
            description=about,
            version="1",
            supported_interfaces=[interface],
            capabilities=AgentCapabilities(streaming=True),
            default_input_modes=["application/json"],
            default_output_modes=["application/json"],
            skills=[AgentSkill(id=self.name, name=self.name, description=about, tags=["travel"])],
        )

    @asynccontextmanager
    async def served(self) -> AsyncIterator["Agent"]:
        handlers: list[DefaultRequestHandler] = []

        def make_app(url: str) -> Starlette:
            card = self._card(url)
            handlers.append(DefaultRequestHandler(self, InMemoryTaskStore(), card))
            routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handlers[0], "/")]
            return Starlette(routes=routes)

        async with serve(make_app, timeout_keep_alive=60) as self.url:
            try:
                yield self
            finally:
                await handlers[0].aclose()
