"""When a server that has ended, or that could not be reached, is tried again."""

import asyncio
from collections.abc import Callable

from seawall._util.backoff import exponential
from seawall._util.clock import detached

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 30.0
#: A run this long shows that the server is not crashing at start.
_STEADY = 10.0


class Restarts:
    #: How many runs in a row have ended, since the last steady one began.
    failures = 0
    _timer: asyncio.TimerHandle | None = None

    def pause_after(self, lived: float) -> float:
        """Count a run that has ended after so many seconds, and return the pause to follow."""
        earlier = 0 if lived >= _STEADY else self.failures
        self.failures = earlier + 1
        return exponential(FIRST_PAUSE, LONGEST_PAUSE, earlier)

    def later(self, pause: float, restart: Callable[[], object]) -> None:
        self.cancel()
        self._timer = asyncio.get_running_loop().call_later(pause, restart, context=detached())

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
