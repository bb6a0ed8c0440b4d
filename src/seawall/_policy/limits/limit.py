"""What a dependency asks before it gives a call a slot."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Protocol

from seawall._policy.faults import Failure

HIGH, NORMAL, LOW = range(3)


class Ticket(Protocol):
    """One attempt, as a limit sees it."""

    tenant: str | None
    priority: int
    #: 0 if it takes a slot of its own. Otherwise it is the nth to borrow an outer call's.
    loan: int
    #: For a learned pace: when it began to wait, and for how long it may.
    patience: tuple[float, float] | None

    @property
    def skill(self) -> str: ...


class Permit(Protocol):
    """What an attempt holds of a limit, from when it gets its slot until its work has stopped."""

    def settle(self, ticket: Ticket, now: float) -> None:
        """Called once. Count what was really used, and give back the rest."""


class Limit(ABC):
    """Every method runs under the dependency's lock, so none may block."""

    #: Whether all tenants draw on it together, so that who waits for it holds up those behind.
    shared: bool
    #: Whether calls wait out a peer's rest while it is in force, where they would be refused.
    waits_out_rests = False

    @abstractmethod
    def wait(self, ticket: Ticket, now: float) -> float:
        """Seconds until the ticket may go: 0 for now, and infinity for when a permit is settled."""

    @abstractmethod
    def refusal(self, ticket: Ticket, ahead: int, patience: float, now: float) -> Failure | None:
        """The refusal for a ticket that cannot go within `patience`, behind `ahead` others.

        For a limit that is not shared, those are the tenant's own waiters. With no patience and
        nobody ahead, there is a refusal whenever `wait` is not 0.
        """

    @abstractmethod
    def acquire(self, ticket: Ticket, now: float) -> Permit | None:
        """Count a ticket that has its slot."""

    def let_through(self, ticket: Ticket, now: float) -> None:
        """In place of `acquire`, for a ticket that only observe mode has not refused."""
        return

    def parks_until(self, ticket: Ticket, wait: float, now: float) -> float:
        """Until when a ticket that was told to `wait` need not be asked again.

        It is asked sooner if a permit of its tenant is settled, or if the settings change.
        """
        return now

    def group_of(self, ticket: Ticket) -> Hashable:
        """A key for parked tickets whose waits end together, so that the first is asked for all."""
        return None
