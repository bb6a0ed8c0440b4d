"""pydantic-ai: three searches meet two slots, and the weather does not wait.

The model is scripted, so this needs no key and no network. It needs the `pydantic-ai` extra.
"""

import asyncio
import time

import pydantic_ai
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from seawall import Seawall
from seawall.integrations.pydantic_ai import Isolate

pydantic_ai.BANNER_ENABLED = False  # The banner checks for updates over the network.

wall = Seawall({"dependency": {"search": {"tools": ["search_*"], "slots": 2, "wait": "50ms"}}})


def search_web(query: str) -> str:
    """Search the web."""
    time.sleep(0.3)  # The backend is having a bad day.
    return f"results for {query}"


def weather(city: str) -> str:
    """Today's weather."""
    return f"sunny in {city}"


CALLS = [*(("search_web", {"query": q}) for q in "abc"), ("weather", {"city": "Oslo"})]


async def scripted(messages, info):
    if len(messages) == 1:
        return ModelResponse([ToolCallPart(name, args) for name, args in CALLS])
    return ModelResponse([TextPart("\n".join(str(part.content) for part in messages[-1].parts))])


model = FunctionModel(scripted)
agent = Agent(model, tools=[search_web, weather], capabilities=[Isolate(wall)])
print(asyncio.run(agent.run("Plan my day")).output)
