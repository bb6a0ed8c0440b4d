"""LangChain: three searches meet two slots, and the weather does not wait.

The model is scripted, so this needs no key and no network. It needs the `langchain` extra.
"""

import asyncio
import time

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langsmith import tracing_context

from seawall import Seawall
from seawall.integrations.langchain import Isolate

wall = Seawall({"dependency": {"search": {"tools": ["search_*"], "slots": 2, "wait": "50ms"}}})


def search_web(query: str) -> str:
    """Search the web."""
    time.sleep(0.3)  # The backend is having a bad day.
    return f"results for {query}"


def weather(city: str) -> str:
    """Today's weather."""
    return f"sunny in {city}"


CALLS = [*(("search_web", {"query": q}) for q in "abc"), ("weather", {"city": "Oslo"})]


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **kwargs):
        return self


calls = [{"id": str(n), "name": name, "args": args} for n, (name, args) in enumerate(CALLS)]
model = Scripted(messages=iter([AIMessage("", tool_calls=calls), AIMessage("done")]))
agent = create_agent(model, [search_web, weather], middleware=[Isolate(wall)])

with tracing_context(enabled=False):
    state = asyncio.run(agent.ainvoke({"messages": [("user", "Plan my day")]}))
for message in state["messages"][2:-1]:
    print(message.content)
