"""Holds calls to the paces that a dependency has learned, one for each scope that met a 429.

A learned pace may be wrong. So it refuses only low priority, and any other call goes regardless
once it has waited for part of its patience.
"""

import math
from collections.abc import Callable, Hashable, Iterator

from seawall._policy.blame_scope import WHOLE, BlameScope, scope_of
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.limits.limit import HIGH, LOW, Limit, Ticket
from seawall._policy.limits.pace import Pace
from seawall._policy.limits.window import ROUNDING
from seawall._util.bounded import FairMap

MAX_PACES = 1_000
#: The shares of its patience for which a call waits for the pace, and for its turn after a rest.
_FOR_PACE, _FOR_RAMP = 0.5, 0.75


class Paces(Limit):
    """`shared_low` is a second limit, for where low priority waits in one line."""

    shared = False

    def __init__(self, is_everyone: Callable[[BlameScope], bool]) -> None:
        self._is_everyone = is_everyone
        self.by_scope: FairMap[str | None, Pace] = FairMap(MAX_PACES)
        self.shared_low = _SharedLow(self)

    def of(self, ticket: Ticket) -> Iterator[tuple[BlameScope, Pace]]:
        # The first call nested in a guarded one is that call's own request.
        return self.around(ticket) if ticket.loan != 1 else iter(())

    def around(self, ticket: Ticket) -> Iterator[tuple[BlameScope, Pace]]:
        for scope in (*scope_of(ticket.tenant, ticket.skill).with_wider(), WHOLE):
            if (pace := self.by_scope.get(*scope)) is not None:
                yield scope, pace

    def forget_idle(self, now: float) -> None:
        for tenant, skill, pace in list(self.by_scope.items()):
            if pace.is_idle(now):
                self.by_scope.pop(tenant, skill)

    def low_wait(self, ticket: Ticket, ahead: int, now: float, *, shared: bool) -> float:
        own = (pace for scope, pace in self.of(ticket) if self._is_everyone(scope) == shared)
        return max((max(p.low_wait(ahead, now), p.ramp_wait(now)) for p in own), default=0.0)

    def wait(self, ticket: Ticket, now: float) -> float:
        if ticket.priority == LOW:
            return self.low_wait(ticket, 0, now, shared=False)
        usual = ramp = 0.0
        for _, pace in self.of(ticket):
            usual = max(usual, 0.0 if ticket.priority == HIGH else pace.usual_wait(now))
            ramp = max(ramp, pace.ramp_wait(now))
        if ticket.patience is not None:
            since, seconds = ticket.patience
            usual = min(usual, since + seconds * _FOR_PACE - now)
            ramp = min(ramp, since + seconds * _FOR_RAMP - now)
        return wait if (wait := max(usual, ramp)) > ROUNDING else 0.0

    def parks_until(self, ticket: Ticket, wait: float, now: float) -> float:
        """When its own patience may let it go. Until then it waits as its group does."""
        since, seconds = ticket.patience or (now, 0.0)
        ends = (since + seconds * share for share in (_FOR_PACE, _FOR_RAMP))
        return next((at for at in ends if at > now + ROUNDING), math.inf)

    def group_of(self, ticket: Ticket) -> Hashable:
        return ticket.priority, *(scope for scope, _ in self.of(ticket))

    def refusal(self, ticket: Ticket, ahead: int, patience: float, now: float) -> Failure | None:
        if ticket.priority == LOW:
            wait = self.low_wait(ticket, ahead, now, shared=False)
            return _refusal(wait, patience, tenant_only=ticket.tenant is not None)
        ticket.patience = ticket.patience or (now, patience)
        return None

    def acquire(self, ticket: Ticket, now: float) -> None:
        for _, pace in self.of(ticket):
            pace.sent(ticket.priority == LOW, now)

    def let_through(self, ticket: Ticket, now: float) -> None:
        """The provider counts it, so learning must too."""
        self.acquire(ticket, now)


class _SharedLow(Limit):
    shared = True

    def __init__(self, paces: Paces) -> None:
        self._low_wait = paces.low_wait

    def wait(self, ticket: Ticket, now: float) -> float:
        return self._low_wait(ticket, 0, now, shared=True) if ticket.priority == LOW else 0.0

    def refusal(self, ticket: Ticket, ahead: int, patience: float, now: float) -> Failure | None:
        if ticket.priority != LOW:
            return None
        return _refusal(self._low_wait(ticket, ahead, now, shared=True), patience)

    def acquire(self, ticket: Ticket, now: float) -> None:
        """`Paces` counts it."""


def _refusal(wait: float, patience: float, *, tenant_only: bool = False) -> Failure | None:
    if wait <= patience:
        return None
    reason = "its rate limit leaves no room for a call of low priority"
    return refusal(Fault.RESTING, reason, wait, tenant_only=tenant_only, limit="pace")
