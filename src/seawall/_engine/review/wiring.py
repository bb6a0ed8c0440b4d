"""Connects the review queue to a core, and loads it only for a wall that uses it."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seawall._engine.core import Core
    from seawall._engine.partition import Partition
    from seawall._engine.review.desk import Desk

_lock = threading.Lock()


def desk_of(core: Core) -> Desk:
    """The wall's desk. It is made, and its modules are imported, on first use."""
    from seawall._engine.review.desk import Desk

    with _lock:
        if "review" not in core.services:
            core.services["review"] = Desk(core)
    desk: Desk = core.services["review"]
    return desk


def attach(core: Core) -> None:
    """Serve each dependency that has a judge or a quarantine, now or after a reload."""

    def configured(partition: Partition) -> None:
        if partition.settings.judge or partition.settings.quarantine or "review" in core.services:
            desk_of(core).serve(partition)

    core.watch(configured)
