"""`seawall mcp` for a hub: one client on our stdin and stdout, and many servers."""

from __future__ import annotations

import asyncio

from seawall._engine.api import Runtime
from seawall._gateway.front import FrontContext
from seawall._gateway.hub.clients import Client, Inbound
from seawall._gateway.hub.hub import Hub
from seawall._gateway.hub.member import Members
from seawall._gateway.hub.requests import check_envelope, client_of, take_message
from seawall._gateway.mcp.messages import Answer, Request
from seawall._gateway.mcp.server import Servers
from seawall._gateway.mcp.stdio_front import StdioFront, Write
from seawall._protocols.mcp.messages import Json, object_in
from seawall._protocols.mcp.revisions import profile_of

#: In bytes, of the notifications and questions that the client has yet to read.
_MAX_UNREAD = 2**20


class HubProxy(StdioFront):
    def __init__(self, runtime: Runtime, name: str, write: Write) -> None:
        super().__init__(runtime, name, write)
        self._app = FrontContext(runtime)
        self._app.configure(runtime.config)
        self._members = Members(self._app, Servers())
        self._hub = Hub(name, self._members)
        self._hub.configure(runtime.config.hub[name], is_plain=False)
        self._session = Client(None, "{}", "stdio")
        self._writing: set[asyncio.Future[None]] = set()
        self._unread = 0

    async def start(self) -> None:
        """Servers are started when the client has said what it can do."""

    def send(self, message: bytes) -> bool:
        if self._unread > _MAX_UNREAD:
            return False

        def written(task: asyncio.Future[None]) -> None:
            self._unread -= len(message)
            self._writing.discard(task)

        self._unread += len(message)
        self._writing.add(task := asyncio.ensure_future(self.write(message)))
        task.add_done_callback(written)
        return True

    def pause(self) -> None:
        """There is no connection to spare."""

    def notified(self, notification: Request) -> None:
        take_message(self._session, notification)

    def answered(self, response: Json) -> bool:
        return self._session.answered(response)

    async def answer(self, request: Request) -> Answer:
        session = self._session
        if request.method == "initialize":
            session.profile = profile_of(object_in(request.params, "capabilities"))
        elif not request.stateless and session.stream is None:
            session.stream = self
            session.flush(self)
        inbound = Inbound(request, client_of(request, None) if request.stateless else session, self)
        answer = check_envelope(request, None) or await self._hub.answer(inbound)
        await asyncio.sleep(0)  # What was sent before the answer goes first.
        answer.raw = answer.raw.replace(b"\n", b" ").replace(b"\r", b" ")
        return answer

    def terminate(self) -> None:
        self._members.stop(at_once=True)

    async def stop(self) -> None:
        await super().stop()
        await asyncio.gather(*self._members.stop())
        self._app.links.close()
