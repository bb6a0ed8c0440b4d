"""The client's side of `seawall mcp`, which is the same before one server and before a hub."""

from __future__ import annotations

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from seawall._engine.api import Runtime
from seawall._gateway.mcp.messages import LISTEN, Answer, Request
from seawall._policy.faults import Failure
from seawall._policy.limits.memory import Account, footprint, no_room
from seawall._policy.outcome import Executed
from seawall._protocols.common import jsonrpc
from seawall._protocols.common.jsonrpc_errors import INVALID_REQUEST, Malformed
from seawall._protocols.mcp.lines import Unread
from seawall._protocols.mcp.messages import CANCELLED, Json
from seawall._util.clock import detached

#: Requests of the client's, and of the server's, that may await their answers at once.
MAX_OPEN = 1_024

#: Sends the client one line, and returns when it has been taken.
Write = Callable[[bytes], Awaitable[None]]


class StdioFront(ABC):
    """One client's requests to the dependency or hub `name`: read, bounded and answered."""

    def __init__(self, runtime: Runtime, name: str, write: Write) -> None:
        self.runtime, self.name, self.write = runtime, name, write
        #: The task and the method of each request that awaits its answer.
        self._open: dict[object, tuple[asyncio.Task[None], str]] = {}

    @abstractmethod
    async def start(self) -> None:
        """Raises `Failure`."""

    @abstractmethod
    async def answer(self, request: Request) -> Answer:
        """Raises `Failure` or Malformed."""

    @abstractmethod
    def notified(self, notification: Request) -> None:
        """For any but a cancellation."""

    @abstractmethod
    def answered(self, response: Json) -> bool:
        """Pass it to the server that asked. False if none is waiting for it."""

    @abstractmethod
    def terminate(self) -> None:
        """End the servers at once. `stop` follows."""

    async def take(self, line: bytes | Unread) -> None:
        """Act on one line from the client. It waits only while the client is not reading."""
        limits = self.runtime.config.gateway
        try:
            if isinstance(line, Unread):
                reason = f"the message is over {limits.max_body} bytes (max_body)"
                raise Malformed(INVALID_REQUEST, reason)
            request = Request(jsonrpc.loads(line, limits.max_nesting), line)
            if request.is_call:
                self._begin(request)
            elif not request.method:
                self.answered(request.message)
            elif request.method != CANCELLED:
                self.notified(request)
            elif type(id := request.params.get("requestId")) in (str, int) and id in self._open:
                self._open[id][0].cancel()
        except Malformed as bad:
            await self._refuse(line if isinstance(line, Unread) else Unread.of(line), bad)

    async def _refuse(self, line: Unread, bad: Malformed) -> None:
        """Tell whoever waits on this line. An error with no id would leave them waiting."""
        id = line.id if bad.id is None else bad.id
        error = {"code": bad.code, "message": f"the client's answer: {bad.reason}"}
        if not (line.is_answer and self.answered({"id": id, "error": error})):
            is_anothers = id in self._open or (line.is_answer and bad.id is None)
            await self.write(jsonrpc.error(None if is_anothers else id, bad.code, bad.reason))

    def _begin(self, request: Request) -> None:
        if request.id in self._open:
            raise Malformed(INVALID_REQUEST, "this 'id' is in use")
        if len(self._open) >= MAX_OPEN:
            raise Malformed(INVALID_REQUEST, f"{MAX_OPEN} requests are open", request.id)
        task = asyncio.create_task(self._serve(request), context=detached())
        self._open[request.id] = task, request.method
        task.add_done_callback(lambda _: self._close(request.id, task))

    def _close(self, id: object, task: asyncio.Task[Any] | None) -> None:
        if id in self._open and self._open[id][0] is task:
            del self._open[id]

    async def _serve(self, request: Request) -> None:
        with contextlib.closing(Account(self.runtime.memory, None)) as held:
            try:
                if not held.resize(footprint(request.raw)):
                    raise no_room(None)
                answer = await self.answer(request)
                if not held.resize(footprint(answer.raw)):
                    raise no_room(None, Executed.UNKNOWN)
            except Malformed as bad:
                answer = Answer.of_error(request.id, bad.code, bad.reason)
            except Failure as failure:
                answer = Answer.of_failure(request.id, self.name, failure)
            self._close(request.id, asyncio.current_task())
            await self.write(answer.raw)

    async def finish(self, seconds: float) -> None:
        """Give the open requests time to be answered. One that only listens never will be."""
        if calls := [task for task, method in self._open.values() if method != LISTEN]:
            await asyncio.wait(calls, timeout=seconds)

    async def stop(self) -> None:
        for task in (tasks := [task for task, _ in self._open.values()]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
