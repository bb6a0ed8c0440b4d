"""An A2A agent with tenants, caps and budgets: python examples/serve_a2a.py [PORT]"""

import sys
from pathlib import Path

import uvicorn
from a2a.helpers import new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from starlette.applications import Starlette

import seawall
from seawall.integrations.a2a import A2AHandler


class Greeter(AgentExecutor):
    async def execute(self, context, event_queue):
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        call = seawall.current()
        words = f"Hello {call.tenant}, I had {call.remaining:.0f} s for this."
        await updater.add_artifact([new_text_part(words)])
        await updater.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


port = int(sys.argv[1]) if len(sys.argv) > 1 else 9001
url = f"http://127.0.0.1:{port}"
card = AgentCard(
    name="Greeter",
    description="Greets each tenant by name.",
    version="1",
    supported_interfaces=[
        AgentInterface(url=f"{url}/", protocol_binding="JSONRPC", protocol_version="1.0"),
        AgentInterface(url=f"{url}/rest", protocol_binding="HTTP+JSON", protocol_version="1.0"),
    ],
    capabilities=AgentCapabilities(streaming=True),
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
    skills=[AgentSkill(id="greet", name="Greet", description="Says hello.", tags=["demo"])],
)

wall = seawall.Seawall.load(Path(__file__).with_name("serve.toml"))
handler = A2AHandler(wall, "greeter", Greeter(), InMemoryTaskStore(), card)
routes = [
    *create_agent_card_routes(card),
    *create_jsonrpc_routes(handler, "/"),
    *create_rest_routes(handler, path_prefix="/rest"),
]
app = handler.protect(Starlette(routes=routes))

if __name__ == "__main__":
    uvicorn.run(app, port=port, proxy_headers=False)
