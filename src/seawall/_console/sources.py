"""Where a console gets its facts and sends its orders. Every method blocks."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, islice
from typing import TypeVar

from seawall._config.root import Config
from seawall._console.placement import placement
from seawall._console.report import Refusal, named, report
from seawall._engine.api import Runtime
from seawall._services.monitoring import overrides, watch
from seawall._services.monitoring.counts import Json, plus
from seawall._services.monitoring.failures import FleetFailures, Query
from seawall._services.monitoring.merging import merged
from seawall._services.monitoring.overrides import ALL, OVERRIDES, Order
from seawall._services.monitoring.presence import published, running
from seawall._services.monitoring.tenants import Callers, fleet_callers, joined
from seawall._services.monitoring.wiring import monitor_of
from seawall._store import Store, StoreError, StoreUnavailable
from seawall._util.clock import now

T = TypeVar("T")

AUDIT_LINES = 100
#: Ended workers whose totals still count, so that the gateway's counters never fall.
_MAX_ENDED = 256


class Source(ABC):
    def __init__(self) -> None:
        self._fleet_failures = FleetFailures()

    @property
    @abstractmethod
    def config(self) -> Config: ...

    @abstractmethod
    def with_store(self, work: Callable[[Store], T]) -> T: ...

    def report(self) -> Json:
        return self.with_store(_fleet_report)

    def failures(self, query: Query) -> list[Json]:
        """Recent failed and refused calls, newest first."""
        return query.newest(chain(*self._failures().values()))

    def _failures(self) -> dict[str, list[Json]]:
        return self.with_store(self._fleet_failures.by_process)

    def callers(self) -> Callers:
        return self.with_store(fleet_callers)

    def tenant(self, name: str) -> list[Json]:
        return placement(self.config, self.report()["dependencies"], name, self.callers())

    def override(self, order: Order) -> str:
        """Returns a warning if it has not reached every process, and otherwise nothing."""
        self._check_name(order)
        self.with_store(lambda store: overrides.write(store, order))
        return ""

    def audit(self, limit: int = AUDIT_LINES) -> list[Json]:
        trail = self.with_store(lambda store: store.trail(limit=limit))
        return [{"at": entry.at, **entry.data} for entry in trail]

    def _check_name(self, order: Order) -> None:
        """A mistyped name would look like a cure and do nothing."""
        defined = {
            f"{name}/{cell}" if cell else name: {"dependency": name}
            for name, settings in self.config.dependency.items()
            for cell in settings.cell or [""]
        }
        if order.name not in (ALL, *defined, *self.config.dependency):
            found = self.report()
            if not any(row["name"] == order.name for row in found["overrides"]):
                named(defined | found["dependencies"], order.name)


def _fleet_report(store: Store, own: Json | None = None) -> Json:
    """`own` is a fresher snapshot of one process than the store has."""
    snapshots = published(store)
    if own is not None:
        snapshots = [own, *(s for s in snapshots if s["process"]["id"] != own["process"]["id"])]
    state, age, _ = watch.load(store)
    rows = overrides.listed((entry.value, entry.ttl) for entry in store.items(OVERRIDES).values())
    review = sum(tally.count for tally in store.tallies() if not tally.resolved)
    return report(snapshots, state if snapshots else watch.blank(), age or 0.0, rows, review)


class StoreSource(Source):
    """The fleet, seen from outside. The caller closes the store."""

    def __init__(self, config: Config, store: Store) -> None:
        super().__init__()
        self._config = config
        self.store = store

    @property
    def config(self) -> Config:
        return self._config

    def with_store(self, work: Callable[[Store], T]) -> T:
        return work(self.store)

    def override(self, order: Order) -> str:
        try:
            return super().override(order)
        except StoreUnavailable as error:
            hint = "a gateway's admin port can change its own overrides meanwhile"
            raise StoreUnavailable(f"{str(error).rstrip('.')}; {hint}") from None


class RuntimeSource(Source):
    """The fleet as one running wall sees it: with no store, or while that is down, itself alone."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._runtime = runtime
        self._monitor = monitor_of(runtime)
        self._monitor.start()
        self._workers: dict[str, Json] = {}
        self._lock = threading.Lock()

    @property
    def config(self) -> Config:
        return self._runtime.config

    def with_store(self, work: Callable[[Store], T]) -> T:
        if self._runtime.storage is None:
            raise Refusal('this needs a store: set store = "sqlite:///seawall.db"')
        return self._runtime.storage.call_sync(work)

    def report(self) -> Json:
        take = self._monitor.recorder.take
        if self._runtime.storage is not None:
            with suppress(StoreError):
                own = take()
                return self.with_store(lambda store: _fleet_report(store, own))
        monitor = self._monitor
        found = report([take()], *monitor.own_watch(), monitor.overrides.rows(now()), None)
        if unsent := monitor.unsent and monitor.unsent.accounts():
            names = ", ".join(dict.fromkeys(one["name"] for one in unsent))
            found["warnings"].append(
                f"Overrides on {names} were changed on this host alone. Other hosts keep theirs "
                "until the store is back."
            )
        return found

    def callers(self) -> Callers:
        own = self._monitor.recorder.tenants.callers(now())
        if self._runtime.storage is not None:
            with suppress(StoreError):
                return joined([own, super().callers()])
        return own

    def _failures(self) -> dict[str, list[Json]]:
        own, others = self._monitor.failures, {}
        if self._runtime.storage is not None:
            with suppress(StoreError):
                others = super()._failures()
        return others | {own.process: own.rows()}

    def override(self, order: Order) -> str:
        if self._runtime.storage is None:
            self._check_name(order)
            self._monitor.obey(order)
            return ""
        with suppress(StoreUnavailable):
            return super().override(order)
        is_shared = self._monitor.obey_unsent(order)
        reach = "this gateway, with all its workers" if is_shared else "one process of this gateway"
        return (
            f"The store is down, so this has reached only {reach}. It reaches the rest of the "
            "fleet when the store is back."
        )

    def audit(self, limit: int = AUDIT_LINES) -> list[Json]:
        if self._runtime.storage is None:
            return list(islice(self._monitor.audit.copy(), limit))
        return super().audit(limit)

    def gateway(self) -> tuple[dict[str, Json], list[Json]]:
        """This gateway's workers added up. Other hosts are left out, since each is scraped."""
        with self._lock:
            live = [own := self._monitor.recorder.take()]
            id, group = own["process"]["id"], own["process"]["group"]
            if group != id:
                with suppress(StoreError):
                    everyone = running(self.with_store(published))
                    mates = (s for s in everyone if s["process"]["group"] == group)
                    live += (s for s in mates if s["process"]["id"] != id)
            for snapshot in live:
                self._workers.pop(snapshot["process"]["id"], None)
            ended = dict(list(self._workers.items())[-_MAX_ENDED:])
            self._workers = ended | {snapshot["process"]["id"]: snapshot for snapshot in live}
        parts = merged(live)
        for name, gone in merged(list(ended.values())).items():
            if (part := parts.get(name)) is not None:
                part |= {key: plus(part[key], gone[key]) for key in ("counts", "models")}
                earlier = {peer["url"]: peer["counts"] for peer in gone["peers"]}
                for peer in part["peers"]:
                    peer["counts"] = plus(peer["counts"], earlier.get(peer["url"], {}))
        return parts, [snapshot["process"] for snapshot in live]
