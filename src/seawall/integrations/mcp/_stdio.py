"""Stdio: a transport for the SDK that caps what it reads and tells whose answer was broken."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import anyio
from anyio.abc import ObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp.types import (
    CONNECTION_CLOSED,
    ErrorData,
    JSONRPCError,
    JSONRPCNotification,
    JSONRPCRequest,
    RequestId,
)
from pydantic import ValidationError

from seawall._config.dependency import DependencySettings
from seawall._content.limits import Meter
from seawall._content.violation import Violation
from seawall._policy.faults import Failure
from seawall._policy.outcome import Executed
from seawall._protocols.mcp.messages import CANCELLED, Json
from seawall.integrations._mcp_process import Child
from seawall.integrations.mcp._sdk import jsonrpc_message_adapter
from seawall.integrations.mcp._sending import SENDING, Sending


@asynccontextmanager
async def stdio_transport(
    settings: DependencySettings, on_end: Callable[[], object]
) -> AsyncIterator[Any]:
    assert settings.command is not None
    to_sdk, from_server = anyio.create_memory_object_stream[SessionMessage](0)
    pipe = _Pipe(to_sdk)
    env = get_default_environment() | settings.environment()
    with to_sdk, from_server:
        child = pipe.child = Child(_parse, pipe.hear)
        await child.start(settings.command, env, settings.working_dir)
        child.ended.add_done_callback(lambda _: on_end())
        try:
            yield from_server, pipe
        finally:
            with anyio.CancelScope(shield=True):
                await child.stop()
            for task in pipe.tasks:
                task.cancel()


def _parse(line: bytes) -> Json:
    message = json.loads(line)
    if not isinstance(message, dict):
        raise ValueError("not an object")
    return message


class _Pipe:
    """The SDK's write stream. `send` runs in the task that sends, and never waits."""

    child: Child

    def __init__(self, to_sdk: ObjectSendStream[SessionMessage]) -> None:
        self._to_sdk = to_sdk
        self._asking: dict[RequestId, asyncio.Task[None]] = {}
        self.tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    async def aclose(self) -> None:
        return None

    async def send(self, item: SessionMessage, /) -> None:
        message = item.message
        line = message.model_dump_json(by_alias=True, exclude_unset=True).encode()
        if isinstance(message, JSONRPCRequest):
            sending = SENDING.get() or Sending(Meter())
            self._asking[message.id] = self._spawn(self._ask(message.id, line, sending))
        elif isinstance(message, JSONRPCNotification) and message.method == CANCELLED:
            if asking := self._asking.pop((message.params or {})["requestId"], None):
                asking.cancel()
        else:
            self.child.write(line)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    async def _ask(self, request_id: RequestId, line: bytes, sending: Sending) -> None:
        sent = False
        sending.stopped.clear()
        sending.hang_up = self._asking[request_id].cancel
        try:
            await self.child.writable()
            sent = True
            _, answer = await self.child.ask(request_id, line, sending.meter, is_work=True)
            message = jsonrpc_message_adapter.validate_python(answer, by_name=False)
        except asyncio.CancelledError:
            if sent:
                await self.child.cancel(request_id, sending.patience)
            raise
        except (Failure, ValidationError) as error:
            invalid = Violation("the answer is not a JSON-RPC response", executed=Executed.UNKNOWN)
            sending.fail(error if isinstance(error, Failure) else invalid)
            lost = ErrorData(code=CONNECTION_CLOSED, message="No answer from the server")
            message = JSONRPCError(jsonrpc="2.0", id=request_id, error=lost)
        finally:
            self._asking.pop(request_id, None)
            sending.hang_up = None
            sending.stopped.set()
        await self._deliver(SessionMessage(message))

    async def hear(self, child: Child, line: bytes, message: Json) -> None:
        with suppress(ValidationError):
            heard = jsonrpc_message_adapter.validate_python(message, by_name=False)
            await self._deliver(SessionMessage(heard))

    async def _deliver(self, message: SessionMessage) -> None:
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            await self._to_sdk.send(message)
