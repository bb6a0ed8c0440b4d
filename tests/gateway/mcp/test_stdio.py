"""`seawall mcp`, between the official client and an official stdio server."""

import asyncio
import json
import subprocess
import sys

import pytest
from click.testing import CliRunner
from mcp import Client, StdioServerParameters

from seawall import Seawall
from seawall._cli.main import main
from seawall._gateway.hub.stdio import HubProxy
from seawall._gateway.mcp.stdio import Proxy
from tests.gateway.mcp.test_gateway import status_of
from tests.gateway.mcp.test_wire import rpc
from tests.integrations.mcp.test_client_stdio import is_running
from tests.support.mcp import MODES, Stdio, say_ada, text_of, until

SEAWALL = [sys.executable, "-m", "seawall", "mcp"]
CONFIG = """
[dependency.docs]
skill.big.output.max_bytes = "10KiB"

[dependency.slow]
server = "docs"
tools = "hang"
slots = 1
wait = 0
"""


@pytest.mark.parametrize("mode", MODES)
async def test_walls_cancels_and_a_restart(tmp_path, mode):
    (tmp_path / "seawall.toml").write_text(CONFIG)
    server = Stdio(tmp_path)
    words = [*SEAWALL, "--name", "docs", "--", *server.command]
    start = StdioServerParameters(command=words[0], args=words[1:], cwd=tmp_path, env={"KEY": "k"})
    async with Client(start, mode=mode, elicitation_callback=say_ada) as client:
        assert text_of(await client.call_tool("env", {"name": "KEY"})) == "k"
        assert text_of(await client.call_tool("greet")).startswith("hello Ada")
        assert status_of(await client.call_tool("big", {"size": 20_000})) == "invalid_output"

        hung = asyncio.create_task(client.call_tool("hang"))
        await until(lambda: server.count("start hang"))
        assert status_of(await client.call_tool("hang")) == "busy"
        assert status_of(await client.call_tool("truncate")) == "invalid_output"
        hung.cancel()
        await until(lambda: server.count("stop hang"))
        late = await client.call_tool("wait", meta={"x-budget": {"remaining_s": 0.3}})
        assert status_of(late) == "timeout"
        await until(lambda: server.count("stop wait"))

        assert "may have happened" in text_of(await client.call_tool("die"))
        await until(lambda: server.count("process") == 2)
        assert text_of(await client.call_tool("greet")).startswith("hello Ada")
        pid = int(text_of(await client.call_tool("pid")))
    await until(lambda: not is_running(pid))
    assert server.count("start die") == 1


def test_bad_lines_are_refused_and_piped_requests_are_answered(tmp_path):
    reply = """line.replace('"method":"ping"', '"result":{}')"""
    echo = f"import sys\nfor line in sys.stdin: print({reply}, flush=True)"
    lines = [
        "not json",
        '{"jsonrpc":"2.0","id":1,"method":"ping","params":"' + "x" * 5_000_000 + '"}',
        '{"jsonrpc":"2.0","id":2,"method":"ping"}',
    ]
    command = [*SEAWALL, sys.executable, "-c", echo]
    ran = subprocess.run(
        command, input="\r\n".join(lines), capture_output=True, text=True, cwd=tmp_path
    )
    answers = [json.loads(line) for line in ran.stdout.splitlines()]
    codes = [(answer["id"], answer.get("error", {}).get("code")) for answer in answers]
    assert (ran.returncode, codes) == (0, [(None, -32700), (1, -32600), (2, None)])


def test_a_missing_program_is_a_usage_error(tmp_path):
    ran = subprocess.run(
        [*SEAWALL, "no-such-program"], capture_output=True, text=True, cwd=tmp_path
    )
    assert (ran.returncode, ran.stdout) == (2, "")
    assert "no-such-program: No such file" in ran.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "give the server's command"),
        (["--name", "dcos", "x"], "docs"),
        (["--name", "slow", "x"], "use --name docs"),
        (["--timeout", "soon", "x"], "expected a duration"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, arguments, words):
    (tmp_path / "seawall.toml").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)
    ran = CliRunner().invoke(main, ["mcp", *arguments])
    assert (ran.exit_code, words in ran.output) == (2, True)


async def test_a_fallback_server_joins_the_session_when_it_is_needed(tmp_path):
    main, spare = Stdio(tmp_path, "main"), Stdio(tmp_path, "spare")
    (tmp_path / "walls.toml").write_text(
        f"dependency.spare.command = {json.dumps(spare.command)}\n"
        f"[dependency.mcp]\ncommand = {json.dumps(main.command)}\nfallback = 'spare'\nwait = 0"
    )
    words = [*SEAWALL, "--config", str(tmp_path / "walls.toml"), "--slots", "1"]
    start = StdioServerParameters(command=words[0], args=words[1:])
    async with Client(start, mode="legacy") as client:
        hung = asyncio.create_task(client.call_tool("hang"))
        await until(lambda: main.count("start hang"))
        answer = await client.call_tool("who")
        assert text_of(answer).startswith("spare mcp is busy")
        hung.cancel()


BY_HAND = """
import json, os, signal, sys, time
for line in sys.stdin:
    message = json.loads(line)
    if "method" not in message:
        sent = {"id": 1, "result": {"heard": message}}
    elif message["method"] == "ask":
        sent = {"id": 0, "method": "roots/list"}
    else:
        signal.signal(signal.SIGTERM, lambda *_: print("SIGTERM", file=sys.stderr, flush=True))
        sent = {"method": "notifications/frozen", "params": {"pid": os.getpid()}}
    print(json.dumps({"jsonrpc": "2.0", **sent}), flush=True)
    if "params" in sent:
        time.sleep(60)
"""
#: Seawall, but one that would wait longer for a server to leave than any client waits for it.
PATIENT = """
import runpy, seawall.integrations._mcp_process as child
child._PATIENCE = 600
runpy.run_module("seawall", run_name="__main__")
"""


@pytest.fixture
def by_hand(tmp_path):
    """The process, and a function that sends it a line and returns the next that it writes."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", PATIENT, "mcp", "--timeout=20", sys.executable, "-c", BY_HAND]
    with subprocess.Popen(command, text=True, cwd=tmp_path, **pipes) as process:

        def say(members):
            print('{"jsonrpc":"2.0",' + members + "}", file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield process, say
        process.terminate()


def test_a_refused_line_is_answered_to_whoever_waits_on_it(by_hand):
    _, say = by_hand
    deep = '{"a":' * 70 + "1" + "}" * 70
    assert say(f'"id":2,"method":"ping","params":{deep}')["id"] == 2
    assert say('"method":"ping","params":{"a":1,"a":2},"id":"last"')["id"] == "last"
    assert say(r'"id":"\ud83d","method":"ping"')["id"] is None

    asked = say('"id":1,"method":"ask"')["id"]
    assert say('"id":1,"method":"ping"')["id"] is None
    heard = say(f'"id":"{asked}","result":{deep}')["result"]["heard"]
    assert (heard["id"], "max_nesting" in heard["error"]["message"]) == (0, True)


async def test_a_stuck_server_is_ended_before_the_client_would_kill_us(by_hand):
    process, say = by_hand
    pid = say('"id":1,"method":"freeze"')["params"]["pid"]
    process.stdin.close()
    process.terminate()
    assert (process.stderr.read().split(), process.wait()) == (["SIGTERM"], 0)
    await until(lambda: not is_running(pid))


PLAIN = """
import json, sys
for line in sys.stdin:
    asked = json.loads(line)
    results = {
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
        "tools/list": {"tools": []},
        "tools/call": {"content": [{"type": "text", "text": "x" * 2**21}]},
    }
    if result := results.get(asked.get("method")):
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
"""


@pytest.fixture(params=["one server", "a hub"])
async def front(request):
    """Either kind of `seawall mcp`, and a function that gives its reply to a message."""
    wall = Seawall(
        {
            "dependency": {"docs": {"command": [sys.executable, "-c", PLAIN]}},
            "hub": {"all": {"servers": ["docs"]}},
            "gateway": {"max_buffered": "4MiB"},
        }
    )
    lines = asyncio.Queue()
    if request.param == "a hub":
        proxy = HubProxy(wall._runtime, "all", lines.put)
    else:
        proxy = Proxy(wall._runtime, "docs", (), lines.put)

    async def say(message):
        await proxy.take(json.dumps(message).encode())
        return json.loads(await asyncio.wait_for(lines.get(), 20))

    yield proxy, say
    await proxy.stop()


async def test_a_bad_request_that_starts_like_a_response_is_refused(front):
    _, say = front
    refused = await say({"jsonrpc": "2.0", "id": 7, "trace": 1, "method": "tools/call"})
    assert (refused["id"], refused["error"]["code"]) == (7, -32602)


async def test_an_answer_counts_against_the_memory(front):
    proxy, say = front
    assert proxy.runtime.memory.take(None, 2**21)  # So that no request may outgrow its share.
    assert "max_buffered" in (await say(rpc("tools/call", 1, name="a")))["error"]["message"]


async def test_the_end_of_input_does_not_wait_for_a_listener(front):
    proxy, _ = front
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    await proxy.take(json.dumps(rpc("subscriptions/listen", 1, _meta=meta)).encode())
    await asyncio.wait_for(proxy.finish(600), 20)


async def test_open_requests_are_bounded_in_bytes():
    wall, lines = Seawall({"gateway": {"max_buffered": "8MiB"}}), asyncio.Queue()
    mute = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    proxy = Proxy(wall._runtime, "docs", mute, lines.put)
    try:
        for id in range(20):
            await proxy.take(json.dumps(rpc("tools/call", id, name="a", text="x" * 2**20)).encode())
        refused = json.loads(await asyncio.wait_for(lines.get(), 20))
        assert (refused["id"] > 0, "max_buffered" in refused["error"]["message"]) == (True, True)
    finally:
        await proxy.stop()
    assert wall._runtime.memory.used == 0
