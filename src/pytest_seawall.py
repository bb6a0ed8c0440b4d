"""Seawall's pytest plugin.

pytest imports it in every run where Seawall is installed. So it stands outside the package, and
imports none of it until a test asks for the fixture.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from seawall import Seawall
    from seawall.testing import Faults


@pytest.fixture
def seawall_faults() -> Iterator[Callable[..., Faults]]:
    """`seawall_faults(wall, seed=0)` gives a `seawall.testing.Faults` that ends with the test."""
    from seawall.testing import Faults

    with ExitStack() as stack:

        def for_wall(wall: Seawall, *, seed: int = 0) -> Faults:
            return stack.enter_context(Faults(wall, seed=seed))

        yield for_wall
