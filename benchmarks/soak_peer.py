"""The peers for `soak.py`: an A2A agent, an MCP server and an HTTP API that misbehave on request.

    python benchmarks/soak_peer.py PORT

A path is /REPLICA/a2a, /REPLICA/mcp or /REPLICA/http, and a request says what it wants with the
text `do=WORD`. Replica `b` also fails all work for 5 s in every 20. As on a real agent, an A2A
task outlives its request, and one that hangs ends only when it is cancelled. The MCP server is the
official SDK's. /left tells what still runs.
"""

import asyncio
import itertools
import json
import logging
import re
import sys
import time
from collections import Counter

import uvicorn
from mcp.server.mcpserver import Context, MCPServer

SECONDS = {"slow": 0.3, "cut": 0.2, "hold": 3.0, "hang": 86400.0, "babble": 86400.0}
STATUSES = {"500": 500, "429": 429}
JSON, EVENTS = b"application/json", b"text/event-stream"
TEXT = "lorem ipsum " * 50

serial = itertools.count()
#: The work of each A2A task, whose result is its last state.
tasks = {}
running = Counter()
tools = MCPServer("soak")


@tools.tool()
async def work(q: str, ctx: Context) -> str:
    do = word_in(q.encode())
    running[f"MCP tool ({do})"] += 1
    try:
        if do == "fail":
            raise ValueError("as asked")
        if do in SECONDS:
            await ctx.report_progress(1, 2)
            await asyncio.sleep(SECONDS[do])
        return TEXT
    finally:
        running[f"MCP tool ({do})"] -= 1


mcp_app = tools.streamable_http_app()


def word_in(text):
    return found[1].decode() if (found := re.search(rb"do=(\w+)", text)) else None


class Reply:
    def __init__(self, send, id_=None):
        self.send, self.id = send, id_

    async def start(self, kind, status=200):
        headers = [(b"content-type", kind), *[(b"retry-after", b"1")] * (status == 429)]
        await self.send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, body, more=True):
        await self.send({"type": "http.response.body", "body": body, "more_body": more})

    async def whole(self, data, status=200):
        await self.start(JSON, status)
        await self.write(json.dumps(data).encode(), more=False)

    def rpc(self, result):
        return {"jsonrpc": "2.0", "id": self.id, "result": result}

    async def event(self, result):
        await self.write(b"data: %b\n\n" % json.dumps(self.rpc(result)).encode())


async def run_task(do):
    await asyncio.sleep(SECONDS.get(do, 0))
    return "FAILED" if do == "fail" else "COMPLETED"


def left():
    return running + Counter(job.get_name() for job in tasks.values() if not job.done())


def task_of(id_):
    job = tasks[id_]
    state = "WORKING" if not job.done() else "CANCELED" if job.cancelled() else job.result()
    return {"id": id_, "contextId": f"c{id_}", "status": {"state": f"TASK_STATE_{state}"}}


async def agent(request, do, reply, replica):
    method, params = request["method"], request["params"]
    if "message" in params:
        id_ = f"t{next(serial):035}"
        name = f"A2A task ({do}) on {replica} for {params['message']['messageId']}"
        tasks[id_] = asyncio.create_task(run_task(do), name=name)
    else:
        id_ = params["id"]
    if method == "CancelTask" and tasks[id_].cancel():
        await asyncio.wait([tasks[id_]])
    first = task_of(id_)
    if method in ("GetTask", "CancelTask", "SendMessage"):
        return await reply.whole(reply.rpc({"task": first} if "message" in params else first))
    ids, artifact = {"taskId": id_, "contextId": f"c{id_}"}, {"parts": [{"text": TEXT}]}
    await reply.start(EVENTS)
    await reply.event({"task": first})
    if do == "cut":
        return None  # uvicorn drops a connection whose response is not finished
    if do == "babble":
        await reply.write(b"data: {not json\n\n")
    await reply.event({"artifactUpdate": ids | {"artifact": artifact | {"artifactId": "a"}}})
    await asyncio.wait([tasks[id_]])
    await reply.event({"statusUpdate": ids | {"status": task_of(id_)["status"]}})
    return await reply.write(b"", more=False)


async def api(do, reply, receive):
    await reply.start(b"text/plain")
    await reply.write(TEXT.encode())
    running[f"HTTP request ({do})"] += 1
    try:
        await asyncio.wait_for(receive(), SECONDS.get(do, 0.001))  # returns if the caller leaves
    except TimeoutError:
        await reply.write(TEXT.encode(), more=False)
    finally:
        running[f"HTTP request ({do})"] -= 1


async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        return await mcp_app(scope, receive, send)
    reply, body, more = Reply(send), b"", True
    if scope["path"] == "/left":
        return await reply.whole(left())
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    if message["type"] == "http.disconnect":
        return None
    _, replica, kind, *_ = scope["path"].split("/")
    if scope["path"].endswith(".json"):
        url = f"http://127.0.0.1:{sys.argv[1]}/{replica}/a2a"
        interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        card = {"supportedInterfaces": [interface], "capabilities": {"streaming": True}}
        return await reply.whole(card | {"name": "soak"})
    do = word_in(body + scope["query_string"])
    if do not in (None, "hold") and replica == "b" and time.monotonic() % 20 < 5:
        do = "500"
    if do in STATUSES:
        return await reply.whole({}, STATUSES[do])
    if do in ("reset", "garbage"):
        await reply.start(JSON)
        return await reply.write(b'{"jsonrpc": "2', more=do == "reset")
    if kind == "a2a":
        request = json.loads(body)
        return await agent(request, do, Reply(send, request["id"]), replica)
    if kind == "http":
        return await api(do, reply, receive)
    unread = [{"type": "http.request", "body": body}]

    async def again():
        return unread.pop() if unread else await receive()

    return await mcp_app(scope | {"path": "/mcp", "raw_path": b"/mcp"}, again, send)


if __name__ == "__main__":
    logging.disable()
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_config=None)
