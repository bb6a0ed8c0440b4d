"""Delegate to an A2A agent behind walls. The agent runs here too, on a free loopback port."""

import asyncio
import socket

import uvicorn
from a2a.helpers import new_data_part, new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import (
    AgentCapabilities,
    AgentCard,
    AgentInterface,
    AgentSkill,
    Role,
    SendMessageRequest,
)
from pydantic import BaseModel
from starlette.applications import Starlette

from seawall import Seawall
from seawall.integrations.a2a import A2AClient


class Offer(BaseModel):
    hotel: str
    nights: int


async def delegate(wall: Seawall) -> None:
    hotels = A2AClient(wall, "hotels")

    # As with the SDK's own client.
    request = SendMessageRequest(message=new_text_message("Lisbon", role=Role.ROLE_USER))
    async for event in hotels.send_message(request):
        print(event.WhichOneof("payload"))

    # Or wait for the result, checked against a contract.
    reply = await hotels.options(output=Offer).call("Lisbon")
    print(reply.data)

    # Or get an Outcome. This task outruns the budget, so it is cancelled on the agent.
    with wall.budget(seconds=1):
        outcome = await hotels.attempt("Atlantis")
    print(outcome.for_model())


class Hotels(AgentExecutor):
    async def execute(self, context, event_queue):
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        if context.get_user_input() == "Atlantis":
            await asyncio.sleep(3600)
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        await updater.add_artifact([new_data_part({"hotel": "Casa do Rio", "nights": 3})])
        await updater.complete()

    async def cancel(self, context, event_queue):
        print("the agent stopped its task")
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def hotels_agent(url: str) -> Starlette:
    card = AgentCard(
        name="hotels",
        description="Finds hotels.",
        version="1",
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
        ],
        capabilities=AgentCapabilities(streaming=True),
        default_input_modes=["text/plain"],
        default_output_modes=["application/json"],
        skills=[AgentSkill(id="search", name="search", description="By city.", tags=["hotels"])],
    )
    handler = DefaultRequestHandler(Hotels(), InMemoryTaskStore(), card)
    return Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])


async def main() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    server = uvicorn.Server(uvicorn.Config(hotels_agent(url), log_level="warning"))
    serving = asyncio.create_task(server.serve([listener]))
    hotels = {"protocol": "a2a", "peers": [url], "slots": 8, "idempotent": True}
    async with Seawall({"dependency": {"hotels": hotels}}) as wall:
        await delegate(wall)
    server.should_exit = True
    await serving


if __name__ == "__main__":
    asyncio.run(main())
