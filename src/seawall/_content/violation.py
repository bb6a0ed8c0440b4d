"""The one failure that this package raises."""

from seawall._policy.faults import Failure, Fault
from seawall._policy.outcome import Executed


class Violation(Failure):
    """An answer broke its contract. `reason` names the place and the rule, never the content.

    It is already classified as the peer's invalid output, so a front may just let it rise.
    """

    def __init__(self, reason: str, *, executed: Executed = Executed.YES) -> None:
        super().__init__(Fault.INVALID_OUTPUT, reason, executed=executed)
