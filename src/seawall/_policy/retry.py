"""Back-off, and the token bucket that keeps retries from multiplying an outage.

Calls pay into the bucket, so retries stay a share of traffic at high rates. Time pays into it too,
so a dependency that is called once a minute can still retry.
"""

from random import Random

from seawall._config.dependency import Retry, RetryBudget


def backoff(settings: Retry, retries_so_far: int, rng: Random) -> float:
    """Seconds before the next attempt: doubling, with the upper half left to chance."""
    return min(settings.max, settings.base * 2.0**retries_so_far) * rng.uniform(0.5, 1.0)


class RetryBucket:
    """Deposits are worked out when a token is wanted, so a call that succeeds pays nothing."""

    def __init__(self, settings: RetryBudget) -> None:
        self.settings = settings
        self._tokens = float(settings.burst)
        self._calls = 0
        self._at: float | None = None

    def take(self, calls: int, now: float) -> bool:
        """Take a token. `calls` is the dependency's running total of calls that reached a peer."""
        rules = self.settings
        elapsed = 0.0 if self._at is None else max(0.0, now - self._at)
        earned = (calls - self._calls) * rules.ratio + elapsed * rules.per_second
        self._tokens = min(rules.burst, self._tokens + earned)
        self._calls, self._at = calls, now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True

    def give_back(self) -> None:
        self._tokens += 1
