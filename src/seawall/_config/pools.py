"""The pools and vendor limits that dependencies sit on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from seawall._config.problems import Problem
from seawall._config.values import Section

if TYPE_CHECKING:
    from seawall._config.dependency import DependencySettings


class PoolKeys(Section):
    """Keys that every dependency's settings inherit."""


class Pool(Section):
    """One `[pool.NAME]` table."""


def pool_conflicts(
    pools: Mapping[str, Pool], dependencies: Mapping[str, DependencySettings]
) -> list[Problem]:
    return []
