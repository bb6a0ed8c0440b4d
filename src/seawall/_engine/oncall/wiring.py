"""Connects on-call to a core, and loads it only for a wall that uses it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seawall._engine.core import Core
    from seawall._engine.oncall.duty import Duty


def duty_of(core: Core) -> Duty:
    """The wall's on-call service. Making it starts nothing."""
    from seawall._engine.oncall.duty import Duty

    with core._lock:
        if "oncall" not in core.services:
            core.services["oncall"] = Duty(core)
    duty: Duty = core.services["oncall"]
    return duty


def attach(core: Core) -> None:
    """Start when there is a store to publish to or a webhook to call, now or after a reload."""

    def start_if_needed(_: object = None) -> None:
        if core.storage is not None or core.config.alerts.webhook is not None:
            duty_of(core).start()

    start_if_needed()
    if "oncall" not in core.services:
        core.watch(start_if_needed)
