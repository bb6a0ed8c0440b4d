import threading

from agent_framework import Content, Message, function_middleware, tool

import seawall
from seawall._content.contract import Contract
from seawall.integrations.agent_framework import _read
from seawall.testing import Faults
from tests.support.chat_server import chat_server
from tests.support.more_agents import drive_agent_framework, framework_agent
from tests.support.turns import numbered, parsed


async def test_an_approval_comes_first_and_the_approved_call_is_guarded(walls):
    @tool(approval_mode="always_require")
    def pay() -> str:
        return seawall.current().dependency

    wall = walls(bank={"tools": ["pay"]})
    with chat_server(numbered([[("pay", {})]])) as model:
        agent = framework_agent(wall, model, [pay])
        session = agent.create_session()
        [request] = (await agent.run("go", session=session)).user_input_requests
        assert not any(wall.status()["bank"].outcomes.values())
        approval = Message("user", [request.to_function_approval_response(True)])
        await agent.run(approval, session=session)
    assert model.shown == {"call-0-0": "bank"}


async def test_later_middleware_denies_before_the_wall_and_may_recover(walls):
    def search(q: str) -> str:
        raise ConnectionError

    @function_middleware
    async def policy(context, call_next):
        try:
            if context.arguments["q"] == "forbidden":
                context.result = "denied"
            else:
                await call_next()
        except ConnectionError:
            context.result = "recovered"

    wall = walls(search={"breaker": {"failures": 1}})
    with chat_server(numbered([[("search", {"q": q})] for q in ("forbidden", "a", "b")])) as model:
        await framework_agent(wall, model, [search], [policy]).run("go")
    denied, recovered, refused = map(parsed, model.shown.values())
    assert (denied, recovered, refused["status"]) == ("denied", "recovered", "circuit_open")


async def test_refusals_use_up_none_of_a_tools_limits_and_it_is_unchanged_elsewhere(walls):
    @tool(max_invocations=3, max_invocation_exceptions=1)
    def where() -> str:
        return threading.current_thread().name

    wall, turn = walls(where={}), [("where", {})]
    Faults(wall).fence("where")
    results = await drive_agent_framework(wall, [where], [turn] * 4)
    assert [result["executed"] for [result] in results] == ["no"] * 4
    assert await drive_agent_framework(walls(), [where], [turn]) == [["seawall-where"]]
    [[alone]] = await drive_agent_framework(None, [where], [turn])
    assert (alone.startswith("asyncio"), where()) == (True, threading.current_thread().name)


def test_a_contract_keeps_text_and_images_in_their_order():
    items = [Content.from_uri("data:image/png;base64,AA==", media_type="image/png")]
    items.append(Content.from_text('{"a": 1}'))
    assert _read(items, Contract.of({"keep": ["a"], "text": "keep", "files": "keep"})) == items
