"""One peer's circuit breaker.

The window counts calls, not seconds, so the same settings trip at 0.2 calls/s and at 2,000. Each
change of state starts a new epoch, and a result only counts in the epoch that admitted its call.
"""

from enum import StrEnum

from seawall._config.dependency import Breaker as BreakerSettings
from seawall._policy.faults import Fault

#: The epoch of a call that went past the breaker. Its result changes nothing.
NO_EPOCH = -1


class BreakerState(StrEnum):
    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half_open"


CLOSED, OPEN, HALF_OPEN = BreakerState.CLOSED, BreakerState.OPEN, BreakerState.HALF_OPEN


class Breaker:
    """Finds reasons to trip. The router decides whether a reason opens it."""

    def __init__(self, settings: BreakerSettings | None) -> None:
        self.settings = settings
        self.state = CLOSED
        self.epoch = 0
        #: When the state last changed, why it opened, and when the next probe may go.
        self.since: float | None = None
        self.cause = ""
        self.until = 0.0
        self.probing = False
        self._forget()

    def _forget(self) -> None:
        self._in_a_row = self._unsent_in_a_row = self._seen = 0
        # The window, as one bit for each call with the newest lowest.
        self._failed = self._slow = 0

    def admits(self, now: float) -> bool:
        return self.state is CLOSED or (now >= self.until and not self.probing)

    def start_probe(self, now: float) -> None:
        if self.state is OPEN:
            self._become(HALF_OPEN, now)
        self.probing = True

    def open(self, cause: str, until: float, now: float) -> None:
        self._become(OPEN, now)
        self.cause, self.until = cause, until

    def close(self, now: float) -> None:
        self._become(CLOSED, now)
        self.cause = ""

    def _become(self, state: BreakerState, now: float) -> None:
        self.state, self.since, self.probing = state, now, False
        self.epoch += 1
        self._forget()

    def is_slow(self, latency: float) -> bool:
        rules = self.settings
        return rules is not None and rules.slow_after is not None and latency > rules.slow_after

    def count(self, fault: Fault | None, latency: float) -> str | None:
        """Count a success (None) or a fault against the peer. Returns a reason to trip, if any."""
        rules = self.settings
        if rules is None:
            return None
        if fault is None:
            self._in_a_row = self._unsent_in_a_row = 0
            if not self._failed and rules.slow_after is None:
                self._seen += 1
                return None
        elif fault is Fault.NOT_SENT:
            self._unsent_in_a_row += 1
            if self._unsent_in_a_row >= rules.failures:
                return f"{self._unsent_in_a_row} calls in a row could not be sent"
            return None
        else:
            self._unsent_in_a_row = 0
            self._in_a_row += 1
        mask = (1 << rules.window) - 1
        self._failed = (self._failed << 1 | (fault is not None)) & mask
        self._slow = (self._slow << 1 | self.is_slow(latency)) & mask
        self._seen += 1
        return self._reason_to_trip(rules)

    def _reason_to_trip(self, rules: BreakerSettings) -> str | None:
        if self._in_a_row >= rules.failures:
            return f"{self._in_a_row} failures in a row"
        if self._seen < rules.window:
            return None
        if (failed := self._failed.bit_count()) / rules.window >= rules.failure_rate:
            return f"{failed} of the last {rules.window} calls failed"
        if (slow := self._slow.bit_count()) / rules.window >= rules.slow_rate:
            return f"{slow} of the last {rules.window} calls took over {rules.slow_after:g} s"
        return None
