"""Connects the parts that work beside the call path."""

from __future__ import annotations

from typing import TYPE_CHECKING

from seawall._engine.oncall import wiring as oncall
from seawall._engine.review import wiring as review

if TYPE_CHECKING:
    from seawall._engine.core import Core


def attach(core: Core) -> None:
    config = core.config
    if config.store is not None:
        from seawall._engine.fleet import wiring as fleet
        from seawall._engine.storage import Storage

        core.storage = Storage(config.store, config.fleet)
        core.on_close(core.storage.close)
        fleet.attach(core)
    review.attach(core)
    oncall.attach(core)
