"""The ports for operators: one with probes and metrics, and the admin port with the console too."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from seawall._console.ports import Asgi, Server, host_of
from seawall._engine.api import Runtime
from seawall._gateway.app import App
from seawall._gateway.chaos import Chaos


def console_app(runtime: Runtime) -> Asgi:
    """The ASGI app that answers every path but the two probes."""
    from seawall._console.app import console
    from seawall._console.sources import RuntimeSource

    return console(RuntimeSource(runtime))


class Probes:
    """Readiness says whether to send traffic here. A sick peer does not change it: every instance
    would leave the load balancer together, and take the healthy routes with it."""

    def __init__(self, app: App, is_ready: Callable[[], bool]) -> None:
        self._app = app
        self._is_ready = is_ready
        self._console = console_app(app.runtime)
        self._server = Server(self._answer)
        self._serving: asyncio.Task[None] | None = None

    def start(self, sock: socket.socket) -> None:
        self._serving = asyncio.create_task(self._server.serve([sock]))

    async def stop(self) -> None:
        self._server.should_exit = True
        if self._serving is not None:
            await self._serving

    async def _answer(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["path"] == "/healthz":
            status, text = 200, "ok"
        elif scope["path"] == "/readyz":
            status, text = (200, "ready") if self._is_ready() else (503, "draining")
        elif not self._app.validator.knows_host(host_of(scope)):
            status, text = 421, "the Host header is not one of gateway.allowed_hosts"
        elif mounted := self._mounted_at(scope["path"]):
            await mounted(scope, receive, send)
            return
        else:
            status, text = 404, "not found"
        headers = [(b"content-type", b"text/plain"), (b"cache-control", b"no-store")]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": f"{text}\n".encode()})

    def _mounted_at(self, path: str) -> Asgi | None:
        return self._console if path == "/metrics" else None


class Admin(Probes):
    def __init__(self, app: App, is_ready: Callable[[], bool], allow_chaos: bool) -> None:
        super().__init__(app, is_ready)
        self._chaos: Asgi | None = Chaos(app.runtime) if allow_chaos else None

    def _mounted_at(self, path: str) -> Asgi | None:
        return self._chaos if path == "/chaos" else self._console
