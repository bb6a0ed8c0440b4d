"""Tools for testing code that uses Seawall."""

import math
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from seawall._sim.faults_in_walls import Faults
from seawall._sim.loop import VirtualLoop, run_virtual

__all__ = ["Faults", "run"]

T = TypeVar("T")

# A wall at module level remembers times from the last run, so the next must not start earlier.
_latest = 0.0


def run(main: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, on virtual time: sleeps, timeouts and cooldowns take no real time.

    While a sync function runs on a thread, time passes at its real rate for up to a second; after
    that the thread counts as hung. Real sockets do not mix with virtual time.
    """
    global _latest
    loop = VirtualLoop(float(math.ceil(max(_latest, time.monotonic()))))
    try:
        return run_virtual(main, loop)
    finally:
        _latest = max(_latest, loop.time())
