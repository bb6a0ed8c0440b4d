"""Work beside the call path under `seawall.testing.run`, whose clock the store does not share."""

import contextvars
import time

from seawall._engine.context import CLOCK


def in_real_time() -> bool:
    """A test on virtual time leaves none of its faults in the store."""
    return CLOCK.get() is time.monotonic


def detached() -> contextvars.Context:
    """A context for background work: no budget, tenant or outer call, but the caller's clock."""
    context = contextvars.Context()
    context.run(CLOCK.set, CLOCK.get())
    return context
