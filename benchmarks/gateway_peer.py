"""The upstream for `gateway.py`: canned A2A and MCP answers, cheap enough not to be the limit.

    python benchmarks/gateway_peer.py PORT

Under /ok it answers with about 1 KB. A2A's streaming form of that answer has the four events that
an SDK agent sends: the task, working, an artifact, completed. Every task has a new id. Under /hung
it never answers, and under /open a stream gets its first event and then stays open.
"""

import asyncio
import itertools
import json
import sys

import httptools
import uvloop

TEXT = "lorem ipsum " * 50
MESSAGE = {"messageId": "m-1", "role": "ROLE_USER", "parts": [{"text": "Two nights in Lisbon"}]}
ARTIFACT = {"artifactId": "a-1", "parts": [{"text": TEXT}]}
IDS = {"taskId": "t-@ID@", "contextId": "c-@ID@"}
TOOL = {"name": "search", "inputSchema": {"type": "object"}}


def status(state):
    return {"state": f"TASK_STATE_{state}", "timestamp": "2026-01-01T00:00:00.000000Z"}


def task(state, **more):
    ids = {"id": IDS["taskId"], "contextId": IDS["contextId"]}
    return {**ids, "status": status(state), "history": [MESSAGE | IDS], **more}


def rpc(result):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "result": result}, separators=(",", ":")).encode()


def whole(body):
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % len(body) + body


def chunk(result):
    event = b"data: %b\r\n\r\n" % rpc(result).replace(b"@ID@", b"@" * 34)
    return b"%x\r\n%b\r\n" % (len(event), event)


STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
OPENING = STREAM + chunk({"task": task("SUBMITTED")})
EVENTS = (
    OPENING
    + chunk({"statusUpdate": IDS | {"status": status("WORKING")}})
    + chunk({"artifactUpdate": IDS | {"artifact": ARTIFACT}})
    + chunk({"statusUpdate": IDS | {"status": status("COMPLETED")}})
    + b"0\r\n\r\n"
)
DONE = whole(rpc({"task": task("COMPLETED", artifacts=[ARTIFACT])}).replace(b"@ID@", b"@" * 34))
CALLED = whole(rpc({"content": [{"type": "text", "text": TEXT + TEXT[:300]}], "isError": False}))
CANCELED = whole(rpc(task("CANCELED")))
serial = itertools.count()


class Peer(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)
        self.url = self.body = b""

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.url += url

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        url, body, self.url, self.body = self.url, self.body, b"", b""
        self.transport.write(self.answer(url, body).replace(b"@" * 34, b"%034d" % next(serial)))

    def answer(self, url, body):
        if url.endswith(b".json"):
            at = f"http://127.0.0.1:{sys.argv[1]}/{url.split(b'/')[1].decode()}"
            interface = {"url": at, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
            card = {"supportedInterfaces": [interface], "capabilities": {"streaming": True}}
            return whole(json.dumps(card).encode())
        if url.startswith(b"/hung"):
            return b""
        if b'"tools/call"' in body:
            return OPENING[: len(STREAM)] if url.startswith(b"/open") else CALLED
        if b'"SendStreamingMessage"' in body:
            return OPENING if url.startswith(b"/open") else EVENTS
        if b'"tools/list"' in body:
            return whole(rpc({"tools": [TOOL]}))
        return DONE if b'"SendMessage"' in body else CANCELED


async def main():
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Peer, "127.0.0.1", int(sys.argv[1]), backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main())
