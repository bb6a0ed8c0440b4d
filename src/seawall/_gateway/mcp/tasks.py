"""A call that becomes a task keeps its slot until the task ends."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from seawall._engine.api import Attempt
from seawall._gateway.mcp.messages import Answer, Request
from seawall._policy.faults import Failure, Fault
from seawall._protocols.mcp.messages import VERSION_KEY, Json, object_in
from seawall._protocols.mcp.revisions import CAPABILITIES_KEY
from seawall._util.clock import detached

#: Sends a request of the gateway's own to one peer, in a caller's session. Raises `Failure`.
Ask = Callable[[Request], Awaitable[Answer]]

#: The slot is freed after this long, and after this long with no word of the task.
MAX_SECONDS, MAX_SILENCE = 3600.0, 60.0
#: The pause between polls is what the server suggests, within these.
_LEAST_PAUSE, _LONGEST_PAUSE = 1.0, 15.0
_EXTENSION = "io.modelcontextprotocol/tasks"


def may_become_a_task(request: Request) -> bool:
    extensions = object_in(object_in(request.meta, CAPABILITIES_KEY), "extensions")
    return "task" in request.params or _EXTENSION in extensions


def has_ended(task: Json) -> bool:
    return task.get("status") in ("completed", "failed", "cancelled")


class TaskSlots:
    """The slots that one server's tasks hold.

    The caller's own requests often show a task's end first. But it need never ask, or may ask
    another gateway, so each task is also polled.
    """

    def __init__(self) -> None:
        self._held: dict[tuple[str | None, str], tuple[Callable[[], None], asyncio.Task[None]]] = {}

    def hold(self, attempt: Attempt, request: Request, task: Json, ask: Ask) -> None:
        name = attempt.call.tenant, task["taskId"]
        if has_ended(task) or name in self._held:
            return
        params = {"taskId": task["taskId"]}
        if (version := request.meta.get(VERSION_KEY)) is not None:
            params["_meta"] = {
                VERSION_KEY: version,
                CAPABILITIES_KEY: {"extensions": {_EXTENSION: {}}},
            }
        polling = asyncio.create_task(_poll(ask, params, _pause_of(task)), context=detached())
        polling.add_done_callback(lambda _: None if polling.cancelled() else self.ended(*name))
        self._held[name] = attempt.hold(), polling

    def ended(self, tenant: str | None, id_: str) -> None:
        if (held := self._held.pop((tenant, id_), None)) is not None:
            release, polling = held
            release()
            polling.cancel()

    def close(self) -> None:
        """The tasks go on at their server, where the next gateway finds them."""
        for name in list(self._held):
            self.ended(*name)


def _pause_of(task: Json) -> float:
    millis = task.get("pollIntervalMs", task.get("pollInterval"))
    seconds = min(millis, _LONGEST_PAUSE * 1000) / 1000 if isinstance(millis, int | float) else 0
    return max(_LEAST_PAUSE, seconds)


async def _poll(ask: Ask, params: Json, pause: float) -> None:
    """Returns when the task has ended, or the server does not know it, or a bound is reached."""
    loop = asyncio.get_running_loop()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(MAX_SECONDS), asyncio.timeout(MAX_SILENCE) as silence:
            while True:
                await asyncio.sleep(pause)
                try:
                    answer = await ask(Request.own("tasks/get", params))
                except Failure:
                    continue
                if (task := answer.result) is not None:
                    if has_ended(task):
                        return
                    pause = _pause_of(task)
                    silence.reschedule(loop.time() + MAX_SILENCE)
                elif (failure := answer.failure()) and failure.fault is Fault.CALLER:
                    return
