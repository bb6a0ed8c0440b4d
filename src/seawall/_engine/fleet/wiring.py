"""Connects a core to its fleet.

A partition has the fleet's gate only while it needs one: for a cap, a breaker that is not closed,
or a rule to refuse while the store is down. Every other call runs no code from this package.
"""

from __future__ import annotations

import os
import threading
import weakref
from functools import partial
from typing import TYPE_CHECKING

from seawall._engine.clocks import in_real_time
from seawall._engine.events import Event
from seawall._engine.fleet import caps
from seawall._engine.fleet.keys import SharedKey
from seawall._engine.fleet.link import Link, store_is_down
from seawall._engine.fleet.owners import SharedOwners
from seawall._engine.fleet.peers import SharedPeers
from seawall._engine.fleet.slots import Slots
from seawall._policy.breaker import CLOSED

if TYPE_CHECKING:
    from seawall._engine.attempt import Attempt
    from seawall._engine.core import Core
    from seawall._engine.partition import Partition
    from seawall._engine.storage import Storage, StoreHealth


def attach(core: Core) -> None:
    """Called once, when a core with a store is made."""
    assert core.storage is not None
    core.services["fleet"] = Member(core, core.storage)


def share_local_limits(core: Core, *, group: str, members: int) -> None:
    """Make `slots` and tenants' `slots` hold for all the `members` that name this `group`.

    Each call then takes its slot from the store. While that is down, each has an equal share.
    """
    member: Member = core.services["fleet"]
    member.group = caps.Group(group, members)
    member.fit_gates()


class Member:
    """This process's part in the fleet."""

    def __init__(self, core: Core, storage: Storage) -> None:
        self.group: caps.Group | None = None
        self._core = core
        self._storage = storage
        self._lock = threading.RLock()
        self._partitions: dict[str, Partition] = {}
        storage.on_health(self._health_changed, logs=True)
        self._link = Link(storage)
        self._slots = Slots(storage, self._link.census)
        self._peers = SharedPeers(self._link, self._partitions)
        core.events.listen(self._heard)
        core.watch(self._adopt)
        storage.on_close(self._close)
        _members.add(self)

    def _adopt(self, partition: Partition) -> None:
        self._partitions[partition.name] = partition
        partition.keys.shared = partial(SharedKey.of, self._link)
        if partition.affinity.shared is None:
            partition.affinity.shared = SharedOwners(self._link, partition.dependency)
        if caps.has_fleet_caps(partition.settings):
            self._link.census.join()
        self._peers.catch_up(partition)
        self._fit_gate(partition)

    def _heard(self, event: Event) -> None:
        if event.kind in ("breaker", "rest") and (part := self._partitions.get(event.dependency)):
            self._peers.publish(part, event)
            if event.kind == "breaker":
                self._fit_gate(part)

    def _health_changed(self, health: StoreHealth) -> None:
        self.fit_gates()
        self._core.events.emit(Event(kind="store", state=health.state, reason=health.error or ""))

    def fit_gates(self) -> None:
        for partition in list(self._partitions.values()):
            self._fit_gate(partition)

    def _fit_gate(self, partition: Partition) -> None:
        with self._lock:
            settings = partition.settings
            needed = (
                self.group is not None
                or not self._storage.started
                or (self._storage.down and settings.on_store_down == "refuse")
                or caps.has_fleet_caps(settings)
                or any(p.breaker.state is not CLOSED for p in partition.admission.router.peers)
            )
            if needed != (self._gate in partition.gates):
                others = tuple(gate for gate in partition.gates if gate != self._gate)
                partition.gates = (*others, self._gate) if needed else others

    async def _gate(self, attempt: Attempt) -> None:
        if not self._storage.started:  # This is the first call after a fork.
            self._storage.start()
            self.fit_gates()
        if attempt.lender is not None or not in_real_time():
            return
        partition = attempt.call.partition
        if not partition.observing:
            if self._storage.down and partition.settings.on_store_down == "refuse":
                raise store_is_down('`on_store_down` is "refuse"')
            await self._peers.vet_probe(attempt)
        if wanted := caps.caps_of(attempt, self.group):
            await caps.take(self._slots, attempt, wanted, self._storage.patience)

    def _close(self) -> None:
        self._slots.close()
        self._link.census.leave()

    def _forked(self) -> None:
        self._lock = threading.RLock()
        for part in (self._link.census, self._link.outbox, self._slots, self._peers):
            part.forget()
        self.fit_gates()


_members: weakref.WeakSet[Member] = weakref.WeakSet()


def _after_fork() -> None:
    for member in list(_members):
        member._forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
