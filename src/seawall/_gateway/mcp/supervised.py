"""A stdio server that is started again when it dies, and told again what its client had told it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from seawall._content.limits import Meter
from seawall._gateway.mcp.child import parse_line
from seawall._gateway.mcp.messages import Request
from seawall._gateway.mcp.restarts import Restarts
from seawall._policy.faults import Failure, Fault, refusal
from seawall._protocols.common import jsonrpc
from seawall._protocols.mcp.messages import STDIO_START_SECONDS, fresh_id, object_in, request_of
from seawall._protocols.mcp.roots import Roots, RootsGate
from seawall._util.bounded import FairMap
from seawall._util.single_flight import SingleFlight
from seawall.integrations._mcp_process import Child, Hear

log = logging.getLogger("seawall.mcp")

#: In bytes. Past it, the oldest subscriptions are not repeated.
_MAX_SUBSCRIPTIONS = 2**20


class Setup:
    """The messages that made a 2025 session what it is, in the order to repeat them."""

    def __init__(self) -> None:
        self.roots, self.has_roots = Roots(), False
        self._settings: dict[str, bytes] = {}
        self._subscriptions: FairMap[str, bytes] = FairMap(_MAX_SUBSCRIPTIONS)

    def lines(self) -> list[bytes]:
        return [*self._settings.values(), *(line for _, _, line in self._subscriptions.items())]

    def note(self, request: Request) -> None:
        """Take in a message that the server has accepted."""
        method, uri = request.method, str(request.params.get("uri"))
        if method == "initialize":
            self._settings = {method: request.raw}
            self._subscriptions.clear()
            self.has_roots = object_in(request.params, "capabilities").get("roots") is not None
        elif method in ("notifications/initialized", "logging/setLevel"):
            self._settings[method] = request.raw
        elif method == "resources/subscribe":
            self._subscriptions.put(None, uri, request.raw, len(request.raw))
        elif method == "resources/unsubscribe":
            self._subscriptions.pop(None, uri)


async def _ping(child: Child) -> None:
    ping = request_of("ping")
    await child.ask(ping["id"], jsonrpc.dumps(ping), Meter())


class Supervised:
    """`gates` has the gate of the present run, which is to hear of its requests for roots."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: Path | None,
        setup: Setup,
        hear: Hear,
        on_end: Callable[[Child], object],
    ) -> None:
        self._name, self._command, self._env, self._cwd = name, command, env, cwd
        self._setup, self._hear, self._on_end = setup, hear, on_end
        self._loop = asyncio.get_running_loop()
        self._starting: SingleFlight[Child] = SingleFlight()
        self._process: Child | None = None
        self._ready: Child | None = None
        self.gates: dict[Child, RootsGate] = {}
        self._restarts = Restarts()
        self._stopped = False

    @property
    def running(self) -> Child | None:
        """The server, if it is up and has been told everything."""
        return self._ready if self._ready is not None and self._ready.alive else None

    async def child(self) -> Child:
        """The running server, once it has the client's roots. A call does not wait out the pause
        before a restart."""
        try:
            child = self.running or await self._starting.run(self._run)
            if (gate := self.gates.get(child)) is not None and not gate.is_open:
                await gate.wait()
            return child
        except Failure as failure:
            raise refusal(Fault.NOT_SENT, failure.reason) from None

    async def _run(self) -> Child:
        if self._stopped:
            raise refusal(Fault.NOT_SENT, "the server was stopped")
        child = Child(parse_line, self._hear)
        await child.start(self._command, self._env, self._cwd)
        self._process, began, setup = child, self._loop.time(), self._setup
        # A run that gets its handshake from the client itself is the client's to wait for.
        ping = partial(_ping, child)
        self.gates[child] = RootsGate(setup.roots, self._name, ping, holds=setup.has_roots)
        child.ended.add_done_callback(lambda _: self._ended(child, self._loop.time() - began))
        try:
            async with asyncio.timeout(STDIO_START_SECONDS):
                await self._repeat_setup(child)
        except (Failure, TimeoutError) as error:
            await child.stop()
            late = refusal(Fault.NOT_SENT, f"no handshake within {STDIO_START_SECONDS:g} s")
            raise error if isinstance(error, Failure) else late from None
        self._ready = child
        return child

    async def _repeat_setup(self, child: Child) -> None:
        for line in self._setup.lines():
            message, id = jsonrpc.loads(line), fresh_id()
            if "id" not in message:
                child.write(line)
                continue
            _, answer = await child.ask(id, jsonrpc.dumps(message | {"id": id}), Meter())
            if message["method"] == "initialize" and "result" not in answer:
                raise refusal(Fault.NOT_SENT, "the server refused the handshake")

    def _ended(self, child: Child, lived: float) -> None:
        self.gates.pop(child).server_ended()
        self._on_end(child)
        if self._stopped:
            return
        pause = self._restarts.pause_after(lived)
        log.warning("%s: %s; restarting it in %g s", self._name, child.ended.result(), pause)
        self._restarts.later(pause, lambda: self.running or self._starting.start(self._run))

    def terminate(self) -> None:
        self._stopped = True
        if self._process is not None:
            self._process.terminate()

    async def stop(self) -> None:
        self._stopped = True
        self._restarts.cancel()
        await self._starting.stop()
        if self._process is not None:
            await self._process.stop()
