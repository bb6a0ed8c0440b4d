"""Connects a wall to its fleet.

A dependency has the fleet's plugin only while it needs it: for a cap, a breaker that is not closed,
or a rule to refuse while the store is down. Every other call runs no code from this package.
"""

from __future__ import annotations

import threading
from functools import partial
from typing import TYPE_CHECKING

from seawall._engine.api import Event, Keys, Plugin
from seawall._policy.breaker import CLOSED
from seawall._services.fleet import caps
from seawall._services.fleet.keys import SharedKey
from seawall._services.fleet.link import Link, store_is_down
from seawall._services.fleet.peers import SharedPeers
from seawall._services.fleet.rates import CALLS, SharedRates, has_rates
from seawall._services.fleet.slots import Slots
from seawall._util.clock import in_real_time
from seawall._util.forks import renewed_in_children

if TYPE_CHECKING:
    from seawall._engine.api import Attempt, DependencyState, Runtime
    from seawall._store.storage import Storage, StoreHealth


def attach(runtime: Runtime) -> None:
    """Called once, when a wall with a store is made."""
    assert runtime.storage is not None
    runtime.services["fleet"] = Member(runtime, runtime.storage)


def join_group(runtime: Runtime, *, group: str, members: int) -> None:
    """Say that this process is one of the `members` workers that name this `group`."""
    member: Member = runtime.services["fleet"]
    member.group = caps.Group(group, members)
    member.rates.least_members = members
    member.fit_all()


class Member(Plugin):
    """This process's part in the fleet."""

    def __init__(self, runtime: Runtime, storage: Storage) -> None:
        self.group: caps.Group | None = None
        self._runtime = runtime
        self._storage = storage
        self._lock = threading.RLock()
        self._deps: dict[str, DependencyState] = {}
        storage.on_health(self._health_changed, logs=True)
        self._link = runtime.services["link"] = Link(storage)
        self._slots = Slots(storage, self._link.membership)
        self._peers = SharedPeers(self._link, self._deps)
        self.rates = runtime.services["rates"] = SharedRates(self._link)
        runtime.events.listen(self._heard)
        runtime.watch(self._adopt)
        storage.on_close(self._close)
        _members.add(self)

    def _adopt(self, dep: DependencyState) -> None:
        if self._deps.get(dep.name) is not dep:
            with dep.admission.lock:
                for limit in (dep.admission.rate, dep.admission.tenant_rates):
                    limit.share(partial(self.rates.window, dep, CALLS))
        self._deps[dep.name] = dep
        dep.whole.extension(Keys).shared = partial(SharedKey.of, self._link)
        if caps.has_fleet_caps(dep.settings) or has_rates(dep.settings):
            self._link.membership.join()
        self._peers.catch_up(dep)
        self._fit(dep)

    def _heard(self, event: Event) -> None:
        if event.kind in ("breaker", "rest") and (part := self._deps.get(event.dependency)):
            self._peers.publish(part, event)
            if event.kind == "breaker":
                self._fit(part)

    def _health_changed(self, health: StoreHealth) -> None:
        self.fit_all()
        self.rates.store_changed()
        self._runtime.events.emit(
            Event(kind="store", state=health.state, reason=health.error or "")
        )

    def fit_all(self) -> None:
        for dep in list(self._deps.values()):
            self._fit(dep)

    def _fit(self, dep: DependencyState) -> None:
        with self._lock:
            settings = dep.settings
            needed = (
                not self._storage.started
                or (self._storage.down and settings.on_store_down == "refuse")
                or caps.has_fleet_caps(settings)
                or any(p.breaker.state is not CLOSED for p in dep.admission.router.peers)
            )
            dep.plug(self, needed)

    async def before_attempt(self, attempt: Attempt) -> None:
        if not self._storage.started:  # This is the first call after a fork.
            self._storage.start()
            self.fit_all()
        if attempt.lender is not None or not in_real_time():
            return
        dep = attempt.call.dep
        if not dep.observing:
            if self._storage.down and dep.settings.on_store_down == "refuse":
                raise store_is_down('`on_store_down` is "refuse"')
            await self._peers.vet_probe(attempt)
        if wanted := caps.caps_of(attempt):
            await caps.take(self._slots, attempt, wanted, self._storage.patience)

    def _close(self) -> None:
        self._slots.close()
        self.rates.close()
        self._link.membership.leave()

    def _forked(self) -> None:
        self._lock = threading.RLock()
        for part in (self._link.membership, self._link.outbox, self._slots, self._peers):
            part.forget()
        self.rates.forget()
        self.fit_all()


_members = renewed_in_children(Member._forked)
