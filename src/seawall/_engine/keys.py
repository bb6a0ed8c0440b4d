"""Calls with one idempotency key run once and share the result.

A key gets its state only once its call has a slot, so a refused call leaves nothing behind and can
simply be made again. Keys belong to a tenant. With a store they hold across processes, and calls in
one process still share the very same result.

A key is remembered for all of `keys.keep`: when there is no room, the new call is refused. Its
result may be let go sooner, and a duplicate is then told so instead of being run.
"""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol

from seawall._engine.call import Attempt, Call
from seawall._engine.input_guards import input_fingerprint
from seawall._engine.retries import safe_to_repeat
from seawall._engine.runtime import DependencyState
from seawall._policy.errors import KeyConflict
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.limits.kept_results import KeptResults
from seawall._policy.limits.key_table import Ending, KeyTable, UsedKey
from seawall._policy.outcome import Executed, Status
from seawall._util.clock import in_real_time, now
from seawall._util.signal import Signal
from seawall._util.timer import Timer

MAX_SHARERS = 1_000
#: The timer frees expired keys in batches, at most this often.
_SWEEP_EVERY = 1.0

_Name = tuple[str | None, str]


class StoredKey(Protocol):
    """One call's dealings with the store over its key."""

    #: After `look`: another call's claim, with its `arguments` and perhaps its `ending`.
    found: dict[str, Any] | None

    async def look(self) -> None: ...

    async def follow(self) -> bool:
        """Give the call the ending that was found, or pause. True if the call is settled."""

    async def claim(self) -> bool:
        """False if another process was first. May raise a refusal."""

    def end(self, failure: Failure | None, *, kept: bool) -> None: ...


class _Running:
    __slots__ = ("arguments", "ending", "sharers", "stored")

    def __init__(self, arguments: str | None, stored: StoredKey | None) -> None:
        self.arguments = arguments
        self.stored = stored
        self.sharers: set[Signal] = set()
        #: For the duplicates that waited, who get it even if it is too large to keep.
        self.ending: Ending | None = None


class _Overtaken(Exception):
    """Another call claimed the key while this one waited for its slot."""


class Keys:
    def __init__(self, dep: DependencyState) -> None:
        self._lock = threading.RLock()
        self._running: dict[_Name, _Running] = {}
        self._table = KeyTable()
        runtime = dep.runtime
        self._results: KeptResults = runtime.services.setdefault(
            "results", KeptResults(runtime.memory)
        )
        runtime.on_close(self._close)
        self._timer = Timer(self._sweep)
        self.shared: Callable[[Call, str | None], StoredKey | None] | None = None

    async def run(self, call: Call, proceed: Callable[[Call], Awaitable[None]]) -> None:
        key = call.options.key
        # A function's own writes stay single in observe mode. A front only relays the key then.
        relays = call.dep.observing and call.options.front
        if key is None or relays or _inside_same_key(call):
            await proceed(call)
            return
        name, arguments = (call.tenant, key), input_fingerprint(call, exact=True)
        stored = self.shared and self.shared(call, arguments)
        while True:
            entry = self._find(name, call.clock())
            if entry is None and stored is not None:
                await stored.look()
                entry = self._find(name, call.clock())
            if entry is not None:
                if _conflicts(call, arguments, entry.arguments):
                    return
                if isinstance(entry, UsedKey):
                    await _repeat(call, entry, stored)
                    return
                if await self._share(call, name, entry):
                    return
            elif stored is not None and stored.found is not None:
                if _conflicts(call, arguments, stored.found["arguments"]) or await stored.follow():
                    return
            else:
                with suppress(_Overtaken):
                    await self._lead(call, name, _Running(arguments, stored), proceed)
                    return

    def _find(self, name: _Name, at: float) -> _Running | UsedKey | None:
        with self._lock:
            self._expire(at)
            return self._running.get(name) or self._table.get(*name)

    def _expire(self, at: float) -> None:
        for used in self._table.expire(at):
            self._results.release(used)

    def _sweep(self) -> None:
        with self._lock:
            self._timer.cancel()
            self._expire(now())
            self._sweep_later(now())

    def _sweep_later(self, at: float) -> None:
        if not self._timer.is_running and (due := self._table.next_expiry) is not None:
            self._timer.start(max(due - at, _SWEEP_EVERY))

    def _close(self) -> None:
        with self._lock:
            self._timer.cancel()
            self._expire(math.inf)

    async def _lead(
        self, call: Call, name: _Name, entry: _Running, proceed: Callable[[Call], Awaitable[None]]
    ) -> None:
        async def claim(attempt: Attempt) -> None:
            with self._lock:
                if (found := self._find(name, call.clock())) is None:
                    self._reserve(call)
                    self._running[name] = entry
                elif found is not entry:
                    raise _Overtaken
            if entry.stored is not None and not await entry.stored.claim():
                raise _Overtaken

        gates = call.gates
        call.gates += (claim,)
        try:
            await proceed(call)
        except BaseException:
            ran = Executed.UNKNOWN if call.attempts else Executed.NO
            cancelled = Failure(Fault.CANCELLED, "the first call was cancelled", executed=ran)
            self._end(call, name, entry, cancelled)
            raise
        finally:
            call.gates = gates  # `claim` holds the call, which only the collector would then free.
        if call.attempt is None:
            self._end(call, name, entry, call.failure)
        else:
            self._end(call, name, entry, Failure(Fault.CANCELLED, "the first call was a stream"))

    def _reserve(self, call: Call) -> None:
        rules, tenant = call.dep.settings.keys, call.tenant
        if self._table.reserve(tenant, rules.max):
            return
        room_at = self._table.room_at(tenant, rules.max)
        wait = rules.keep if room_at is None else room_at - call.clock()
        whose = "all" if tenant is None else "this tenant's share"
        reason = f"idempotency keys fill {whose} of `keys.max` ({rules.max})"
        raise refusal(Fault.BUSY, reason, wait, tenant_only=tenant is not None)

    def _end(self, call: Call, name: _Name, entry: _Running, failure: Failure | None) -> None:
        """Keep a success, and any failure after which running again would not be safe."""
        if self._running.get(name) is not entry:
            return
        fault = failure and failure.fault
        safe = failure is not None and safe_to_repeat(call, failure)
        kept = not safe and fault is not Fault.INTERRUPTED
        if entry.stored is not None:
            # Queued before the key is free here, so that the next call's look comes after it.
            entry.stored.end(failure, kept=kept)
            entry.stored = None
        results = self._results
        if failure is None:
            ending, parts = Ending(call.value, None, call.fallback), [call.value]
            status, executed = Status.OK, Executed.YES
        else:
            failure = _copy_of(failure)
            ending, parts = Ending(None, failure, call.fallback), [failure.value, failure.error]
            status, executed = failure.status, failure.executed
        size, fits, at = results.measure(*parts) if kept else 0, True, call.clock()
        with self._lock:
            del self._running[name]
            if kept or fault not in (Fault.CANCELLED, Fault.CUT, Fault.CUT_SLOW):
                entry.ending = ending
            if kept:
                expires = at + call.dep.settings.keys.keep
                used = UsedKey(*name, entry.arguments, expires, status, executed, ending)
                self._table.add(used)
                fits = results.keep(used, size)
                if in_real_time() and not call.dep.runtime.closed:
                    self._sweep_later(at)
            else:
                self._table.unreserve(call.tenant)
            for signal in entry.sharers:
                signal.set()
        if not fits:
            reason = "results fill their part of `gateway.max_buffered`, so some are not kept"
            call.dep.warn_rarely("keys", "full", reason)

    async def _share(self, call: Call, name: _Name, entry: _Running) -> bool:
        """Take the first call's ending. False if it left none, so this call must run itself."""
        signal = Signal(call.blocking)
        with self._lock:
            if (waits := self._running.get(name) is entry) and len(entry.sharers) < MAX_SHARERS:
                entry.sharers.add(signal)
        try:
            if waits and not (signal in entry.sharers and await signal.wait(call.time_left())):
                call.failure = Failure(Fault.CUT, "the first call with this key is still running")
                return True
        finally:
            with self._lock:
                entry.sharers.discard(signal)
        if entry.ending is not None:
            _adopt(call, entry.ending)
        return entry.ending is not None


async def _repeat(call: Call, used: UsedKey, stored: StoredKey | None) -> None:
    """Answer a duplicate of a call that has ended. The store may have what memory has let go."""
    if (ending := used.ending) is not None:
        _adopt(call, ending)
        return
    if stored is not None:
        await stored.look()
        found = stored.found or {}
        if "value" in found.get("ending", ()) and found["arguments"] == used.arguments:
            await stored.follow()
            return
    how = "succeeded" if used.status is Status.OK else f"ended as {used.status.value}"
    reason = f"the first call with this key {how}; its result is not kept, and it is not run again"
    call.failure = Failure(Fault.CALLER, reason, executed=used.executed)


def _adopt(call: Call, ending: Ending) -> None:
    call.value, call.fallback = ending.value, ending.fallback
    call.failure = ending.failure and _copy_of(ending.failure)


def _conflicts(call: Call, arguments: str | None, first: str | None) -> bool:
    """Fail a call whose key was first used with other arguments."""
    if arguments != first:
        call.failure = refusal(Fault.CALLER, "the key was used with other arguments")
        call.failure.error = KeyConflict(
            "this idempotency key was used before with other arguments"
        )
    return arguments != first


def _copy_of(failure: Failure) -> Failure:
    """Without tracebacks, whose frames would keep the first call's arguments alive."""
    duplicate = Failure(failure.fault)
    error = failure.error and _twin_of(failure.error)
    duplicate.__dict__ = failure.__dict__ | {"cut_by": None, "error": error}
    return duplicate


def _twin_of(error: BaseException) -> BaseException:
    """An exception of the same type and content, or else `error` itself."""
    try:
        twin = copy.copy(error)
        return twin if type(twin) is type(error) and twin.args == error.args else error
    except Exception:
        return error


def _inside_same_key(call: Call) -> bool:
    """A second wrapper with the same key would wait for itself."""
    return any(outer.options.key == call.options.key for outer in call.outer_calls())
