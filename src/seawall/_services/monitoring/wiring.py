"""Connects on-call to a runtime, and loads it only for a wall that uses it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seawall._engine.api import Runtime
    from seawall._services.monitoring.monitor import Monitor


def monitor_of(runtime: Runtime) -> Monitor:
    """The wall's on-call service. Making it starts nothing."""
    from seawall._services.monitoring.monitor import Monitor

    with runtime._lock:
        if "oncall" not in runtime.services:
            runtime.services["oncall"] = Monitor(runtime)
    monitor: Monitor = runtime.services["oncall"]
    return monitor


def attach(runtime: Runtime) -> None:
    """Start when there is a store to publish to or someone to alert, now or after a reload."""

    def start_if_needed(_: object = None) -> None:
        if runtime.storage is not None or runtime.config.alerts.has_receiver:
            monitor_of(runtime).start()

    start_if_needed()
    if "oncall" not in runtime.services:
        runtime.watch(start_if_needed)
