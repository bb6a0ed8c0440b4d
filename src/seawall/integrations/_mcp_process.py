"""One run of a stdio MCP server: its process, and the requests that wait for its answers."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import json
import os
import shutil
import signal
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from seawall._content.limits import DEFAULT_MAX_BYTES, Meter
from seawall._content.violation import Violation
from seawall._engine.api import RemoteAttempt
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.outcome import Executed
from seawall._protocols.mcp.lines import Lines, Unread, answer_after_text
from seawall._protocols.mcp.messages import Json, cancellation, request_of, unbatched
from seawall._util.stderr import STDERR

#: Turns a line into a JSON-RPC message, or raises ValueError.
Parse = Callable[[bytes], Json]
#: Takes the server's notifications and requests. Reading waits for it.
Hear = Callable[["Child", bytes, Json], Awaitable[None]]

_CHUNK = 64 * 2**10
#: Room for what a server sends unasked, while only tightly capped answers are awaited.
_LEAST_LINE = 2**20
#: How long a server gets after its input closes, and again after SIGTERM.
_PATIENCE = 2.0
#: From SIGTERM to SIGKILL, when we have been signalled too. The SDKs' clients kill us after 2 s.
_HASTE = 1.0
#: After the process has ended, for what it wrote last.
_LAST_WORDS = 0.2
#: Between reads of stderr that will be dropped. A flood is drained at a few megabytes a second.
_BETWEEN_READS = 0.02


def patience_of(remote: RemoteAttempt) -> float:
    """For `Child.cancel`. In observe mode a server is never ended."""
    return remote.call.dep.settings.cancel_grace if remote.enforcing else 0.0


class Child(asyncio.SubprocessProtocol):
    """Never restarts: whoever owns it starts another.

    Attributes:
        ended: Done, with the reason in words, once no more answers can come.
    """

    _process: asyncio.SubprocessTransport
    _reading: asyncio.Task[None]

    def __init__(self, parse: Parse, hear: Hear) -> None:
        self._parse, self._hear = parse, hear
        self._loop = asyncio.get_running_loop()
        self._output = asyncio.StreamReader(_CHUNK)
        self._writable = asyncio.Event()
        self._exited = asyncio.Event()
        self._waiting: dict[object, tuple[asyncio.Future[tuple[bytes, Json]], Meter]] = {}
        #: Those of the waiting requests that the server may be too busy with to say anything.
        self._working: set[object] = set()
        self._lines_read = 0
        #: The latest responses that the server was sent, which it may print in a log line.
        self._told: deque[bytes] = deque(maxlen=4)
        self.ended: asyncio.Future[str] = self._loop.create_future()

    async def start(self, command: Sequence[str], env: Mapping[str, str], cwd: Path | None) -> None:
        """Raises `Failure`. The server's stderr goes to ours, as far as that is read."""
        try:
            await self._spawn(command, env, cwd)
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", None) or type(error).__name__
            what = getattr(error, "filename", None) or command[0]
            raise refusal(Fault.NOT_SENT, f"cannot start the server: {what}: {why}") from None

    async def _spawn(
        self, command: Sequence[str], env: Mapping[str, str], cwd: Path | None
    ) -> None:
        program, is_posix = command[0], sys.platform != "win32"
        if not is_posix:  # where "npx" is really "npx.cmd"
            program = shutil.which(program, path=env.get("PATH")) or program
        await self._loop.subprocess_exec(
            lambda: self, program, *command[1:], env=env, cwd=cwd, start_new_session=is_posix
        )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self._input = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))
        self._output.set_transport(cast(asyncio.Transport, self._process.get_pipe_transport(1)))
        self._writable.set()
        self._reading = self._loop.create_task(self._read(), context=contextvars.Context())

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            if not self._take_errors(data):
                pipe = cast(asyncio.ReadTransport, self._process.get_pipe_transport(2))
                pipe.pause_reading()
                self._loop.call_later(
                    _BETWEEN_READS, lambda: None if pipe.is_closing() else pipe.resume_reading()
                )
        elif not self.ended.done():
            self._output.feed_data(data)

    def _take_errors(self, data: bytes) -> bool:
        """False while stderr is being dropped."""
        return STDERR.offer(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self._output.feed_eof()
        elif fd == 0:
            self._writable.set()

    def process_exited(self) -> None:
        self._signal(hard=True)  # What it started would outlive it, and keep its pipes open.
        self._exited.set()
        self._loop.call_later(_LAST_WORDS, self._process.close)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    @property
    def alive(self) -> bool:
        return not (self.ended.done() or self._exited.is_set() or self._input.is_closing())

    @property
    def stalled(self) -> bool:
        """Whether the server is not reading what it has been sent."""
        return not self._writable.is_set()

    async def writable(self) -> None:
        """Wait until the server takes input. Raises `Failure` if it never will."""
        while self.alive and not self._writable.is_set():
            await self._writable.wait()
        if not self.alive:
            raise refusal(Fault.NOT_SENT, "the server has exited")

    def write(self, line: bytes) -> None:
        if self.alive:
            self._input.write(line + b"\n")
            if len(line) <= _CHUNK and b'"method"' not in line:
                self._told.append(line)

    async def ask(
        self, request_id: object, line: bytes, meter: Meter, *, is_work: bool = False
    ) -> tuple[bytes, Json]:
        """Send a request at once, and return its response as bytes and parsed. Raises `Failure`."""
        if not self.alive:
            raise refusal(Fault.NOT_SENT, "the server has exited")
        answer: asyncio.Future[tuple[bytes, Json]] = self._loop.create_future()
        self._waiting[request_id] = answer, meter
        if is_work:
            self._working.add(request_id)
        try:
            self.write(line)
            return await answer
        finally:
            self._waiting.pop(request_id, None)
            self._working.discard(request_id)

    async def cancel(self, request_id: object, patience: float) -> None:
        """Cancel a request, and return when the server has seen that or has ended.

        Nothing answers a cancellation, so a ping follows it, to which even an error will do. A
        server that stays mute for `patience`, unless that is 0, and has nothing else to do is
        stuck, and is ended.
        """
        self.write(json.dumps(cancellation(request_id)).encode())
        if patience:
            self._loop.call_later(patience, self._end_if_mute, self._lines_read, patience)
        ping = request_of("ping")
        with contextlib.suppress(Failure):
            await self.ask(ping["id"], json.dumps(ping).encode(), Meter(_LEAST_LINE))

    def _end_if_mute(self, lines_read: int, seconds: float) -> None:
        if self._lines_read == lines_read and not self._working:
            self._end(f"the server was mute for {seconds:g} s after a cancellation")

    async def stop(self) -> None:
        """End the server as the specification says: close its input, then signal it."""
        try:
            self._input.close()
            if not await self._exits():
                self._signal(hard=False)
                await self._exits()
        finally:
            self._end("the server was stopped")
            self._reading.cancel()
        await self._exits()
        self._process.close()

    def terminate(self) -> None:
        """End the server without the patience of `stop`, which is still to be called."""
        self._signal(hard=False)
        self._loop.call_later(_HASTE, lambda: self._signal(hard=True))

    async def _exits(self, seconds: float = _PATIENCE) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._exited.wait()
        return self._exited.is_set()

    def _signal(self, *, hard: bool) -> None:
        if self._exited.is_set():
            return
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self._process.get_pid(), signal.SIGKILL if hard else signal.SIGTERM)

    def _end(self, reason: str) -> None:
        if self.ended.done():
            return
        self.ended.set_result(reason)
        self._writable.set()
        self._signal(hard=True)
        for request_id in list(self._waiting):
            self._settle(request_id, Failure(Fault.TRANSIENT, reason))

    async def _read(self) -> None:
        lines = Lines()
        try:
            while chunk := await self._output.read(_CHUNK):
                caps = [meter.max_bytes for _, meter in self._waiting.values()]
                limit = max(_LEAST_LINE, max(caps, default=DEFAULT_MAX_BYTES))
                found = lines.feed(chunk, limit)
                if (endless := lines.skipping) is not None and endless.id is not None:
                    found.append(endless)
                for line in found:
                    self._lines_read += 1
                    if isinstance(line, Unread):
                        self._lose(line, "the answer is larger than max_bytes")
                    else:
                        for member in unbatched(line):
                            await self._take(member)
            await self._exits(_LAST_WORDS)
        finally:
            status = self._process.get_returncode()
            how = "closed its output" if status is None else f"exited with status {status}"
            self._end(f"the server {how}")

    async def _take(self, line: bytes) -> None:
        try:
            message = self._parse(line)
        except (ValueError, RecursionError):
            if not self._waiting or (found := answer_after_text(line, self._parse)) is None:
                self._lose(Unread.of(line), "the answer is not a whole JSON-RPC message")
                return
            line, message = found
            if any(json.loads(told) == message for told in self._told):
                return
        if "method" in message:
            await self._hear(self, line, message)
            return
        request_id = message.get("id")
        if type(request_id) in (str, int) and (waiter := self._waiting.get(request_id)):
            try:
                waiter[1].feed(line)
            except Violation as violation:
                self._settle(request_id, violation)
            else:
                self._settle(request_id, (line, message))

    def _lose(self, line: Unread, reason: str) -> None:
        """Fail the request that an unreadable line was meant for, if that can be told."""
        request_id: object = line.id
        if request_id is None and len(self._waiting) == 1:
            request_id = next(iter(self._waiting))
        if line.is_answer:
            self._settle(request_id, Violation(reason, executed=Executed.UNKNOWN))

    def _settle(self, request_id: object, ending: Any) -> None:
        answer, _ = self._waiting.pop(request_id, (None, None))
        if answer is None or answer.done():
            return
        if isinstance(ending, Failure):
            answer.set_exception(ending)
        else:
            answer.set_result(ending)
