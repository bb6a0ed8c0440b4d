"""What the guarded calls inside an attempt or a branch left behind."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from seawall._policy.outcome import Fallback

if TYPE_CHECKING:
    from seawall._engine.call import Call

_KEPT = 64
_MAX_CAUSES = 8


class Trail:
    __slots__ = ("failed", "fallback", "retried")

    def __init__(self) -> None:
        #: Calls that raised, newest last, to recognise their exceptions on the way out.
        self.failed: deque[Call] = deque(maxlen=_KEPT)
        self.fallback: Fallback | None = None
        #: A nested call failed in spite of retries, so outer layers must not add their own.
        self.retried = False

    def source_of(self, error: BaseException) -> Call | None:
        """The outermost call that raised `error`, or the error it was raised from."""
        link: BaseException | None = error
        for _ in range(_MAX_CAUSES):
            if isinstance(link, BaseExceptionGroup):
                sources = [self.source_of(part) for part in link.exceptions]
                return sources[0] if all(sources) else None
            if link is None:
                break
            for call in reversed(tuple(self.failed)):
                if call.raised is link:
                    return call
            link = link.__cause__
        return None
