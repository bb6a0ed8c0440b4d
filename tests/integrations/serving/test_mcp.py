"""`MCPGuard` on the official server, with the official client and with Seawall's."""

import asyncio
import json
import re
import threading
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.streamable_http import EventStore
from mcp.shared.exceptions import MCPError
from mcp.types import Completion, InputRequiredResult, PromptReference

import seawall
from seawall import Seawall
from seawall._drill.demo.loopback import serve
from seawall.integrations.mcp import MCPClient, MCPGuard
from tests.conformance.clock import skip
from tests.gateway.harness import NO_ROOTS
from tests.gateway.harness import eventually as until
from tests.gateway.mcp.ways import skipping_time
from tests.integrations.serving.tenants import IDENTITY, credentials
from tests.support.mcp import Name, say_ada

TENANTS = {"identity": IDENTITY}
OLD, NEW = "2025-11-25", "2026-07-28"
each_revision = pytest.mark.parametrize("mode", ["legacy", NEW])


def tools(wall):
    guard = MCPGuard(wall, "self")
    server = MCPServer("served", middleware=[guard], log_level="CRITICAL")
    own = SimpleNamespace(wall=wall, guard=guard, server=server, runs=Counter())
    own.thread_may_end = threading.Event()
    own.in_flight = lambda name="self": wall.status()[name].in_flight

    async def forever(name):
        own.runs[name] += 1
        try:
            await asyncio.Event().wait()
        finally:
            own.runs[f"{name} stopped"] += 1

    @server.tool()
    async def who(note: str = "") -> str:
        own.runs["who"] += 1
        return f"{seawall.current().tenant} {own.runs['who']}"

    @server.tool()
    async def hang() -> str:
        return await forever("hang")

    @server.tool()
    async def nested() -> str:
        return await wall["db"].call(forever, "child")

    @server.tool()
    def block() -> str:
        own.thread_may_end.wait(60)
        return "late"

    @server.tool()
    async def crash() -> str:
        raise RuntimeError("MARKER")

    @server.tool()
    async def object_to() -> str:
        raise ToolError("try a smaller number")

    @server.tool()
    async def two_rounds(ctx: Context) -> str | InputRequiredResult:
        return ctx.request_state or InputRequiredResult(request_state="begun")

    @server.tool()
    async def greet(ctx: Context, then_hang: bool = False) -> str:
        name = (await ctx.elicit("Who?", Name)).data.name
        return await forever("greet") if then_hang else name

    @server.resource("note://one")
    def note() -> str:
        return "a note"

    return own


@asynccontextmanager
async def served(root=None, others=None, *, protect=True, app=None, **settings):
    wall = Seawall({"dependency": {"self": settings, **(others or {})}, **(root or {})})
    own = tools(wall)
    inner = own.server.streamable_http_app(**app or {})
    outer = own.guard.protect(inner) if protect else inner
    async with own.server.session_manager.run(), serve(lambda _: outer, interface="asgi3") as url:
        own.url = f"{url}/mcp"
        try:
            yield own
        finally:
            own.thread_may_end.set()
    await wall.aclose(0)


def http_as(tenant):
    headers = credentials(tenant) | {"accept": "application/json, text/event-stream"}
    return httpx2.AsyncClient(headers=headers, verify=NO_ROOTS, timeout=60, trust_env=False)


@asynccontextmanager
async def official(own, tenant=None, mode=NEW, **options):
    async with (
        http_as(tenant) as http,
        Client(streamable_http_client(own.url, http_client=http), mode=mode, **options) as client,
    ):
        yield client


@asynccontextmanager
async def walled(own, tenant=None):
    settings = {"protocol": "mcp", "peers": own.url, "headers": credentials(tenant), "retry": False}
    async with Seawall({"dependency": {"tools": settings}}) as wall:
        yield MCPClient(wall, "tools")


def text(result):
    return result.content[0].text


@skipping_time
async def test_the_time_that_a_user_takes_to_answer_is_not_the_handlers():
    async def think(context, params):
        await skip(seconds)
        return await say_ada(context, params)

    async with (
        served(timeout=5, input_timeout=30) as own,
        official(own, mode="legacy", elicitation_callback=think) as client,
    ):
        seconds = 20
        assert text(await client.call_tool("greet")) == "Ada"
        hung = asyncio.create_task(client.call_tool("greet", {"then_hang": True}))
        await until(lambda: own.runs["greet"])
        await skip(6)
        assert (await hung).meta["seawall_status"] == "timeout"
        seconds = 31
        assert (await client.call_tool("greet")).meta["seawall_status"] == "timeout"


@each_revision
async def test_lists_of_tools_hold_in_the_server_itself(mode):
    async with served(TENANTS, tenant={"acme": {"deny_tools": "who"}}) as own:
        for tenant, may in (("acme", False), ("bolt", True)):
            async with official(own, tenant, mode) as client:
                assert ("who" in {tool.name for tool in (await client.list_tools()).tools}) == may
                assert (await client.call_tool("who")).is_error != may
        assert own.runs["who"] == 1


def test_a_rule_that_only_the_gateway_enforces_is_refused():
    with pytest.raises(ValueError, match="allow_tenants"):
        MCPGuard(Seawall({"dependency": {"self": {"allow_tenants": "acme"}}} | TENANTS), "self")


@each_revision
async def test_a_full_server_refuses_work_but_still_lists_and_cancels(mode):
    async with served(slots=1, queue=0) as own, official(own, mode=mode) as client:
        running = asyncio.create_task(client.call_tool("hang"))
        await until(lambda: own.runs["hang"])
        refused = await client.call_tool("who")
        assert (refused.is_error, refused.meta["seawall_status"]) == (True, "busy")
        with pytest.raises(MCPError) as error:
            await client.read_resource("note://one")
        assert error.value.data["seawall_status"] == "busy"
        async with walled(own) as seawalls:
            out = await seawalls.attempt_tool("who")
        assert (out.status, out.executed) == ("busy", "no")
        assert (await client.list_tools()).tools

        running.cancel()
        await until(lambda: own.runs["hang stopped"] and not own.in_flight())
        assert text(await client.call_tool("who")) == "None 1"
        assert (await client.read_resource("note://one")).contents[0].text == "a note"


@each_revision
@pytest.mark.parametrize(("tool", "run"), [("hang", "hang"), ("nested", "child")])
async def test_a_tool_and_its_children_stop_at_the_deadline(mode, tool, run):
    async with served() as own, official(own, mode=mode) as client:
        result = await client.call_tool(tool, meta={"x-budget": {"remaining_s": 1}})
        assert (result.meta["seawall_status"], result.meta["seawall_scope"]) == ("timeout", "call")
        await until(lambda: own.runs[f"{run} stopped"] and not own.in_flight())


async def test_a_sync_tool_is_answered_for_on_time_and_counted_until_its_thread_ends():
    async with served({"serve": {"budget": {"seconds": 1}}}) as own, official(own) as client:
        result = await client.call_tool("block", meta={"x-budget": {"remaining_s": 1e6}})
        assert result.meta["seawall_status"] == "timeout"
        assert own.in_flight() == 1
        own.thread_may_end.set()
        await until(lambda: not own.in_flight())


async def test_a_caller_can_lower_its_priority_but_not_raise_it():
    async with served(slots=1, wait=60) as own, official(own) as client:
        holder = asyncio.create_task(client.call_tool("hang"))
        await until(own.in_flight)
        calls = []
        for priority in ("low", "normal", "high"):
            meta = {"x-budget": {"priority": priority}}
            calls.append(asyncio.create_task(client.call_tool("who", meta=meta)))
            await until(lambda: own.wall.status()["self"].waiting == len(calls))
        holder.cancel()
        assert [text(await call) for call in calls] == ["None 3", "None 1", "None 2"]


async def test_a_spent_or_malformed_budget_runs_nothing():
    async with served() as own, official(own) as client:
        with pytest.raises(MCPError, match="must be an object"):
            await client.call_tool("who", meta={"x-budget": 3})
        spent = await client.call_tool("who", meta={"x-budget": {"remaining_s": -1}})
        assert (spent.meta["seawall_status"], own.runs["who"]) == ("budget_exhausted", 0)


async def test_slow_tools_can_have_a_wall_of_their_own():
    slow = {"slow": {"server": "self", "tools": "hang", "slots": 1, "queue": 0}}
    async with served(others=slow) as own, official(own) as client:
        running = asyncio.create_task(client.call_tool("hang"))
        await until(lambda: own.in_flight("slow"))
        assert (await client.call_tool("hang")).meta["seawall_status"] == "busy"
        assert not (await client.call_tool("who")).is_error
        running.cancel()


async def test_a_long_name_finds_its_wall_as_it_does_in_a_client():
    wall = Seawall({"dependency": {"self": {}, "long": {"server": "self", "tools": "x*"}}})
    request = SimpleNamespace(method="tools/call", params={"name": "x" * 255})
    assert MCPGuard(wall, "self")._call(request, None, None).dep.name == "long"


async def test_a_tools_errors_pass_unchanged_and_never_shut_the_server():
    async with served() as own, official(own) as client:
        for _ in range(7):
            assert text(await client.call_tool("crash")) == "Error executing tool crash"
            assert "try a smaller number" in text(await client.call_tool("object_to"))
            with pytest.raises(MCPError, match=r"(?i)unknown resource"):
                await client.read_resource("note://none")
        assert not (await client.call_tool("who")).is_error


@each_revision
async def test_tenants_have_their_own_caps_and_keys(mode):
    key = {"x-idempotency-key": "order-17"}
    async with (
        served(TENANTS, per_tenant={"slots": 1}) as own,
        official(own, "acme", mode) as acme,
        official(own, "bolt", mode) as bolt,
    ):
        answers = [text(await client.call_tool("who", meta=key)) for client in (acme, acme, bolt)]
        assert answers == ["acme 1", "acme 1", "bolt 2"]
        with pytest.raises(MCPError, match="other arguments"):
            await acme.call_tool("who", {"note": "another"}, meta=key)
        running = asyncio.create_task(acme.call_tool("hang"))
        await until(lambda: own.runs["hang"])
        assert (await acme.call_tool("who")).meta["seawall_scope"] == "tenant"
        async with walled(own, "bolt") as seawalls:
            assert text(await seawalls.call_tool("who")) == "bolt 3"
        running.cancel()


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


async def begin(http, own):
    info = {"name": "test", "version": "1"}
    hello = rpc("initialize", protocolVersion=OLD, capabilities={}, clientInfo=info)
    response = await http.post(own.url, json=hello)
    session = {"mcp-session-id": response.headers["mcp-session-id"], "mcp-protocol-version": OLD}
    ready = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    await http.post(own.url, json=ready, headers=session)
    return session


class Events(EventStore):
    def __init__(self):
        self.stored, self.replays = 0, asyncio.Queue()

    async def store_event(self, stream_id, message):
        self.stored += 1
        return f"e{self.stored}"

    async def replay_events_after(self, last_event_id, send_callback):
        self.replays.put_nowait(last_event_id)


async def test_a_session_and_its_events_belong_to_one_tenant():
    events = Events()
    async with (
        served(TENANTS, app={"event_store": events}) as own,
        http_as("acme") as acme,
        http_as("bolt") as bolt,
        http_as(None) as stranger,
    ):
        session, call = await begin(acme, own), rpc("tools/call", name="who")
        bare = session | {"mcp-session-id": session["mcp-session-id"].partition(".")[0]}
        for headers in (session, bare):
            for method in ("POST", "GET", "DELETE"):
                answer = await bolt.request(method, own.url, json=call, headers=headers)
                assert answer.status_code == 404
        assert (await stranger.post(own.url, json=call, headers=session)).status_code == 401
        answer = await acme.post(own.url, json=call, headers=session)
        assert "acme 1" in answer.text

        last = {"last-event-id": re.search(r"id: (\S+)", answer.text)[1]}
        assert (await bolt.get(own.url, headers=await begin(bolt, own) | last)).status_code == 404
        async with acme.stream("GET", own.url, headers=session | last):
            assert await events.replays.get() == last["last-event-id"].partition(".")[0]
        assert events.replays.empty()


async def test_only_its_own_tenant_continues_a_call_that_asked_for_input():
    meta = {
        "io.modelcontextprotocol/protocolVersion": NEW,
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    headers = {"mcp-protocol-version": NEW, "mcp-method": "tools/call", "mcp-name": "two_rounds"}

    async def call(tenant, **state):
        body = rpc("tools/call", name="two_rounds", _meta=meta, **state)
        async with http_as(tenant) as http:
            answer = await http.post(own.url, json=body, headers=headers)
        return json.loads(answer.text.rpartition("data: ")[2])

    async with served(TENANTS) as own:
        state = (await call("acme"))["result"]["requestState"]
        assert "requestState" in (await call("bolt", requestState=state))["error"]["message"]
        assert (await call("acme", requestState=state))["result"]["content"][0]["text"] == "begun"


async def test_an_app_that_is_not_protected_serves_nobody():
    async with served(TENANTS, protect=False) as own, official(own, "acme") as client:
        with pytest.raises(MCPError, match="protect"):
            await client.call_tool("who")


async def test_without_http_the_caller_is_the_anonymous_tenant():
    own = tools(Seawall({"identity": IDENTITY | {"anonymous": "local"}}))
    async with Client(own.server) as client:
        assert text(await client.call_tool("who")) == "local 1"


async def test_a_keys_result_is_sent_in_the_revision_of_each_request():
    key = {"x-idempotency-key": "order-17"}
    async with served() as own, official(own, mode="legacy") as old, official(own) as new:
        for client in (old, new, old):
            assert text(await client.call_tool("who", meta=key)) == "None 1"


async def test_the_calls_of_a_handler_that_takes_no_slot_are_the_tenants():
    async def tenant():
        return seawall.current().tenant

    async with served(TENANTS) as own, official(own, "acme") as acme:

        @own.server.completion()
        async def complete(ref, argument, context):
            return Completion(values=[await own.wall["db"].call(tenant)])

        result = await acme.complete(PromptReference(name="any"), {"name": "a", "value": ""})
    assert result.completion.values == ["acme"]


async def test_a_task_that_an_extension_hands_out_belongs_to_its_tenant(monkeypatch):
    monkeypatch.setattr("seawall._services.ownership.table.MAX_BYTES", 1000)
    task = {"taskId": "t1", "status": "working"}
    results = {
        "tools/call": task | {"resultType": "task"},
        "tasks/get": task,
        "tasks/cancel": {},
        "tasks/list": {"tasks": [task]},
        "subscriptions/listen": {},
    }

    async def extension(ctx, call_next):
        return results[ctx.method]

    async def ask(tenant, method, meta=(), **params):
        headers = {"mcp-protocol-version": NEW, "mcp-method": method}
        headers |= {"mcp-name": params["name"]} if "name" in params else {}
        meta = dict(meta) | {
            "io.modelcontextprotocol/protocolVersion": NEW,
            "io.modelcontextprotocol/clientCapabilities": {},
        }
        async with http_as(tenant) as http:
            answer = await http.post(
                own.url, json=rpc(method, _meta=meta, **params), headers=headers
            )
        return json.loads(answer.text.rpartition("data: ")[2])

    async with served(TENANTS) as own:
        own.server.middleware.append(extension)
        assert (await ask("acme", "tools/call", name="who"))["result"]["taskId"] == "t1"
        assert (await ask("acme", "tasks/get", taskId="t1"))["result"]["status"] == "working"
        assert (await ask("acme", "tasks/list"))["result"]["tasks"] == [task]
        assert (await ask("bolt", "tasks/list"))["result"]["tasks"] == []
        for method, params in [
            ("tasks/get", {"taskId": "t1"}),
            ("tasks/cancel", {"task_id": "t1"}),
            ("subscriptions/listen", {"notifications": {"taskIds": ["t1"]}}),
        ]:
            assert (await ask("bolt", method, **params))["error"]["message"] == "no such task"
        related = {"io.modelcontextprotocol/related-task": {"taskId": "t1"}}
        assert "result" in await ask("acme", "tools/call", related, name="who")
        assert "error" in await ask("bolt", "tools/call", related, name="who")
        for n in range(2, 6):
            results["tools/call"]["taskId"] = f"t{n}"
            await ask("acme", "tools/call", name="who")
        forgotten = await ask("acme", "tasks/get", taskId="t1")
        assert "over its share" in json.dumps(forgotten["error"])
