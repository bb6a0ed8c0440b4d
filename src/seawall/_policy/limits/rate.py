"""The `rate` of a dependency, and that of each of its tenants. Every attempt counts."""

import math
from collections.abc import Callable, Sequence

from seawall._config.dependency import DependencySettings
from seawall._config.limits import PRIORITIES, Rate
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.limits.limit import LOW, Limit, Ticket
from seawall._policy.limits.window import Window
from seawall._util.bounded import BoundedMap

#: Past this many, the tenant that called longest ago starts afresh.
MAX_TENANTS = 100_000
#: The seconds that each 429 adds to a window's margin, and the most, as a share of its period.
_WIDER_BY, _WIDEST = 0.015, 0.04


def _in_whole_calls(rate: Rate) -> Rate:
    """Half a call a second is one call in two seconds."""
    calls = max(1, math.floor(rate.amount))
    return Rate(calls, rate.seconds * calls / rate.amount)


class RateLimit(Limit):
    """For all tenants together."""

    shared = waits_out_rests = True

    def __init__(self) -> None:
        self.windows: list[Window] = []
        #: Then no call really waits, so the queue that there would be is reckoned instead.
        self.observing = False
        #: Makes the window of a tenant, or with None of all. A fleet puts its own in its place.
        self.make_window: Callable[[str | None, Rate], Window] = lambda _, rate: Window(rate)

    def share(self, make_window: Callable[[str | None, Rate], Window]) -> None:
        """Before the first call: count in windows that others count in too."""
        self.make_window = make_window
        self.windows = [make_window(None, window.rate) for window in self.windows]

    def _windows(
        self, tenant: str | None, rates: Sequence[Rate], before: Sequence[Window] = ()
    ) -> list[Window]:
        """One for each period, with its lowest rate. One that was there before keeps its count."""
        kept = {window.rate.seconds: window for window in before}
        lowest = {rate.seconds: rate for rate in sorted(map(_in_whole_calls, rates), reverse=True)}
        windows = []
        for seconds, rate in lowest.items():
            windows.append(kept.get(seconds) or self.make_window(tenant, rate))
            windows[-1].rate = rate
        return windows

    def configure(self, settings: DependencySettings) -> bool:
        """Returns whether there is any rate."""
        self.windows = self._windows(None, settings.rate, self.windows)
        return bool(self.windows)

    def wait(self, ticket: Ticket, now: float) -> float:
        return self._longest(ticket, 0, now)[0]

    def refusal(self, ticket: Ticket, ahead: int, patience: float, now: float) -> Failure | None:
        wait, rate = self._longest(ticket, ahead, now)
        if wait <= patience:
            return None
        whose, limit = ("its", "rate") if self.shared else ("the tenant's", "tenant_rate")
        reason = f"{whose} rate of {rate} is used up"
        return refusal(Fault.RESTING, reason, wait, tenant_only=not self.shared, limit=limit)

    def acquire(self, ticket: Ticket, now: float) -> None:
        for window in self._of(ticket, now):
            if self.observing and self._wait_in(window, ticket, 0, now):
                gap = window.crowd * window.rate.seconds / window.rate.amount
                window.backlog = tuple(
                    max(until, now) + gap * (priority >= ticket.priority)
                    for priority, until in enumerate(window.backlog or (now,) * len(PRIORITIES))
                )
            window.add(1, now)

    def throttled(self) -> None:
        """The provider has refused a call within the rate, perhaps for calls that came bunched."""
        for window in self.windows:
            most = min(_WIDEST, 10 * _WIDER_BY / window.rate.seconds)
            window.extra = min(most, window.extra + _WIDER_BY / window.rate.seconds)

    def _of(self, ticket: Ticket, now: float) -> Sequence[Window]:
        # The first call nested in a guarded one is that call's own request.
        return () if ticket.loan == 1 else self.windows

    def _longest(self, ticket: Ticket, ahead: int, now: float) -> tuple[float, Rate | None]:
        longest, rate = 0.0, None
        for window in self._of(ticket, now):
            if (wait := self._wait_in(window, ticket, ahead, now)) > longest:
                longest, rate = wait, window.rate
        return longest, rate

    def _wait_in(self, window: Window, ticket: Ticket, ahead: int, now: float) -> float:
        wait = window.wait(1 + math.floor(ahead * window.crowd), now, low=ticket.priority == LOW)
        if self.observing and window.backlog:
            return max(wait, window.backlog[ticket.priority] - now)
        return wait


class TenantRateLimit(RateLimit):
    """For each tenant. It keeps nothing for one whose windows have emptied."""

    shared = waits_out_rests = False

    def __init__(self) -> None:
        super().__init__()
        self.tenants: BoundedMap[str, list[Window]] = BoundedMap(MAX_TENANTS)
        self._usual: Sequence[Rate] = ()
        self._own: dict[str, Sequence[Rate]] = {}

    def configure(self, settings: DependencySettings) -> bool:
        before, self._usual = (self._usual, self._own), settings.per_tenant.rate
        self._own = {name: settings.tenant_cap(name).rate for name in settings.tenant}
        for tenant, windows in self.tenants.items() if before != (self._usual, self._own) else ():
            windows[:] = self._windows(tenant, self._own.get(tenant, self._usual), windows)
        return bool(self._usual) or any(self._own.values())

    def parks_until(self, ticket: Ticket, wait: float, now: float) -> float:
        return now + wait

    def _of(self, ticket: Ticket, now: float) -> Sequence[Window]:
        tenant = ticket.tenant
        if tenant is None or ticket.loan == 1 or not self._own.get(tenant, self._usual):
            return ()
        if (windows := self.tenants.get(tenant)) is None:
            self._forget_idle(now)
            windows = self._windows(tenant, self._own.get(tenant, self._usual))
        self.tenants.put(tenant, windows)
        return windows

    def _forget_idle(self, now: float) -> None:
        while self.tenants:
            tenant, windows = next(iter(self.tenants.items()))
            if not all(window.is_empty(now) for window in windows):
                return
            del self.tenants[tenant]
