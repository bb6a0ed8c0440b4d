"""OpenAI Agents SDK: three searches meet two slots, and the weather does not wait.

The model is scripted, so this needs no key and no network. It needs the `openai-agents` extra.
"""

import asyncio
import time

from agents import Agent, RunConfig, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

from seawall import Seawall
from seawall.integrations.openai_agents import isolate

wall = Seawall({"dependency": {"search": {"tools": ["search_*"], "slots": 2, "wait": "50ms"}}})


def search_web(query: str) -> str:
    """Search the web."""
    time.sleep(0.3)  # The backend is having a bad day.
    return f"results for {query}"


def weather(city: str) -> str:
    """Today's weather."""
    return f"sunny in {city}"


CALLS = [*(("search_web", {"query": q}) for q in "abc"), ("weather", {"city": "Oslo"})]
calls = [function_call(name, args, call_id=str(n)) for n, (name, args) in enumerate(CALLS)]
model = ScriptedModel([calls, [assistant_message("done")]])
tools = [function_tool(search_web), function_tool(weather)]
agent = isolate(wall, Agent("planner", model=model, tools=tools))

result = asyncio.run(Runner.run(agent, "Plan my day", run_config=RunConfig(tracing_disabled=True)))
for item in result.new_items:
    if item.type == "tool_call_output_item":
        print(item.output)
