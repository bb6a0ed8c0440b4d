"""Connects this service to a core."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seawall._engine.core import Core


def attach(core: Core) -> None:
    """Called once, when the core is made."""
