"""Sends one of the drill file's requests to the app, as HTTP, A2A or MCP, and says how it ended."""

from __future__ import annotations

import json
from dataclasses import dataclass
from urllib.parse import quote

import h11

from seawall._config.transport import PeerTls
from seawall._drill.app.dialects import JSON
from seawall._drill.app.records import CANARY, OK, WRONG, Sent, new_id
from seawall._drill.app.spec import ID, Address, Request
from seawall._drill.app.wire import Dialer, Http, as_text
from seawall._drill.gameday import requests as rpc
from seawall._drill.gameday.script import Sample

#: Of an answer, the drill keeps this much and only counts the rest.
_KEPT = 4 * 2**20
_URL_SAFE = "/?&=%:@!$'()*+,;~[]"


@dataclass
class Response:
    status_code: int
    headers: dict[str, str]
    content: bytes
    size: int


class Sender:
    """Each request has a connection of its own, so that one never waits for another."""

    def __init__(self, request: Request, address: Address, tls: PeerTls | None) -> None:
        self.request = request
        self._dialer = Dialer(address, tls if address.tls else None)
        parts = address.parts
        self._target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self._headers = {name: own.get_secret_value() for name, own in request.headers.items()}
        self._sample = Sample.model_construct(
            text=request.text, tool=request.tool, arguments=request.arguments
        )
        self._session: dict[str, str] = {}

    async def connect(self) -> None:
        """Opens a session with an MCP server that needs one. Again after each start of the app."""
        self._session = {}
        if self.request.protocol == "mcp":
            self._session = await rpc.open_session(self._post)

    async def send(self, record: Sent) -> str:
        """`OK` or what was wrong with the answer. Raises one of `wire.BROKEN`."""
        request = self.request
        if request.protocol == "http":
            is_json = request.body is not None and request.content.lstrip()[:1] in ("{", "[")
            response = await self._fetch({"content-type": JSON} if is_json else {}, request.content)
        else:
            message = rpc.of_sample(request.protocol, self._sample, self._session)
            response = await self._post(message)
        record.size, record.echoed_canary = response.size, CANARY in response.content
        status = response.status_code
        if status not in (request.status or range(200, 400)):
            return f"HTTP {status}"
        readable = request.protocol != "http" and response.size <= _KEPT
        if readable and (outcome := rpc.status_of(request.protocol, response)) != OK:
            return outcome
        if request.contains is not None and request.contains.encode() not in response.content:
            return WRONG
        return OK

    async def _post(self, message: rpc.Request) -> Response:
        return await self._fetch(message.headers, json.dumps(message.body, default=str))

    async def _fetch(self, headers: dict[str, str], content: str) -> Response:
        fresh, method = new_id(), self.request.verb
        body = content.replace(ID, fresh).encode()
        usual = {"host": self._dialer.address.authority, "user-agent": "seawall-drill"}
        fields = usual | {"accept": "*/*", "connection": "close"} | headers | self._headers
        if body or method not in ("GET", "HEAD"):
            fields["content-length"] = str(len(body))
        head = h11.Request(
            method=method,
            target=quote(self._target.replace(ID, fresh), safe=_URL_SAFE),
            headers=[(k.encode(), v.replace(ID, fresh).encode()) for k, v in fields.items()],
        )
        app = Http(h11.CLIENT, *await self._dialer.open())
        try:
            await app.send(head, h11.Data(body), h11.EndOfMessage())
            response, kept, size = await app.response(), bytearray(), 0
            async for chunk in app.body():
                size += len(chunk)
                kept += chunk[: _KEPT - len(kept)]
        finally:
            app.writer.transport.abort()
        return Response(response.status_code, as_text(response.headers), bytes(kept), size)
