"""What a forked child must renew, since it has its parent's locks and none of its threads."""

import os
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakSet

T = TypeVar("T")


def renewed_in_children(renew: Callable[[T], object]) -> WeakSet[T]:
    """For a module's top level: a set, each of whose members a child passes to `renew`."""
    members = WeakSet[T]()

    def in_child() -> None:
        for member in list(members):
            renew(member)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)
    return members
