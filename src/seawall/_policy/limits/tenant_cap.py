"""A cap on each tenant's running calls, and on how many more may wait."""

import math
from collections.abc import Callable
from typing import Self

from seawall._config.dependency import DependencySettings
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.limits.bulkhead import time_to_a_slot
from seawall._policy.limits.limit import Limit, Ticket


class TenantCaps(Limit):
    """It is its own `Permit`, and keeps nothing for a tenant that has no calls."""

    shared = False

    def __init__(self, usual_hold: Callable[[], float | None]) -> None:
        self.running: dict[str | None, int] = {}
        self._usual_hold = usual_hold
        self._usual: tuple[int | None, int] = None, 0
        self._own: dict[str | None, tuple[int | None, int]] = {}

    def configure(self, settings: DependencySettings) -> bool:
        """Returns whether any tenant has a cap."""
        caps = {name: settings.tenant_cap(name) for name in settings.tenant}
        self._usual = settings.per_tenant.slots, settings.per_tenant.queue
        self._own = {None: (None, 0)}
        self._own.update({name: (cap.slots, cap.queue) for name, cap in caps.items()})
        return any(cap.slots for cap in (settings.per_tenant, *caps.values()))

    def wait(self, ticket: Ticket, now: float) -> float:
        slots = self._own.get(ticket.tenant, self._usual)[0]
        is_free = slots is None or ticket.loan or self.running.get(ticket.tenant, 0) < slots
        return 0.0 if is_free else math.inf

    def parks_until(self, ticket: Ticket, wait: float, now: float) -> float:
        return now + wait

    def refusal(self, ticket: Ticket, ahead: int, patience: float, now: float) -> Failure | None:
        return None if ticket.loan else self.at_cap(ticket.tenant, ahead, may_wait=patience > 0)

    def at_cap(self, tenant: str | None, waiting: int, *, may_wait: bool) -> Failure | None:
        slots, queue = self._own.get(tenant, self._usual)
        if slots is None or self.running.get(tenant, 0) + waiting < slots + queue * may_wait:
            return None
        again = time_to_a_slot(self._usual_hold(), 0.0, waiting if queue else 0, slots)
        reason = f"the tenant is at its cap of {slots}"
        return refusal(Fault.BUSY, reason, again, tenant_only=True, limit="tenant_slots")

    def acquire(self, ticket: Ticket, now: float) -> Self | None:
        tenant = ticket.tenant
        if tenant is None or ticket.loan:
            return None
        self.running[tenant] = self.running.get(tenant, 0) + 1
        return self

    def settle(self, ticket: Ticket, now: float) -> None:
        if left := self.running.pop(ticket.tenant) - 1:
            self.running[ticket.tenant] = left
