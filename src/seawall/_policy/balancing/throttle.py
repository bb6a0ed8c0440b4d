"""What holds calls back from one peer, besides its own breaker: rests, and narrower breakers."""

import math
from collections import deque
from collections.abc import Iterator

from seawall._policy.blame_scope import WHOLE, BlameScope, scope_of
from seawall._policy.breaker import CLOSED, Breaker
from seawall._util.bounded import FairMap

FIRST_REST = 1.0
LONGEST_DEFAULT_REST = 30.0
#: For one peer's rests, and again for its breakers. An entry weighs more for long names.
MAX_SCOPES = 10_000
#: What nobody has added to for this long, and holds nobody back, is forgotten.
_IDLE = 600.0
#: Recent calls, oldest first, and whether each failed or was slow.
Endings = deque[tuple[BlameScope, bool]]


class Throttle:
    __slots__ = ("next", "only", "until", "why")

    def __init__(self) -> None:
        self.until = 0.0
        self.next = FIRST_REST
        #: The cause, where it is not a rate limit.
        self.why = ""
        #: Who met the 429, if everyone rests only because nobody else has been seen.
        self.only: BlameScope | None = None

    def extend(self, retry_after: float | None, longest: float, now: float) -> None:
        """Rest as asked, or for 1 s doubling to 30 s. The later expiry wins."""
        if retry_after is None:
            if now < self.until:
                return  # Calls that were already in flight are no news.
            retry_after, self.next = self.next, min(self.next * 2, LONGEST_DEFAULT_REST)
        self.until = max(self.until, now + min(retry_after, longest))


class ScopedBreaker(Breaker):
    def __init__(self) -> None:
        super().__init__()
        self.endings: Endings = deque()
        self.heard_at = -math.inf


class Throttles:
    __slots__ = ("_sweep_at", "breakers", "endings", "everyone", "rests", "unsettled")

    def __init__(self) -> None:
        self.everyone = Throttle()
        self.rests: FairMap[str | None, Throttle] = FairMap(MAX_SCOPES)
        #: Only for scopes that have failed lately.
        self.breakers: FairMap[str | None, ScopedBreaker] = FairMap(MAX_SCOPES)
        #: The evidence behind the peer's own breaker. Empty while none of it is bad.
        self.endings: Endings = deque()
        #: False while there is nothing to look up, which is nearly always.
        self.unsettled = False
        self._sweep_at = -math.inf

    def until(self, tenant: str | None, skill: str | None = None) -> float:
        return self.longest(tenant, skill)[1].until if self.rests.weight else self.everyone.until

    def longest(self, tenant: str | None, skill: str | None) -> tuple[BlameScope, Throttle]:
        """Of the rests that concern such a call, the one that ends last."""
        longest = WHOLE, self.everyone
        for scope in scope_of(tenant, skill).with_wider():
            if (rest := self.rests.get(*scope)) is not None and rest.until > longest[1].until:
                longest = scope, rest
        return longest

    def breakers_of(self, scope: BlameScope) -> Iterator[tuple[BlameScope, ScopedBreaker]]:
        for wider in scope.with_wider() if self.breakers.weight else ():
            if (breaker := self.breakers.get(*wider)) is not None:
                yield wider, breaker

    def refusing(
        self, tenant: str | None, skill: str | None, now: float
    ) -> tuple[BlameScope, ScopedBreaker] | None:
        """The breaker that keeps such a call from this peer, if there is one."""
        own = self.breakers_of(scope_of(tenant, skill))
        return next((pair for pair in own if not pair[1].admits(now)), None)

    def admit(self, tenant: str | None, skill: str | None, now: float) -> bool:
        if not self.unsettled:
            return True
        return self.until(tenant, skill) <= now and self.refusing(tenant, skill, now) is None

    def rest_of(self, scope: BlameScope) -> Throttle:
        """The rest to extend."""
        self.unsettled = True
        if scope == WHOLE:
            return self.everyone
        rest = self.rests.get(*scope) or Throttle()
        self.rests.put(*scope, rest, scope.weight)
        return rest

    def breaker_of(self, scope: BlameScope, now: float) -> ScopedBreaker:
        self.unsettled = True
        breaker = self.breakers.get(*scope) or ScopedBreaker()
        breaker.heard_at = now
        self.breakers.put(*scope, breaker, scope.weight)
        return breaker

    def served(self, own: BlameScope, now: float) -> None:
        """A success after a rest starts the doubling over."""
        for scope in own.with_wider() if self.rests.weight else ():
            if (rest := self.rests.get(*scope)) is not None and rest.until <= now:
                self.rests.pop(*scope)
        if now >= self._sweep_at:
            self._sweep_at = now + _IDLE / 10
            self._forget_idle(now - _IDLE)
        if self.everyone.until <= now:
            self.everyone.next = FIRST_REST
            self.unsettled = bool(self.rests.weight or self.breakers.weight or self.endings)

    def open_breakers(self) -> list[tuple[BlameScope, ScopedBreaker]]:
        every = self.breakers.items()
        return [(BlameScope(tenant, skill), b) for tenant, skill, b in every if b.state != CLOSED]

    def _forget_idle(self, before: float) -> None:
        for tenant, skill, rest in list(self.rests.items()):
            if rest.until < before:
                self.rests.pop(tenant, skill)
        for tenant, skill, breaker in list(self.breakers.items()):
            if max(breaker.heard_at, breaker.until) < before:
                self.breakers.pop(tenant, skill)
