"""Stdio servers behind HTTP: who shares a process, how many there are, and when each ends."""

import asyncio
import gc
import json
import logging
import signal
import sys
from types import SimpleNamespace

import httpx
import psutil
import pytest
from mcp import Client

from seawall._gateway.hub import connection
from seawall._gateway.hub.clients import Client as HubClient
from seawall._gateway.mcp import restarts
from seawall._gateway.mcp.child import MAX_LINES
from tests.gateway.harness import NO_ROOTS
from tests.gateway.hub.support import TENANTS, Session, Small, hub, is_running
from tests.support.mcp import MODERN, text_of
from tests.support.waiting import soon


@pytest.fixture
def small(tmp_path):
    return Small(tmp_path)


@pytest.mark.parametrize(
    ("sharing", "capabilities", "processes"),
    [
        ("auto", {}, 2),
        ("auto", {"roots": {}}, 3),
        ("session", {}, 3),
        ("tenant", {"roots": {}}, 2),
        ("all", {}, 1),
    ],
)
async def test_tenants_share_a_process_only_if_config_says_so(
    small, sharing, capabilities, processes
):
    async with hub({"s": small.settings(sharing=sharing)}, TENANTS) as gw:
        assert not small.started
        sessions = [await Session(gw, tenant).begin(**capabilities) for tenant in "aab"]
        pids = [await session.text("s__pid") for session in sessions]
        assert len(set(pids)) == len(small.started) == processes
        assert (pids[2] in pids[:2]) == (sharing == "all")
    assert not small.running


async def test_a_command_is_served_at_its_own_route_with_its_own_environment(small, monkeypatch):
    monkeypatch.setenv("ANOTHERS_KEY", "secret")
    async with hub({"s": small.settings(env={"OWN_KEY": "mine"})}) as gw:
        session = await Session(gw, path="/mcp/s").begin()
        assert "env" in await session.tools()
        assert await session.text("env", name="OWN_KEY") == "mine"
        assert await session.text("env", name="ANOTHERS_KEY") == "unset"


async def test_a_server_that_ignores_discovery_is_reached_by_a_client_of_2026(tmp_path):
    deaf = Small(tmp_path, mode="deaf")
    async with hub({"s": deaf.settings()}) as gw, Client(gw.team, mode=MODERN) as client:
        assert text_of(await client.call_tool("s__pid")) in deaf.running


async def test_processes_are_bounded_and_each_tenant_has_a_share(small):
    async with hub({"s": small.settings(sharing="session", max_processes=2)}, TENANTS) as gw:
        busy, second, other = [await Session(gw, tenant).begin() for tenant in "aab"]
        await busy.text("s__pid")
        hanging = asyncio.create_task(busy.call("s__hang"))
        await soon(lambda: gw.status("s").in_flight)
        refused = (await second.call("s__pid"))["_meta"]
        assert (refused["seawall_status"], refused["seawall_scope"]) == ("busy", "tenant")
        idle = await other.text("s__pid")
        await (await Session(gw, "c").begin()).text("s__pid")
        assert len(small.running) == 2
        assert idle not in small.running
        hanging.cancel()


async def test_a_process_ends_with_its_session_or_when_idle_and_starts_on_demand(small):
    async with hub({"s": small.settings(sharing="session", stop_after=0.2)}) as gw:
        session = await Session(gw).begin()
        tools = await session.tools()
        await soon(lambda: not small.running)
        assert await session.tools() == tools
        assert len(small.started) == 1
        assert await session.text("s__pid") == small.started[1]
    async with hub({"s": small.settings(sharing="session")}) as gw:
        session = await Session(gw).begin()
        await gw.http.delete(session.path, headers=session.headers)
        await soon(lambda: not small.running)


async def test_a_crash_loop_backs_off(small, monkeypatch):
    monkeypatch.setattr(restarts, "FIRST_PAUSE", 30.0)
    async with hub({"s": small.settings(breaker=False)}) as gw:
        session = await Session(gw).begin()
        await session.call("s__die")
        for _ in range(5):
            assert int((await session.call("s__pid"))["_meta"]["retry_after_ms"]) > 1000
        assert len(small.started) == 1


async def test_a_shared_process_may_not_ask_when_two_clients_are_calling(small):
    async with hub({"s": small.settings(sharing="tenant")}) as gw:
        first, second = [await Session(gw).begin(elicitation={}) for _ in range(2)]
        hanging = asyncio.create_task(first.call("s__hang"))
        await soon(lambda: gw.status("s").in_flight)
        assert "cannot tell which client" in await second.text("s__ask")
        hanging.cancel()


async def test_a_question_outlasts_the_other_call_during_which_it_came(small):
    async with hub({"s": small.settings()}) as gw:
        session = await Session(gw).begin(elicitation={})
        await session.text("s__pid")
        asking = asyncio.create_task(session.text("s__hang", then="ask"))
        await soon(lambda: gw.status("s").in_flight)
        other = await session.post("tools/call", name="s__pid")
        (line,) = [line for line in other.text.splitlines() if "elicitation/create" in line]
        answer = {"id": json.loads(line[6:])["id"], "result": {"action": "decline"}}
        await session.send({"jsonrpc": "2.0"} | answer)
        assert "decline" in await asyncio.wait_for(asking, 30)


async def test_stderr_goes_to_the_log_as_text_and_its_excess_is_dropped(small, caplog):
    caplog.set_level(logging.INFO, "seawall")
    async with hub({"s": small.settings()}) as gw:
        assert await (await Session(gw).begin()).text("s__shout") == "shout"
        await soon(lambda: "the rest are dropped" in caplog.text)
    assert "s (stderr): \\u001b[31mfirst" in caplog.text
    assert caplog.text.count("(stderr): more") <= 3 * MAX_LINES


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
async def test_nothing_outlives_the_gateway(small, tmp_path, number):
    program, *args = small.command
    entry = {"command": "sh", "args": ["-c", '"$0" "$@"; sleep 600', program, *args]}
    (file := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
    flags = ["--mcp-config", str(file), "--listen", "127.0.0.1:0", "--admin", "off"]
    command = [sys.executable, "-m", "seawall", "gateway", *flags]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        url = (await process.stdout.readline()).split()[-1].decode()
        async with httpx.AsyncClient(base_url=url, verify=NO_ROOTS, timeout=60) as http:
            session = await Session(SimpleNamespace(http=http), path="/mcp/all").begin()
            detached = int(await session.text("s__detach"))
        tree = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        assert detached in tree
    finally:
        process.send_signal(number)
        await process.wait()
    await soon(lambda: not any(map(is_running, tree)))


async def test_abandoned_sessions_and_crashes_leave_nothing_behind(small, monkeypatch):
    def held():
        gc.collect()
        kept = sum(isinstance(each, HubClient | connection.Connection) for each in gc.get_objects())
        return kept, len(me.children(recursive=True)), me.num_fds(), len(asyncio.all_tasks())

    monkeypatch.setattr(restarts, "FIRST_PAUSE", 0.0)
    me, settings = psutil.Process(), {"breaker": False, "loop_guard": False, "stop_after": 0.3}
    async with hub({"s": small.settings(**settings)}) as gw:
        await gw.http.get("/")
        before = held()
        for number in range(100):
            session = await Session(gw).begin(sampling={})
            if number % 10 == 0:
                await session.call("s__die")
        async with asyncio.timeout(30):
            while any(now > then for now, then in zip(held(), before, strict=True)):
                await asyncio.sleep(0.3)
        assert len(small.started) >= 10
