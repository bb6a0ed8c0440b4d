"""Closes every open storage when the program ends, and resets it in a forked child."""

import atexit
import sys
import weakref
from typing import Protocol

from seawall._util.forks import renewed_in_children


class _Storage(Protocol):
    def flush(self) -> None: ...
    def close(self) -> None: ...
    def _reset(self) -> None: ...


_all: weakref.WeakSet[_Storage] = renewed_in_children(lambda storage: storage._reset())


def look_after(storage: _Storage) -> None:
    _all.add(storage)


def flush_when_a_child_ends(storage: _Storage) -> None:
    """A process that `multiprocessing` has forked ends without running `atexit`."""
    module = sys.modules.get("multiprocessing")
    if module is not None and module.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _flush, (weakref.ref(storage),), exitpriority=0)


def _flush(reference: weakref.ref[_Storage]) -> None:
    if (storage := reference()) is not None:
        storage.flush()


@atexit.register
def _close_all() -> None:
    for storage in list(_all):
        storage.close()
