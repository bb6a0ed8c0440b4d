import pytest
from llama_index.core.agent.workflow import AgentWorkflow
from llama_index.core.base.response.schema import Response
from llama_index.core.llms import ImageBlock, TextBlock
from llama_index.core.query_engine import CustomQueryEngine
from llama_index.core.tools import FunctionTool, QueryEngineTool
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent

import seawall
from seawall._content.contract import Contract
from seawall.integrations.llama_index import _read, isolate
from tests.support.chat_server import chat_server
from tests.support.more_agents import drive_llama_index, llama_agent
from tests.support.quoting import HOSTILE, QUOTES, quoted
from tests.support.turns import numbered


def where() -> str:
    return seawall.current().dependency


async def test_a_wait_for_a_person_holds_no_slot_and_trips_nothing(walls):
    async def pay(ctx: Context) -> str:
        asking = InputRequiredEvent()
        answer = await ctx.wait_for_event(HumanResponseEvent, waiter_id="w", waiter_event=asking)
        return answer.response + where()

    wall = walls(bank={"tools": ["pay"], "breaker": {"failures": 1}})
    with chat_server(numbered([[("pay", {})]])) as model:
        run = isolate(wall, llama_agent(model, [pay])).run("go")
        async for event in run.stream_events():
            if isinstance(event, InputRequiredEvent):
                assert wall.status()["bank"].in_flight == 0
                run.ctx.send_event(HumanResponseEvent(response="yes, "))
        await run
    assert model.shown == {"call-0-0": "yes, bank"}


async def test_a_workflow_guards_the_agent_that_it_hands_off_to(walls):
    wall = walls(db={"tools": ["where"]})
    turns = [[("handoff", {"to_agent": "second", "reason": "why not"})], [("where", {})]]
    with chat_server(numbered(turns)) as model:
        first = llama_agent(model, [], name="first", description="First")
        second = llama_agent(model, [where], name="second", description="Second")
        await isolate(wall, AgentWorkflow([first, second], root_agent="first")).run("go")
    assert (model.shown["call-1-0"], list(wall.status())) == ("db", ["db"])


async def test_a_query_engine_is_guarded_and_quoted(walls):
    class Index(CustomQueryEngine):
        def custom_query(self, query_str):
            return Response({"a": HOSTILE}[query_str])

    tool = QueryEngineTool.from_defaults(Index(), name="index", description="An index")
    turn = [("index", {"input": "a"}), ("index", {"input": "b"})]
    [[found, failed]] = await drive_llama_index(walls(index={"output": QUOTES}), [tool], [turn])
    assert (found, failed["status"]) == (quoted(HOSTILE, "index"), "failed")


async def test_bad_arguments_trip_nothing_and_a_failure_is_not_returned_directly(walls):
    def search(q: str) -> str:
        raise ConnectionError

    wall = walls(search={"breaker": {"failures": 1}})
    tool = FunctionTool.from_defaults(search, return_direct=True)
    turns = [[("search", {"query": "a"})], [("search", {"q": "a"})]]
    [[mistake], [failed]] = await drive_llama_index(wall, [tool], turns)
    assert ("'q'" in mistake, failed["status"]) == (True, "failed")


def test_it_needs_an_agent(walls):
    with pytest.raises(TypeError, match="expected an agent or an AgentWorkflow, not a list"):
        isolate(walls(), [where])


def test_a_contract_keeps_text_and_images_in_their_order():
    blocks = [ImageBlock(image=b"AA==", image_mimetype="image/png"), TextBlock(text='{"a": 1}')]
    assert _read(blocks, Contract.of({"keep": ["a"], "text": "keep", "files": "keep"})) == blocks
