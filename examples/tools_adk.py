"""Google ADK: three searches meet two slots, and the weather does not wait.

The model is scripted, so this needs no key and no network. It needs the `adk` extra.
"""

import asyncio
import time

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai.types import Content, GenerateContentResponseUsageMetadata, Part

from seawall import Seawall
from seawall.integrations.adk import Isolate

wall = Seawall({"dependency": {"search": {"tools": ["search_*"], "slots": 2, "wait": "50ms"}}})


def search_web(query: str) -> str:
    """Search the web."""
    time.sleep(0.3)  # The backend is having a bad day.
    return f"results for {query}"


def weather(city: str) -> str:
    """Today's weather."""
    return f"sunny in {city}"


CALLS = [*(("search_web", {"query": q}) for q in "abc"), ("weather", {"city": "Oslo"})]


class Scripted(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        calls = [Part.from_function_call(name=name, args=args) for name, args in CALLS]
        parts = calls if len(llm_request.contents) == 1 else [Part(text="done")]
        usage = GenerateContentResponseUsageMetadata(prompt_token_count=0)
        yield LlmResponse(content=Content(role="model", parts=parts), usage_metadata=usage)


agent = LlmAgent(name="planner", model=Scripted(model="scripted"), tools=[search_web, weather])
app = App(name="planner", root_agent=agent, plugins=[Isolate(wall)])

for event in asyncio.run(InMemoryRunner(app=app).run_debug("Plan my day", quiet=True)):
    for answer in event.get_function_responses():
        print(answer.response)
