"""One run of a coroutine at a time, shared by all who want its result."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, Generic, TypeVar

from seawall._util.clock import detached

T = TypeVar("T")


class SingleFlight(Generic[T]):
    """For one event loop. The run has no caller's tenant or budget, and outlives any that leave."""

    __slots__ = ("task",)

    def __init__(self) -> None:
        #: The run in progress.
        self.task: asyncio.Task[T] | None = None

    def start(
        self, work: Callable[[], Coroutine[Any, Any, T]], context: Context | None = None
    ) -> asyncio.Task[T]:
        """The run in progress, or else a new one."""
        if self.task is None or self.task.done():
            self.task = asyncio.create_task(work(), context=context or detached())
            self.task.add_done_callback(self._landed)
        return self.task

    async def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """`start`, and wait for the result."""
        return await asyncio.shield(self.start(work))

    def cancel(self) -> None:
        if self.task is not None:
            self.task.cancel()

    async def stop(self) -> None:
        """`cancel`, and wait for the run to end."""
        if self.task is not None and self.task.cancel():
            await asyncio.wait([self.task])

    def _landed(self, task: asyncio.Task[T]) -> None:
        if self.task is task:
            self.task = None
        if not task.cancelled():
            task.exception()  # Everyone may have left, and asyncio would log its text.
