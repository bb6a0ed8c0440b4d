"""The `Limit`s of a model provider: `tokens` and `spend`, and what its own headers allow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from seawall._config.limits import Rate
from seawall._engine.api import Attempt, DependencyState
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.limits.limit import LOW, Limit
from seawall._policy.limits.rate import MAX_TENANTS
from seawall._policy.limits.spend import Account, TokenQuota
from seawall._policy.limits.window import Window
from seawall._policy.purse import Cost
from seawall._policy.rate_headers import token_quota_in
from seawall._services.spend.bill import Bill
from seawall._util.bounded import BoundedMap
from seawall._util.clock import now as clock

#: An attempt's bill, or None if it is not on a model.
Bills = Callable[[Attempt], Bill | None]
_MAX_QUOTAS = 10_000


class Accounts:
    """Those of a dependency and of its tenants. Use them under `lock`."""

    def __init__(self, dep: DependencyState) -> None:
        self._dep = dep
        self.own = Account(None)
        self.tenants: BoundedMap[str, Account] = BoundedMap(MAX_TENANTS)

    @property
    def lock(self) -> Any:
        return self._dep.admission.lock

    def configure(self) -> None:
        with self.lock:
            for account in (self.own, *self.tenants.values()):
                self._configure(account)
            for _, window in self.own.meters:
                window.add(0.0, clock())  # A shared one then reads the store, ahead of any call.

    def _configure(self, account: Account) -> None:
        settings, tenant = self._dep.settings, account.tenant
        allowed = settings if tenant is None else settings.tenant_cap(tenant)
        account.configure(allowed, partial(self._window, tenant))

    def _window(self, tenant: str | None, unit: str, rate: Rate) -> Window:
        fleet = self._dep.runtime.services.get("rates")
        return Window(rate) if fleet is None else fleet.window(self._dep, unit, tenant, rate)

    def of(self, tenant: str, now: float) -> Account:
        if (account := self.tenants.get(tenant)) is None:
            while self.tenants and next(iter(self.tenants.values())).is_idle(now):
                self.tenants.popitem(last=False)
            self._configure(account := Account(tenant))
        self.tenants.put(tenant, account)
        return account


@dataclass(slots=True)
class _Reservation:
    accounts: Accounts
    bill: Bill
    replace: Callable[[Cost, float], None]

    def settle(self, ticket: Any, now: float) -> None:
        with self.accounts.lock:
            self.replace(self.bill.used(ticket), now)


class SpendLimit(Limit):
    """For all tenants together if it is `shared`, and otherwise for each.

    A call that a spent budget has no room for is let through to be refused at once, since one that
    had begun to wait would otherwise stay in the queue, and hold up those behind it.
    """

    accounts: Accounts

    def __init__(self, bills: Bills, *, shared: bool) -> None:
        self._bills, self.shared = bills, shared

    def _account(self, ticket: Attempt, now: float) -> tuple[Account, Bill] | None:
        if (bill := self._bills(ticket)) is None:
            return None
        if self.shared:
            return self.accounts.own, bill
        return None if ticket.tenant is None else (self.accounts.of(ticket.tenant, now), bill)

    def _may_wait(self, ticket: Attempt, now: float) -> tuple[Account, Cost] | None:
        if (found := self._account(ticket, now)) is None:
            return None
        account, bill = found
        bill.asked_at = min(bill.asked_at, now)
        bill.refused = bill.refused or account.spent(bill.most, bill.asked_at, now)
        return None if bill.refused else (account, bill.most)

    def wait(self, ticket: Any, now: float) -> float:
        with self.accounts.lock:
            found = self._may_wait(ticket, now)
            return found[0].wait(found[1], now, low=ticket.priority == LOW) if found else 0.0

    def refusal(self, ticket: Any, ahead: int, patience: float, now: float) -> Failure | None:
        with self.accounts.lock:
            found = self._may_wait(ticket, now)
            return found and found[0].refusal(found[1], patience, now, low=ticket.priority == LOW)

    def acquire(self, ticket: Any, now: float) -> _Reservation | None:
        with self.accounts.lock:
            if (found := self._account(ticket, now)) is None:
                return None
            account, bill = found
            if bill.refused and not ticket.call.dep.observing:
                return None
            return _Reservation(self.accounts, bill, account.reserve(bill.most, now))


class ProviderTokens(Limit):
    """Holds calls back while the provider's headers say that its tokens have run out.

    Providers count for each key and model, and tenants may bring their own keys.
    """

    shared = False

    def __init__(self, bills: Bills) -> None:
        self._bills = bills
        self._quotas: BoundedMap[tuple[str | None, str], TokenQuota] = BoundedMap(_MAX_QUOTAS)

    def heard(self, attempt: Attempt, bill: Bill, now: float) -> bool:
        """Under the lock. Returns whether the headers said anything."""
        if (quota := token_quota_in(bill.report.headers)) is None:
            return False
        key, told_at = (attempt.tenant, attempt.skill), attempt.answered_at or now
        known = self._quotas.get(key)
        if known is None or known.told_at <= told_at:
            later = (other for other, at in attempt.peer.running.items() if at > attempt.started)
            unseen = sum(
                self._tokens(other)
                for other in later
                if isinstance(other, Attempt) and (other.tenant, other.skill) == key
            )
            told = TokenQuota(quota.remaining, quota.limit, quota.reset, told_at)
            told.remaining -= unseen
            self._quotas.put(key, told)
        return True

    def _tokens(self, attempt: Attempt) -> float:
        """Anthropic counts the output that is made, and the others the cap."""
        if (bill := self._bills(attempt)) is None:
            return 0.0
        counts_cap = bill.request.dialect.protocol != "anthropic"
        return bill.input + counts_cap * (bill.request.output_cap or 0)

    def wait(self, ticket: Any, now: float) -> float:
        quota = self._quotas.get((ticket.tenant, ticket.skill))
        return 0.0 if quota is None else quota.wait(self._tokens(ticket), now)

    def refusal(self, ticket: Any, ahead: int, patience: float, now: float) -> Failure | None:
        """A fallback answers at once, which its callers may count on."""
        wait = self.wait(ticket, now)
        if wait <= (patience if ticket.call.dep.settings.fallback is None else 0.0):
            return None
        reason = "the provider says that its tokens are used up"
        return refusal(Fault.RESTING, reason, wait, limit="pace")

    def acquire(self, ticket: Any, now: float) -> None:
        if (quota := self._quotas.get((ticket.tenant, ticket.skill))) is not None:
            quota.remaining -= self._tokens(ticket)
