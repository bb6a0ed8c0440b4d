"""The owners of ids that do not show their own: in memory, and written behind to the store."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from operator import methodcaller

from seawall._engine.api import DependencyState
from seawall._policy.faults import Failure, Fault, refusal
from seawall._services.fleet.link import Link, link_of, namespace_of, store_is_down
from seawall._services.fleet.outbox import Write
from seawall._store import Entry, Store, StoreError, key_of
from seawall._store.saved_values import Value
from seawall._util.bounded import BoundedMap, FairMap
from seawall._util.clock import in_real_time, now
from seawall._util.forks import renewed_in_children

#: For each dependency, in memory.
MAX_BYTES = 32 * 2**20
#: How long the store keeps an entry after its last use.
KEEP = 7 * 86400.0
_RENEW_AFTER = 86400.0
_ENTRY_BYTES = 300
_NEVER = float("inf")
_MAX_LOSERS = 10_000
_RETRY_AFTER = 60.0


@dataclass(frozen=True, slots=True)
class Owner:
    """`dependency` is the fallback's name when a fallback took the work. `note` is the front's."""

    dependency: str
    peer: str
    note: str = ""


def _owner_in(value: dict[str, str]) -> Owner:
    return Owner(value["dependency"], value["peer"], value.get("note", ""))


def owners_of(dep: DependencyState) -> OwnerTable:
    """A tenant may move between cells, so they share their dependency's table."""
    services, name = dep.runtime.services, f"owners {dep.dependency}"
    table: OwnerTable | None = services.get(name)
    if table is None:
        table = services.setdefault(name, OwnerTable(dep.dependency, link_of(dep.runtime)))
    return table


class OwnerTable:
    """Entries belong to a tenant: another tenant that presents the same id finds nothing.

    A full table forgets the least recently used entries of a tenant that is over its share. So a
    missing entry may deny a tenant an id, but must never be taken as leave to use one.
    """

    def __init__(self, dependency: str, link: Link | None) -> None:
        self._link = link
        self._namespace = namespace_of("owners", dependency)
        self._lock = threading.Lock()
        #: Each owner, when its entry in the store is next to be renewed, and whether it is a hint.
        self._entries: FairMap[str, tuple[Owner, float, bool]] = FairMap(MAX_BYTES)
        #: For each tenant that has lost entries, until when it could have used one of them.
        self._lost: BoundedMap[str, float] = BoundedMap(_MAX_LOSERS)
        _tables.add(self)

    def _forked(self) -> None:
        self._lock = threading.Lock()

    def check_room(self, tenant: str | None) -> None:
        """Before work that will be remembered: raises `Failure` if that could not be stored."""
        if self._link is not None and tenant is not None and not self._link.outbox.has_room(tenant):
            raise store_is_down("too many of this tenant's ids are waiting to be written to it")

    def doubt(self) -> Failure | None:
        """What to raise in place of "no such id", if the entry may be on its way to the store."""
        return None if self._link is None else self._link.doubt()

    def doubt_for(self, tenant: str | None) -> Failure | None:
        """`doubt`, for an id that `owner` has just missed. It may also have been forgotten."""
        if tenant is not None and now() < self._lost.get(tenant, 0.0):
            reason = "the tenant is over its share of the table of ids, and this may be one it lost"
            return refusal(Fault.BUSY, reason, _RETRY_AFTER, tenant_only=True)
        return self.doubt()

    def remember(
        self,
        tenant: str | None,
        kind: str,
        id_: str,
        owner: Owner,
        *,
        share: bool = True,
        hint: bool = False,
    ) -> None:
        """`kind` is one word, such as "task". Only with `share` is the entry stored.

        A `hint` can be worked out again, so its loss casts no doubt on the tenant's other ids.
        """
        if not id_:
            return
        key, renew_at = f"{kind} {id_}", _NEVER
        if share and self._link is not None:
            known = self._entries.get(tenant, key)
            if known is not None and known[0] == owner and now() < known[1] < _NEVER:
                renew_at = known[1]
            else:
                renew_at = now() + _RENEW_AFTER
                self._write(self._link, tenant, key_of(tenant, kind, id_), owner, hint)
        self._keep(tenant, key, owner, renew_at, hint)

    def forget(self, tenant: str | None, kind: str, id_: str) -> None:
        with self._lock:
            self._entries.pop(tenant, f"{kind} {id_}")
        if self._link is not None:
            self._write(self._link, tenant, key_of(tenant, kind, id_), None)

    async def stored(self, tenant: str | None = None) -> None:
        """Wait until other processes can find the tenant's entries, or the store has failed."""
        if self._link is None or (last := self._link.outbox.last_of(tenant)) is None:
            return
        landed = asyncio.wrap_future(last)
        landed.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([landed], timeout=self._link.storage.patience)

    def known(self, tenant: str | None, kind: str, id_: str) -> Owner | None:
        """What this process has in memory."""
        with self._lock:
            found = self._entries.touch(tenant, f"{kind} {id_}")
        if found is None:
            return None
        if found[1] <= now():
            self.remember(tenant, kind, id_, found[0], hint=found[2])
        return found[0]

    async def owner(self, tenant: str | None, kind: str, id_: str) -> Owner | None:
        """Raises a `Failure` that says to try again if only the store knows, and it is down."""
        return self.known(tenant, kind, id_) or (await self.owners(tenant, kind, [id_]))[0]

    async def hint(self, tenant: str | None, kind: str, id_: str) -> Owner | None:
        """`owner`, for a caller that has another way to find out. It never raises."""
        try:
            return await self.owner(tenant, kind, id_)
        except Failure:
            return None

    async def owners(self, tenant: str | None, kind: str, ids: Sequence[str]) -> list[Owner | None]:
        """`owner` for each id, in one job for the store."""
        found = {id_: self.known(tenant, kind, id_) for id_ in ids}
        missing = [id_ for id_, owner in found.items() if id_ and owner is None]
        stored = await self._read(tenant, [(tenant, kind, id_) for id_ in missing], losses=True)
        for id_, entry in zip(missing, stored, strict=True):
            if entry is not None and self.known(tenant, kind, id_) is None:
                owner, renew_at = _owner_in(entry.value), now() + entry.ttl - KEEP + _RENEW_AFTER
                self._keep(tenant, f"{kind} {id_}", owner, renew_at, "hint" in entry.value)
            found[id_] = self.known(tenant, kind, id_)
        return [found[id_] for id_ in ids]

    async def read(
        self, asker: str | None, names: Sequence[tuple[str | None, str, str]]
    ) -> list[Owner | None]:
        """The store's entries by tenant, kind and id."""
        entries = await self._read(asker, names, losses=False)
        return [_owner_in(entry.value) if entry else None for entry in entries]

    async def _read(
        self, asker: str | None, names: Sequence[tuple[str | None, str, str]], *, losses: bool
    ) -> list[Entry | None]:
        """With `losses`, a miss also finds out whether the store has lost any of the asker's."""
        if self._link is None or not names or not in_real_time():
            return [None] * len(names)
        keys = [key_of(*name) for name in names]

        def work(store: Store) -> list[Entry | None]:
            entries = [store.get(self._namespace, key) for key in keys]
            has_missed = losses and None in entries
            if has_missed and asker and (seconds := store.lost(self._namespace, asker)):
                with self._lock:
                    self._lost.put(asker, now() + seconds)
            return entries

        try:
            return await self._link.storage.call(work, tenant=asker)
        except StoreError:
            raise store_is_down("only it knows whose this id is") from None

    def _keep(
        self, tenant: str | None, key: str, owner: Owner, renew_at: float, hint: bool
    ) -> None:
        size = _ENTRY_BYTES + key.__sizeof__() + owner.note.__sizeof__()
        with self._lock:
            for payer, _, lost in self._entries.put(tenant, key, (owner, renew_at, hint), size):
                if self._link is None and payer is not None and not lost[2]:
                    self._lost.put(payer, now() + KEEP)

    def _write(
        self, link: Link, tenant: str | None, key: str, owner: Owner | None, hint: bool = False
    ) -> None:
        if not in_real_time():
            return
        place, share = (self._namespace, key), tenant or ""
        write: Write
        if owner is None:
            write = methodcaller("delete", *place)
        elif hint:  # A share of their own, which no tenant's name can match.
            write = Value(*place, asdict(owner) | {"hint": True}, KEEP, share and f"{share}\n")
        else:
            write = Value(*place, asdict(owner), KEEP, share)
        link.outbox.send(
            place,
            write,
            tenant=tenant,
            size=len(key) + (0 if owner is None else owner.note.__sizeof__()),
            optional=tenant is None,  # Without tenants, an entry only saves a search.
        )


_tables = renewed_in_children(OwnerTable._forked)
