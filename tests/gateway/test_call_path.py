"""A plain call stays short enough to follow, as docs/architecture.md promises."""

import sys
from pathlib import Path

import seawall
from tests.gateway.a2a.support import agent, send, state
from tests.gateway.harness import gateway
from tests.gateway.test_access_log import call_tool
from tests.support.a2a import a2a_peer
from tests.support.mcp import mcp_peer

MOST_FILES = 25
#: The breaker counts each call until it has seen this many succeed.
WINDOW = 20
SOURCE = str(Path(seawall.__file__).parent)


async def files_of_every(call):
    """Those in which each of some calls runs code. Work done once a batch is left out."""
    for _ in range(WINDOW):
        await call()
    each = []
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, _: each[-1].add(frame.f_code.co_filename) if each else None)
    try:
        for _ in range(8):
            each.append(set())
            await call()
    finally:
        sys.setprofile(before)
    return sorted(name.removeprefix(SOURCE) for name in set.intersection(*each) if SOURCE in name)


async def test_a_blocking_send_runs_code_in_few_files():
    async with a2a_peer() as peer, gateway(agent(peer)) as gw:

        async def call():
            assert state(await send(gw)) == "COMPLETED"

        files = await files_of_every(call)
    assert any("_engine" in name for name in files)
    assert len(files) <= MOST_FILES, "\n".join(files)


async def test_a_tool_call_runs_code_in_few_files():
    async with mcp_peer() as peer, gateway({"tools": {"protocol": "mcp", "peers": peer.url}}) as gw:

        async def call():
            assert "tides" in (await call_tool(gw, "/mcp/tools", "echo", text="tides")).text

        files = await files_of_every(call)
    assert any("_engine" in name for name in files)
    assert len(files) <= MOST_FILES, "\n".join(files)
