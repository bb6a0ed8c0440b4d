"""Holds the one failing call that a model keeps repeating."""

from collections import OrderedDict

from seawall._config.dependency import LoopGuard as LoopGuardSettings

MAX_WATCHED = 1_000
#: Failures further apart than this are not a loop.
_FORGET_AFTER = 600.0


class LoopGuard:
    """Not thread-safe."""

    def __init__(self, settings: LoopGuardSettings) -> None:
        self.settings = settings
        #: For each failing call's fingerprint: its failures in a row, and the time of the last.
        self.failing: OrderedDict[str, tuple[int, float]] = OrderedDict()

    def failures(self, mark: str, now: float) -> int:
        count, last = self.failing.get(mark, (0, now))
        return count if now - last <= _FORGET_AFTER + self.settings.hold else 0

    def held_for(self, mark: str, now: float) -> float | None:
        count, last = self.failing.get(mark, (0, now))
        left = last + self.settings.hold - now
        return left if count >= self.settings.failures and left > 0 else None

    def failed(self, mark: str, now: float) -> bool:
        """Count a failure. Returns whether it starts a hold."""
        was_held = self.held_for(mark, now) is not None
        self.failing[mark] = (self.failures(mark, now) + 1, now)
        self.failing.move_to_end(mark)
        if len(self.failing) > MAX_WATCHED:
            self.failing.popitem(last=False)
        return not was_held and self.held_for(mark, now) is not None

    def succeeded(self, mark: str) -> None:
        self.failing.pop(mark, None)
