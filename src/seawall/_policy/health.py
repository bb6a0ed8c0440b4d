"""What one peer's recent calls say about it."""

from collections import deque

_RECENT = 64
_ENOUGH_FOR_P95 = 3


class Health:
    def __init__(self) -> None:
        #: Latencies of recent successes.
        self.latencies: deque[float] = deque(maxlen=_RECENT)
        #: A moving average of judges' scores, from 0 to 1.
        self.quality = 1.0

    def p95(self) -> float | None:
        if len(self.latencies) < _ENOUGH_FOR_P95:
            return None
        return sorted(self.latencies)[int(len(self.latencies) * 0.95)]

    def judged(self, score: float) -> None:
        self.quality += (score - self.quality) * 0.2
