"""One interchangeable replica of a dependency, and all that is known about it."""

from seawall._config.dependency import Breaker as BreakerSettings
from seawall._policy.breaker import Breaker
from seawall._policy.counters import Histogram, Tally
from seawall._policy.health import Health
from seawall._policy.rest import Rests


class Peer:
    def __init__(self, url: str | None, breaker: BreakerSettings | None) -> None:
        #: None for the implicit peer of a local function.
        self.url = url
        #: The holders of its slots, oldest first, each with the time it took one.
        self.running: dict[object, float] = {}
        self.breaker = Breaker(breaker)
        self.health = Health()
        self.rests = Rests()
        self.attempts = Tally()
        self.latency = Histogram()
        self.ejections = 0

    def oldest_age(self, now: float) -> float:
        return max(0.0, now - next(iter(self.running.values()), now))
