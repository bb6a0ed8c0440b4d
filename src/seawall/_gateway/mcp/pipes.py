"""`seawall mcp` as a program: its stdin, its stdout and its signals."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError

from seawall._config.problems import ConfigError, Problem
from seawall._config.root import Config
from seawall._engine.api import Runtime
from seawall._gateway.mcp.stdio_front import StdioFront, Write
from seawall._policy.faults import Failure
from seawall._protocols.mcp.lines import Lines
from seawall._services.startup import start_services

_CHUNK = 64 * 2**10
#: After stdin has closed, for the answers that are on their way.
_LAST_ANSWERS = 5.0
_CLEAN_UP = 1.0


MakeProxy = Callable[[Runtime, Write], StdioFront]


def run(config: Config, make: MakeProxy) -> None:
    """Serve until stdin closes or a signal comes. Raises ConfigError if the server cannot start."""
    # Only the protocol may reach the client: whatever else prints now goes to stderr.
    output = os.dup(1)
    os.dup2(2, 1)
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_serve(config, make, output))


async def _serve(config: Config, make: MakeProxy, output: int) -> None:
    loop, runtime = asyncio.get_running_loop(), start_services(Runtime(config))
    stop = asyncio.Event()
    proxy = make(runtime, _Output(output, stop).write)

    def on_signal() -> None:
        # SIGKILL may be next, and would not reach the server, which has its own process group.
        proxy.terminate()
        stop.set()

    if sys.platform != "win32":
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, on_signal)
    try:
        await proxy.start()
        threading.Thread(target=_read, args=(proxy, loop, stop), daemon=True).start()
        await stop.wait()
    except Failure as failure:
        raise ConfigError("seawall mcp", [Problem((), failure.reason)]) from None
    finally:
        await proxy.stop()
        await runtime.aclose(_CLEAN_UP)


def _read(proxy: StdioFront, loop: asyncio.AbstractEventLoop, stop: asyncio.Event) -> None:
    """On a thread, because an event loop cannot wait on a file, or on a pipe under Windows."""
    lines, limit = Lines(), proxy.runtime.config.gateway.max_body
    with contextlib.suppress(RuntimeError, CancelledError):  # The loop has stopped first.
        try:
            while True:
                chunk = os.read(0, _CHUNK)
                for line in lines.feed(chunk or b"\n", limit):
                    asyncio.run_coroutine_threadsafe(proxy.take(line), loop).result()
                if not chunk:
                    break
            asyncio.run_coroutine_threadsafe(proxy.finish(_LAST_ANSWERS), loop).result()
        finally:
            loop.call_soon_threadsafe(stop.set)


class _Output:
    """Writes lines in order, on a thread. Each writer waits for its own, which bounds the queue."""

    def __init__(self, descriptor: int, gone: asyncio.Event) -> None:
        self._descriptor, self._gone = descriptor, gone
        self._loop = asyncio.get_running_loop()
        self._lines: queue.SimpleQueue[tuple[bytes, asyncio.Event]] = queue.SimpleQueue()
        threading.Thread(target=self._drain, daemon=True).start()

    async def write(self, line: bytes) -> None:
        written = asyncio.Event()
        self._lines.put((line + b"\n", written))
        await written.wait()

    def _drain(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has stopped.
            while True:
                line, written = self._lines.get()
                try:
                    rest = memoryview(line)
                    while rest:
                        rest = rest[os.write(self._descriptor, rest) :]
                except OSError:
                    self._loop.call_soon_threadsafe(self._gone.set)
                self._loop.call_soon_threadsafe(written.set)
