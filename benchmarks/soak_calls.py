"""The calls that `soak.py` makes. Each method makes one, and returns whether it succeeded."""

import asyncio
import contextlib
import itertools
import json
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import aiohttp
import httpx
from a2a.types import SendMessageRequest
from a2a.utils.errors import A2AError
from google.protobuf.json_format import ParseDict

import seawall
from seawall.integrations.a2a import A2AClient
from seawall.integrations.http import client
from seawall.integrations.mcp import MCPClient

#: What a fault may reach a caller as. Any other exception is a breach.
EXPECTED = (
    seawall.SeawallError,
    seawall.Transient,
    seawall.RateLimited,
    ValueError,
    A2AError,
    httpx.HTTPError,
)
serial = itertools.count()


def seconds_for(do):
    """How long a local function takes, unless it is to fail."""
    if do in ("500", "reset"):
        raise seawall.Transient("as asked")
    if do == "429":
        raise seawall.RateLimited(retry_after=0.2)
    if do in ("fail", "garbage"):
        raise ValueError("as asked")
    return {"slow": 0.3, "hang": 1.5, "hold": 3.0}.get(do, 0.002)


async def work(do):
    await asyncio.sleep(seconds_for(do))


def blocking_work(do):
    time.sleep(seconds_for(do))


async def pieces(do):
    yield 1
    await work(do)
    yield 2


def new_key():
    """One in three is the same as the one before."""
    return f"key-{next(serial) * 2 // 3}"


class Library:
    #: Calls a second, by method.
    RATES: ClassVar = {
        "plain": 60,
        "thread": 15,
        "blocking": 10,
        "stream": 15,
        "keyed": 10,
        "gather": 5,
        "process": 1,
        "a2a": 6,
        "a2a_stream": 6,
        "mcp": 5,
        "mcp_2025": 3,
        "http": 6,
        "http_stream": 4,
    }

    def __init__(self, wall):
        self.wall = wall
        self.agent = A2AClient(wall, "a2a")
        self.tools = MCPClient(wall, "mcp")
        self.old_tools = MCPClient(wall, "mcp_2025", mode="legacy")
        self.api = client(wall["http"], httpx.AsyncClient)
        self.callers = ThreadPoolExecutor(4)

    async def call(self, method, do, tenant):
        """Those with no tenant take the engine's short cut where they can."""
        try:
            with self.wall.tenant(tenant) if tenant else contextlib.nullcontext():
                return await getattr(self, method)(do)
        except EXPECTED:
            return False

    async def plain(self, do):
        await self.wall["plain"].call(work, do)
        return True

    async def thread(self, do):
        return (await self.wall["thread"].attempt(blocking_work, do)).ok

    async def blocking(self, do):
        job = self.callers.submit(self.wall["thread"].call_sync, blocking_work, do)
        await asyncio.wrap_future(job)
        return True

    async def stream(self, do):
        async for _ in self.wall["stream"].stream(pieces, do):
            if do == "cut":
                return False  # left open, for the collector
        return True

    async def keyed(self, do):
        return (await self.wall["keyed"].options(key=new_key(), input=0).attempt(work, do)).ok

    async def gather(self, do):
        branches = {"a": lambda: self.plain("ok"), "b": lambda: self.stream(do)}
        return not (await self.wall.gather(branches, budget={"seconds": 0.5})).missing

    async def process(self, do):
        jobs = {"hang": (time.sleep, 60), "hold": (time.sleep, 3), "reset": (os._exit, 1)}
        job = jobs.get(do, (math.sqrt, -1 if do == "fail" else 4))
        return (await self.wall["process"].attempt(*job)).ok

    async def a2a(self, do):
        return (await self.agent.attempt(sdk_request(do, "library-call"))).ok

    async def a2a_stream(self, do):
        request = sdk_request(do, "library-stream")
        return "COMPLETED" in str([event async for event in self.agent.send_message(request)][-1])

    async def mcp(self, do):
        return (await self.tools.attempt_tool("work", {"q": f"do={do}"})).ok

    async def mcp_2025(self, do):
        return (await self.old_tools.attempt_tool("work", {"q": f"do={do}"})).ok

    async def http(self, do):
        return (await self.api.post(f"/x?do={do}")).is_success

    async def http_stream(self, do):
        async with self.api.stream("GET", f"/x?do={do}") as response:
            async for _ in response.aiter_bytes():
                if do == "cut":
                    return False
            return response.is_success

    async def close(self):
        await self.api.aclose()
        self.callers.shutdown()
        await self.wall.aclose()


class Gateway:
    """A cancelled call hangs up."""

    RATES: ClassVar = {
        "a2a": 12,
        "a2a_stream": 12,
        "a2a_later": 3,
        "a2a_keyed": 3,
        "mcp": 10,
        "mcp_2025": 2,
    }

    def __init__(self, url):
        self.url, self.http = url, None

    async def call(self, method, do, tenant):
        self.http = self.http or aiohttp.ClientSession(self.url)
        return await getattr(self, method)(do, {"x-api-key": f"key-of-{tenant or 'acme'}"})

    async def post(self, path, headers, method, params):
        body = {"jsonrpc": "2.0", "method": method, "params": params}
        if not method.startswith("notifications/"):
            body["id"] = next(serial)
        headers = headers | {"accept": "application/json, text/event-stream"}
        async with self.http.post(path, json=body, headers=headers) as response:
            return await response.text(), response.headers

    async def ask(self, headers, method, params):
        return (await self.post("/a2a/a2a", headers | {"a2a-version": "1.0"}, method, params))[0]

    async def a2a(self, do, headers, method="SendMessage", **more):
        params = {"message": message(do, f"gateway-{method}") | more}
        return "COMPLETED" in await self.ask(headers, method, params)

    async def a2a_stream(self, do, headers):
        return await self.a2a(do, headers, "SendStreamingMessage")

    async def a2a_keyed(self, do, headers):
        return await self.a2a(do, headers, metadata={"x-idempotency-key": new_key()})

    async def a2a_later(self, do, headers):
        at_once = {"returnImmediately": True}
        params = {"message": message(do, "gateway-later"), "configuration": at_once}
        if "result" not in (sent := json.loads(await self.ask(headers, "SendMessage", params))):
            return False
        method = "CancelTask" if do == "slow" else "GetTask"
        return "TASK_STATE" in await self.ask(headers, method, {"id": sent["result"]["task"]["id"]})

    async def call_tool(self, do, headers, meta):
        meta = meta | {"progressToken": 1} if next(serial) % 2 else meta
        params = {"name": "work", "arguments": {"q": f"do={do}"}, "_meta": meta}
        return "lorem" in (await self.post("/mcp/mcp", headers, "tools/call", params))[0]

    async def mcp(self, do, headers):
        own = {"mcp-protocol-version": "2026-07-28", "mcp-method": "tools/call", "mcp-name": "work"}
        meta = {
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {},
        }
        return await self.call_tool(do, headers | own, meta)

    async def mcp_2025(self, do, headers):
        """A whole session. One whose call is cancelled is never ended."""
        info = {"name": "soak", "version": "1"}
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": info}
        _, answer = await self.post("/mcp/mcp", headers, "initialize", hello)
        if (session := answer.get("mcp-session-id")) is None:
            return False
        headers |= {"mcp-session-id": session, "mcp-protocol-version": "2025-11-25"}
        await self.post("/mcp/mcp", headers, "notifications/initialized", {})
        succeeded = await self.call_tool(do, headers, {})
        async with self.http.delete("/mcp/mcp", headers=headers):
            return succeeded

    async def close(self):
        """Its connections would count as the library's."""
        http, self.http = self.http, None
        if http is not None:
            await http.close()


def message(do, sender):
    """Its id tells whose task it is, should that be left running."""
    parts = [{"text": f"do={do}"}]
    return {"messageId": f"{sender}-{next(serial)}", "role": "ROLE_USER", "parts": parts}


def sdk_request(do, sender):
    return ParseDict({"message": message(do, sender)}, SendMessageRequest())
