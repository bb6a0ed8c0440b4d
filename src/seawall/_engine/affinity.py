"""Which peer owns a task, a context or a session."""

import threading
from collections import OrderedDict
from dataclasses import dataclass

MAX_ENTRIES = 100_000
MAX_ID_LENGTH = 1_024


@dataclass(frozen=True, slots=True)
class Owner:
    """`dependency` is the fallback's name when a fallback took the work."""

    dependency: str
    peer: str


class Affinity:
    """Entries belong to a tenant: another tenant that presents the same id finds nothing.

    The least recently used entries are forgotten first.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owners: OrderedDict[tuple[str | None, str, str], Owner] = OrderedDict()

    def remember(self, tenant: str | None, kind: str, id_: str, owner: Owner) -> None:
        """`kind` is "task", "context" or "session"."""
        if not 0 < len(id_) <= MAX_ID_LENGTH:
            return
        with self._lock:
            self._owners[tenant, kind, id_] = owner
            self._owners.move_to_end((tenant, kind, id_))
            if len(self._owners) > MAX_ENTRIES:
                self._owners.popitem(last=False)

    async def owner(self, tenant: str | None, kind: str, id_: str) -> Owner | None:
        with self._lock:
            if (found := self._owners.get((tenant, kind, id_))) is not None:
                self._owners.move_to_end((tenant, kind, id_))
            return found

    def forget(self, tenant: str | None, kind: str, id_: str) -> None:
        with self._lock:
            self._owners.pop((tenant, kind, id_), None)
