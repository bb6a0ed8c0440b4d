"""One running gateway on one event loop: start, reload and drain."""

from __future__ import annotations

import asyncio
import logging
import socket
import ssl
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from typing import Self

from seawall._config.gateway import Address, Gateway
from seawall._config.problems import ConfigError, Problem
from seawall._config.root import Config
from seawall._console.ports import bind
from seawall._engine.api import Runtime
from seawall._gateway.admin import Admin, Probes
from seawall._gateway.app import App
from seawall._http.listener import Listener
from seawall._http.server import Limits
from seawall._policy.limits.memory import SharedLimit

log = logging.getLogger("seawall.gateway")

#: How long an idle connection stays open in a drain, in case a request is on its way, and how
#: long callers get to read the errors that end it.
_LAST_CALL = 0.25
#: After the drain, for cancelling the remote work of calls that it cut.
_CLEAN_UP = 3.0
_POLL = 0.02


@dataclass(frozen=True)
class Sockets:
    listen: socket.socket
    admin: socket.socket | None
    probes: socket.socket | None = None

    @classmethod
    def bind(cls, settings: Gateway) -> Self:
        """Raises ConfigError. The default admin port gives way to any free one."""
        with ExitStack() as bound:
            listen = bound.enter_context(_bind(settings.listen, "listen"))
            probes = settings.probes and bound.enter_context(_bind(settings.probes, "probes"))
            try:
                admin = settings.admin and _bind(settings.admin, "admin")
            except ConfigError:
                if "admin" in settings.model_fields_set:
                    raise
                admin = _bind(Address("127.0.0.1", 0), "admin")
            bound.pop_all()
        return cls(listen, admin, probes)

    def close(self) -> None:
        for sock in filter(None, (self.listen, self.admin, self.probes)):
            sock.close()


def _bind(address: Address, key: str) -> socket.socket:
    try:
        return bind(address, f"--{key}")
    except ValueError as error:
        raise ConfigError("gateway", [Problem(("gateway", key), str(error))]) from None


def url_of(sock: socket.socket, *, tls: bool = False) -> str:
    return f"{'https' if tls else 'http'}://{Address(*sock.getsockname()[:2])}"


def limits_of(settings: Gateway) -> Limits:
    return Limits(*(getattr(settings, field.name) for field in fields(Limits)))


class Service:
    """Make it on the loop that will run it. It owns `runtime` and `sockets`, and closes them."""

    def __init__(self, runtime: Runtime, sockets: Sockets, *, allow_chaos: bool = False) -> None:
        self._started_with = settings = runtime.config.gateway
        self._sockets = sockets
        self._tls = settings.tls.context() if settings.tls else None
        self.url = url_of(sockets.listen, tls=self._tls is not None)
        self.app = App(runtime)
        self.listener = Listener(self.app, limits_of(settings))
        self._connections = SharedLimit(0)
        self._take_share(settings)
        self._ports: dict[socket.socket, Probes] = {}
        if sockets.admin is not None:
            self._ports[sockets.admin] = Admin(self.app, self._is_ready, allow_chaos)
        if sockets.probes is not None:
            self._ports[sockets.probes] = Probes(self.app, self._is_ready)
        self._hurry = False

    def _is_ready(self) -> bool:
        return not self.listener.draining

    def _take_share(self, settings: Gateway) -> None:
        """Apply this worker's part of the limits that protect the host."""
        app, workers = self.app, self._started_with.workers
        connections = -(-settings.max_connections // workers)
        app.runtime.memory.limit = -(-settings.max_buffered // workers)
        self.listener.limits = replace(limits_of(settings), max_connections=connections)
        self.listener.shares = self._connections if app.has_tenants else None
        self._connections.limit, app.streams.limit = connections + 1, max(2, connections // 2)

    async def start(self) -> None:
        if self._tls is not None:
            self._tls.sni_callback = self._use_latest_certificate
        await self.listener.serve(self._sockets.listen, self._tls)
        for sock, port in self._ports.items():
            port.start(sock)

    def _use_latest_certificate(self, connection: ssl.SSLObject, *_: object) -> None:
        assert self._tls is not None
        connection.context = self._tls

    def reload(self, config: Config) -> None:
        """Raises ConfigError, and then nothing has changed."""
        old, new = self._started_with, config.gateway
        if _tls_kind(old) != _tls_kind(new):
            cause = "turning TLS or client certificates on or off needs a restart"
            raise ConfigError(str(config.path), [Problem(("gateway", "tls"), cause)])
        tls = new.tls.context() if new.tls else None
        self.app.reload(config)
        self._tls = tls
        self._take_share(new)
        for key in ("listen", "admin", "probes", "workers"):
            if getattr(old, key) != getattr(new, key):
                log.warning("gateway.%s has changed, which needs a restart", key)

    def hurry(self) -> None:
        """End the drain now."""
        self._hurry = True

    async def stop(self) -> None:
        """Let the calls in flight finish, for up to `drain` seconds; then fail the rest."""
        listener, app = self.listener, self.app
        began = listener.loop.time()
        listener.drain()
        app.drain()
        while listener.connections and not self._hurry:
            await asyncio.sleep(_POLL)
            waited = listener.loop.time() - began
            if waited >= app.config.gateway.drain:
                break
            if waited >= _LAST_CALL:
                listener.close_idle()
        if cut := sum(not connection.idle for connection in listener.connections):
            log.warning("the drain is over; cutting %d requests", cut)
        app.stopping = True
        await asyncio.sleep(0)  # A task cancelled before it starts tells its caller nothing.
        for task in listener.tasks:
            task.cancel()
        await asyncio.gather(*listener.tasks, return_exceptions=True)
        listener.close_idle()
        ends = listener.loop.time() + _LAST_CALL
        while listener.connections and listener.loop.time() < ends:
            await asyncio.sleep(_POLL)
        listener.close()
        await asyncio.gather(*(port.stop() for port in self._ports.values()))
        await asyncio.gather(app.hubs.stop(), app.runtime.aclose(_CLEAN_UP))
        app.links.close()


def _tls_kind(settings: Gateway) -> tuple[bool, bool]:
    return settings.tls is not None, bool(settings.tls and settings.tls.client_ca)
