"""An event loop that hurries through its idle time.

Its clock is the waiting, scaled up, plus the CPU time that this process has used. So latencies and
the load on the loop are those of a run in real time, and a busy machine only makes the run longer.
"""

import asyncio
import contextvars
import selectors
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from seawall._engine.context import CLOCK

T = TypeVar("T")


class _Selector(selectors.DefaultSelector):
    def __init__(self, speed: float) -> None:
        super().__init__()
        self._speed = speed
        self.waited = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not timeout:
            return super().select(timeout)
        started, real_timeout = time.monotonic(), timeout / self._speed
        ready = super().select(real_timeout)
        self.waited += min(time.monotonic() - started, real_timeout) * self._speed
        return ready


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, speed: float) -> None:
        self._hurried = _Selector(speed)
        super().__init__(self._hurried)

    def time(self) -> float:
        return time.process_time() + self._hurried.waited


def run(main: Coroutine[Any, Any, T], speed: float) -> T:
    """`asyncio.run`, with waits that pass `speed` times faster, for Seawall as well.

    A speed of 1 keeps the real clock, which is the one that other threads read.
    """
    if speed == 1:
        return asyncio.run(main)
    with asyncio.Runner(loop_factory=lambda: _Loop(speed)) as runner:
        context = contextvars.copy_context()
        context.run(CLOCK.set, runner.get_loop().time)
        return runner.run(main, context=context)
