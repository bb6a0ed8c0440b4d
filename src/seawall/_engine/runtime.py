"""A wall's dependencies, and the state of each.

The two classes share a module because each is part of the other's interface: a `Runtime` makes
the dependencies, and fronts and services reach the whole wall through `dep.runtime`.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from fnmatch import fnmatchcase
from random import Random
from typing import TYPE_CHECKING, Any, TypeVar

from seawall._config.dependency import Breaker, DependencySettings, Retry, Skill
from seawall._config.problems import nearest
from seawall._config.root import Config, name_fault
from seawall._content.contract import Contract, Violation
from seawall._engine.admission import Admission, Caller
from seawall._engine.events import Event
from seawall._engine.lifecycle import Lifecycle
from seawall._engine.plugin import Hooks, Plugin
from seawall._engine.rules import Override, Rules, rules_of_skill
from seawall._policy.balancing.changes import Change
from seawall._policy.balancing.router import Request, Router
from seawall._policy.cells import cells_of
from seawall._policy.counters import Counters
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.limits.memory import MemoryLimit
from seawall._policy.loop_guard import LoopGuard
from seawall._policy.outcome import Status
from seawall._policy.quarantine import Quarantine
from seawall._policy.retry import RetryBucket
from seawall._policy.streaks import OF_THE_ACCOUNT, RequestKind, is_denied
from seawall._policy.usage import UsageTable
from seawall._util.clock import now
from seawall._util.threads import Threads

if TYPE_CHECKING:
    from seawall._store.storage import Storage

T = TypeVar("T")

#: Names that the configuration does not define, beyond this many, share one dependency's walls.
MAX_UNDEFINED_NAMES = 1_000
OVERFLOW = "(overflow)"

_WARN_EVERY = 60.0


class DependencyState:
    """Everything that one dependency, or one cell of it, owns."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        settings: DependencySettings,
        whole: DependencyState | None = None,
    ) -> None:
        self.runtime = runtime
        #: `name` is "dependency/cell" for a cell; `dependency` is the name that callers use.
        self.name = name
        self.dependency: str = whole.dependency if whole else name
        #: Keys and resources belong to the whole dependency, since a tenant may move between cells.
        self.whole: DependencyState = whole or self
        self.rng = Random(runtime.rng.getrandbits(64))
        self.created = now()
        self.counters = Counters()
        self.usage = UsageTable()
        self.admission = Admission(settings, self.counters, self.rng, self._changed)
        self.admission.why_shut = self._why_shut
        self.quarantine: Quarantine | None = None
        self.loop_guard: LoopGuard | None = None
        self.retry_bucket = RetryBucket((settings.retry or Retry()).budget)
        self.threads = Threads(name)
        self.cells: dict[str, DependencyState] = {}
        #: Functions guarded by this dependency, with their skills, for use as a fallback.
        self.functions: dict[str, tuple[str | None, Callable[..., Any]]] = {}
        self.hooks = Hooks()
        self.overridden = Override()
        self._extensions: dict[object, Any] = {}
        self._warned: dict[str, float] = {}
        self.configure(settings)

    def configure(self, configured: DependencySettings) -> None:
        """Take new settings. Running calls, breakers and health are kept."""
        self.configured = configured
        self.settings = settings = self.overridden.applied_to(configured)
        mode = self.overridden.mode or settings.mode or self.runtime.config.mode
        self.observing = mode == "observe"
        self.delegates = settings.delegates
        self.hedges = settings.hedge is not None
        self.uses_processes = settings.isolation == "process"
        whose = self.dependency, settings, self.overridden
        self.rules = rules_of_skill(Skill(), *whose)
        self.skills = {
            pattern: rules_of_skill(skill, *whose) for pattern, skill in settings.skill.items()
        }
        self.admission.update(self._configure_locked, now())
        cells = {}
        for name, own in configured.cell.items():
            cell = self.cells.get(name) or DependencyState(
                self.runtime, f"{self.name}/{name}", own, self
            )
            cell.configure(own)
            cells[name] = cell
        self.cells = cells
        self._revise()

    def _revise(self) -> None:
        settings = self.settings
        #: Whether a first attempt has nothing to pass but admission, its deadline and its contract.
        self.is_plain = not (self.delegates or self.observing or self.uses_processes) and not any(
            (settings.quarantine, settings.hedge, settings.cell, self.hooks.plugins)
        )
        #: Replaced after each change, so that what was worked out from the old state can tell.
        self.revision = object()

    def plug(self, plugin: Plugin, wanted: bool = True) -> None:
        """Add a plugin to this dependency or cell alone, or if not `wanted` take it out."""
        with self.admission.lock:
            plugins = self.hooks.plugins
            if wanted != (plugin in plugins):
                others = [other for other in plugins if other is not plugin]
                self.hooks = Hooks([*others, plugin] if wanted else others)
                self._revise()

    def extension(self, make: Callable[[DependencyState], T]) -> T:
        """What a higher layer keeps for this dependency, made on first use."""
        if make not in self._extensions:
            with self.admission.lock:
                if make not in self._extensions:
                    self._extensions[make] = make(self)
        found: T = self._extensions[make]
        return found

    def _configure_locked(self, router: Router) -> None:
        admission, settings = self.admission, self.settings
        shut = self.runtime.closed or self.overridden.breaker == "open"
        admission.is_shut, admission.observing = shut, self.observing
        holds, loops = settings.quarantine, settings.loop_guard
        self.quarantine = (self.quarantine or Quarantine(holds)) if holds else None
        self.loop_guard = (self.loop_guard or LoopGuard(loops)) if loops else None
        if self.quarantine and holds:
            self.quarantine.settings = holds
        if self.loop_guard and loops:
            self.loop_guard.settings = loops
        self.retry_bucket.settings = (settings.retry or Retry()).budget
        admission.configure(settings, now(), self.overridden.limit)

    def override(self, override: Override) -> None:
        self.overridden = override
        self.configure(self.configured)
        for cell in self.cells.values():
            cell.override(override)

    def rules_for(self, skill: str) -> Rules:
        """The rules of the skill with this name, or else of the first pattern that it matches."""
        if not self.skills:
            return self.rules
        matching = (rules for name, rules in self.skills.items() if fnmatchcase(skill, name))
        return self.skills.get(skill) or next(matching, self.rules)

    def identify(self, url: str, identity: str) -> None:
        """Say who answers at a peer's URL, by a verified Agent Card."""
        if (peer := self.admission.router.peers.by_url.get(url)) is not None:
            self.admission.update(lambda router: router.identify(peer, identity, now()), now())

    def cell_for(self, tenant: str | None, peer: str | None = None) -> DependencyState:
        """The cell that owns `peer`, or else the best of the tenant's own. It never spills."""
        cells = self.cells
        own = [cells[name] for name in cells_of(self.configured, tenant) if name in cells]
        if peer is not None:
            for cell in (*own, *cells.values()):
                if peer in cell.admission.router.peers.by_url:
                    return cell
        if len(own) < 2:
            return own[0] if own else next(iter(cells.values()), self)
        return min(own, key=lambda cell: cell._load(tenant))

    def refusal_at_cap(self, tenant: str) -> Failure | None:
        """The refusal that a new call of this tenant would get for its cap, unless observing."""
        dep = self.cell_for(tenant) if self.cells else self
        return None if dep.observing else dep.admission.at_cap(tenant)

    def peers_in_turn(self, tenant: str | None) -> list[tuple[DependencyState, str | None]]:
        """Where to try a request that takes no slot, such as a handshake or a listing.

        Healthy peers come first, the least busy ahead, then those of the fallbacks, then the rest:
        a client must be able to connect, and be told in words, even when every breaker is open.
        A peer that keeps failing such requests comes last of those, for the breaker's `cooldown`.
        """
        dep = self.cell_for(tenant) if self.cells else self
        with dep.admission.lock:
            router, at = dep.admission.router, now()
            peers = sorted(router.peers, key=lambda peer: (len(peer.running), dep.rng.random()))
            since = at - (dep.settings.breaker or Breaker()).cooldown
            peers.sort(key=lambda peer: peer.streaks.failed_since(since))
            healthy = [(dep, peer.url) for peer in peers if router.available(peer, tenant, at)]
        sick = [(dep, peer.url) for peer in peers if (dep, peer.url) not in healthy]
        target = None if dep.observing else dep.settings.fallback
        spares = self.runtime.dep(target).peers_in_turn(tenant) if isinstance(target, str) else []
        return [*healthy, *spares, *sick]

    def enforced_contract(self, skill: str) -> Contract | None:
        """The contract that may change a skill's answers. Observe mode changes none."""
        return None if self.observing else self.rules_for(skill).contract

    def checked(self, check: Callable[[T], T], value: T) -> T:
        """`RemoteAttempt.checked`, for an answer that is fetched after its call has ended."""
        try:
            checked = check(value)
        except Violation as violation:
            if not self.observing:
                self.count_failure(violation)
                raise
            self.count_observed(violation.status)
        return value if self.observing else checked

    def _load(self, tenant: str | None) -> tuple[bool, float]:
        admission, at = self.admission, now()
        with admission.lock:
            peers = admission.router.peers
            usable = any(admission.router.available(peer, tenant, at) for peer in peers)
            busy = admission.in_flight + len(admission.line.waiters)
            return not usable, busy / (self.settings.slots * len(peers))

    def for_fallback_functions(self) -> DependencyState:
        return self.runtime.dep(f"{self.dependency}.fallback", last_resort=True)

    def count_failure(self, failure: Failure, **about: Any) -> None:
        """`about` is for `Runtime.report_failure`."""
        if failure.fault is Fault.CANCELLED:
            return
        with self.admission.lock:
            if (call := about.get("call")) is None:
                self.counters.failed(failure)
            else:
                priority = self.admission.priorities.of(call.budget, call.tenant)
                self.counters.failed(failure, priority, call.tenant is not None)
        self.runtime.report_failure(self.name, failure, **about)

    def count_request(self, kind: RequestKind, url: str | None, failure: Failure | None) -> None:
        """Say how a request that takes no slot ended on one peer, for on-call. None is success."""
        if failure and failure.fault is not Fault.CANCELLED and kind not in OF_THE_ACCOUNT:
            self.runtime.report_failure(self.name, failure, skill=kind, peer=url)
            self.warn_if_denied(failure)
        for dep in (self.whole, *self.whole.cells.values()):
            with dep.admission.lock:
                peers = dep.admission.router.peers
                if (peer := peers.by_url.get(url)) is None:
                    continue
                if failure and dep.settings.forward_credentials and is_denied(failure):
                    continue  # That is how a caller is told to log in.
                is_failing = peer.streaks.request_ended(kind, failure, peer.attempts.ok, now())
                # The other kinds either do no harm, or fail calls, which are counted themselves.
                if is_failing and kind in ("handshake", "listing"):
                    dep.counters.unserved += all(p.streaks.fails(kind) for p in peers)

    def warn_if_denied(self, failure: Failure) -> None:
        """Log that a peer refuses the dependency's own credentials. A caller's are its affair."""
        is_announced = failure.fault is Fault.THROTTLED  # As a model's key is, when it is rested.
        is_callers = self.settings.forward_credentials and self.settings.oauth is None
        if is_denied(failure) and not (is_announced or is_callers):
            self.warn_rarely("credentials", "refused", failure.reason)

    def count_observed(self, status: Status) -> None:
        """Count what observe mode let through."""
        with self.admission.lock:
            self.counters.observed[status] += 1

    def unless_observing(self, failure: Failure) -> None:
        """Raise a refusal, or in observe mode only count it."""
        if not self.observing:
            raise failure
        self.count_observed(failure.status)

    def report_refusal(self, call: Request, failure: Failure) -> None:
        self.emit("refused", status=failure.status, reason=failure.reason, tenant=call.tenant)
        if failure.status is Status.BUSY:
            self.warn_rarely("bulkhead", "refusing", failure.reason)

    def warn_rarely(self, kind: str, state: str, reason: str) -> None:
        """Announce a state that has no clear end, at most once a minute."""
        at = now()
        if abs(at - self._warned.get(kind, -math.inf)) >= _WARN_EVERY:
            self._warned[kind] = at
            self.emit(kind, state=state, reason=reason)

    def emit(self, kind: str, **details: Any) -> None:
        events = self.runtime.events
        if events.listeners or "state" in details:
            events.emit(Event(kind=kind, dependency=self.name, **details))

    def _changed(self, change: Change) -> None:
        self.emit(
            change.kind,
            peer=change.peer.url,
            state=str(change.state),
            reason=change.reason,
            seconds=change.seconds,
            tenant=change.tenant or None,
            ref=change.skill,
        )

    def _why_shut(self, call: Caller) -> Failure | None:
        """The refusal for `call` while admission is shut, unless it is let in all the same."""
        if self.overridden.breaker == "open":
            return refusal(Fault.OPEN, "an override holds it open")
        if self.runtime.closed and not self.runtime.lets_finish(call):
            return refusal(Fault.OPEN, "this Seawall is closed")
        return None

    def _stop_admitting(self) -> None:
        self.admission.update(self._configure_locked, now())


class Runtime(Lifecycle):
    """The state behind one `Seawall`."""

    def __init__(self, config: Config, *, seed: int | None = None) -> None:
        """No service is attached, so the store is left alone until `start_services`."""
        super().__init__()
        self.config = config
        self.rng = Random(seed)
        #: The bytes held for callers: requests, answers and kept results.
        self.memory = MemoryLimit(config.gateway.max_buffered)
        self.storage: Storage | None = None
        #: What each service keeps, by its name.
        self.services: dict[str, Any] = {}
        #: Called as `report_failure` is, perhaps under a lock. They are quick and never raise.
        self.failure_listeners: tuple[Callable[..., object], ...] = ()
        self._deps: dict[str, DependencyState] = {}
        self._watchers: list[Callable[[DependencyState], object]] = []
        for name, settings in config.dependency.items():
            self._deps[name] = DependencyState(self, name, settings)

    def dep(self, name: str, *, last_resort: bool = False) -> DependencyState:
        """The dependency of this name. One that is not defined is made from `[defaults]`."""
        if (known := self._deps.get(name)) is not None:
            return known
        if not last_resort and (fault := name_fault(name)):
            raise ValueError(f"cannot name a dependency so: {fault}")
        with self._lock:
            crowded = len(self._deps) - len(self.config.dependency) >= MAX_UNDEFINED_NAMES
            name = OVERFLOW if crowded and name not in self._deps else name
            if (known := self._deps.get(name)) is not None:
                return known
            dep = self._deps[name] = DependencyState(self, name, self._settings_of(name))
            self.announce(dep)
        if name == OVERFLOW:
            reason = f"over {MAX_UNDEFINED_NAMES} undefined names; further ones share its slots"
            dep.emit("partition", state="shared", reason=reason)
        return dep

    def named(self, name: str) -> DependencyState:
        """The dependency that a program asks for. With `strict`, the config must define it."""
        if self.config.strict and name not in (defined := self.config.dependency):
            raise ValueError(f"no dependency is named {name!r}{nearest(str(name), defined)}")
        return self._deps.get(name) or self.dep(name)

    def dep_of_tool(self, tool: str) -> DependencyState:
        """The dependency whose `tools` match, or else one of the tool's own name."""
        name = self.config.dependency_of_tool(tool) or tool
        return self.dep(OVERFLOW if name_fault(name) else name)

    def _settings_of(self, name: str) -> DependencySettings:
        if (defined := self.config.dependency.get(name)) is not None:
            return defined
        if name.endswith(".fallback") or name == OVERFLOW:
            return self.config.defaults.model_copy(update={"fallback": None})
        return self.config.defaults

    def report_failure(self, dependency: str, failure: Failure, **about: Any) -> None:
        """`about` has the `call` and its last `attempt`, or else what is known of a request."""
        for listener in self.failure_listeners:
            listener(dependency, failure, **about)

    def deps(self) -> list[DependencyState]:
        """Every dependency, each followed by its cells."""
        whole = list(self._deps.values())
        return [part for dep in whole for part in (dep, *dep.cells.values())]

    def watch(self, watcher: Callable[[DependencyState], object]) -> None:
        """Call `watcher` for each dependency and cell: now, when made, and when reconfigured."""
        with self._lock:
            self._watchers.append(watcher)
            for dep in self.deps():
                watcher(dep)

    def announce(self, dep: DependencyState) -> None:
        for watcher in tuple(self._watchers):
            for part in (dep, *dep.cells.values()):
                watcher(part)

    def reconfigure(self, config: Config) -> None:
        """Apply a new configuration. No call is dropped and no breaker is reset."""
        with self._lock:
            old, self.config = self.config, config
            self.memory.limit = config.gateway.max_buffered
            for name in {**self._deps, **config.dependency}:
                settings = self._settings_of(name)
                if name in self._deps:
                    self._deps[name].configure(settings)
                else:
                    self._deps[name] = DependencyState(self, name, settings)
                self.announce(self._deps[name])
        reason = "a new `store` needs a restart" if old.store != config.store else ""
        self.events.emit(Event(kind="config", state="reloaded", reason=reason))

    def change_peers(
        self, dep: DependencyState, change: Callable[[tuple[str, ...]], tuple[str, ...]]
    ) -> None:
        with self._lock:
            settings = dep.configured
            dep.configure(settings.model_copy(update={"peers": change(settings.peers)}))
            self.announce(dep)

    def lets_finish(self, call: Caller) -> bool:
        """Whether `call` is part of a running one that `aclose` is waiting for."""
        return self.draining and call.parent is not None

    def _stop_admitting(self) -> None:
        self.closed = True
        for dep in self.deps():
            dep._stop_admitting()

    async def aclose(self, grace: float) -> None:
        self.draining = not self.closed
        self._stop_admitting()
        try:
            await self._drain(grace, lambda: any(dep.admission.in_flight for dep in self.deps()))
            if self.storage is not None:
                await asyncio.to_thread(self._run_closers)  # A frozen store takes its time.
        finally:
            self.close()

    def close(self) -> None:
        self.draining = False
        self._stop_admitting()
        self._run_closers()
        for dep in self.deps():
            dep.threads.shutdown()
        self._flush()
