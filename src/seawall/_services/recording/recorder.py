"""Writes a line for each call and for each attempt that ran. `_sim/replay/lines.py` reads them.

A line holds names, times and outcomes: no payload, key, id of a request, or text from a peer. An
attempt has a line of its own, because a stream or a hedge may end after its call has.
"""

import atexit
import json
import math
import threading
import time
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import count
from typing import Any

from seawall._config.record import Record
from seawall._config.values import public_url
from seawall._engine.api import (
    MAX_LABEL_LENGTH,
    STREAM,
    SYNC,
    Attempt,
    Call,
    DependencyState,
    Plugin,
    Proceed,
    Runtime,
)
from seawall._policy.budget import DEFAULT_RESERVE
from seawall._policy.faults import Failure, Fault
from seawall._services.recording.files import RecordingWriter
from seawall._util.forks import renewed_in_children

_Line = dict[str, Any]

_LONGEST = 1e10
#: When the time of day gains this many seconds on the clock, the machine has slept or been set.
_JUMP = 5.0

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_public_url = lru_cache(1024)(public_url)


def _micros(seconds: float) -> int:
    """Within the range that a reader accepts, so that no caller can spoil a recording."""
    return int(seconds * 1e6) if 0 <= seconds < _LONGEST else int(_LONGEST * 1e6) * (seconds > 0)


class Recorder(Plugin):
    def __init__(self, runtime: Runtime, settings: Record) -> None:
        self._runtime, self._settings = runtime, settings
        self._numbers = count(1)
        self._epoch: tuple[Callable[[], float] | None, float] = None, 0.0
        self._start()
        _recorders.add(self)
        runtime.on_close(self._close)

    def _start(self) -> None:
        # Reentrant, because the collector may close an abandoned call while this thread holds it.
        self._lock = threading.RLock()
        self._writer = RecordingWriter(self._settings, partial(_group, self._runtime.services))
        atexit.register(self._writer.close)

    def _close(self) -> None:
        _recorders.discard(self)
        atexit.unregister(self._writer.close)
        self._writer.close()

    def configure(self, dep: DependencyState) -> None:
        if (settings := self._runtime.config.record) is not None:
            self._settings = settings
            self._writer.configure(settings)
        dep.plug(self, settings is not None)

    async def around_call(self, call: Call, proceed: Proceed) -> None:
        call.recorded_as, began = next(self._numbers), call.clock()
        line, status = self._arrival(call, began), "cancelled"
        try:
            await proceed(call)
            status = call.failure.status.value if call.failure else "ok"
            if status == "ok" and call.fallback:
                status = "fallback"
        except Exception:
            status = "failed"
            raise
        finally:
            line["took"], line["status"] = _micros(call.clock() - began), status
            self._write(line, call)

    def _arrival(self, call: Call, now: float) -> _Line:
        """What the caller chose. What the config chose is left out, as a replay may change it."""
        options, budget, parent, dep = call.options, call.budget, call.parent, call.dep
        line = {"call": call.recorded_as, "dependency": dep.dependency, "at": self._at(call, now)}
        is_on_thread = call.kind is SYNC and dep.settings.isolation == "thread"
        choices = (
            ("skill", options.skill and options.skill[:MAX_LABEL_LENGTH]),
            ("tenant", call.tenant),
            ("priority", budget.priority),
            ("own_priority", budget.priority_is_own or None),
            ("timeout", options.timeout and _micros(options.timeout)),
            ("idempotent", options.idempotent),
            ("pinned", options.peer and _public_url(options.peer)),
            ("stream", options.streaming or call.kind is STREAM or None),
            ("thread", (is_on_thread and not options.front) or None),
            ("fallback", callable(options.fallback or dep.settings.fallback) or None),
        )
        for key, value in choices:
            if value is not None:
                line[key] = value
        if parent is not None and (outer := parent.call).recorded_as:
            line["parent"] = outer.recorded_as, outer.dep.dependency, parent.number
        elif budget.retries is not None:
            line["retries"] = max(0, budget.retries.left)
        if call.budget_ends < (parent.call.budget_ends if parent else math.inf):
            line["budget"] = _micros(call.budget_ends - now)
            if budget.reserve != DEFAULT_RESERVE:
                line["reserve"] = _micros(budget.reserve)
        return line

    def attempt_ended(self, attempt: Attempt, failure: Failure | None, value: object) -> None:
        call = attempt.call
        if not call.recorded_as or attempt.number > call.attempts:  # It was refused at a gate.
            return
        started = attempt.started
        line = _naming(attempt)
        line["at"], line["took"] = self._at(call, started), _micros(call.clock() - started)
        if attempt.peer.url is not None:
            line["peer"] = _public_url(attempt.peer.url)
        if attempt.answered_at is not None:
            line["first"] = _micros(attempt.answered_at - started)
        if attempt.detached:
            line["detached"] = True
        if failure is not None and not (attempt.detached and failure.fault is Fault.CANCELLED):
            line |= _failure(attempt, failure)
        self._write(line, call)
        if failure is not None and call.kind is SYNC and not call.options.front:
            with call.dep.admission.lock:
                if attempt.holds:
                    attempt.on_release(partial(self._returned, attempt))

    def _returned(self, attempt: Attempt) -> None:
        """A thread that outlived its caller has ended, which shows how long its work takes."""
        took = _micros(attempt.call.clock() - attempt.started)
        self._write(_naming(attempt) | {"returned": took}, attempt.call)

    def _at(self, call: Call, now: float) -> int:
        """The time of day, by a clock that never steps back."""
        clock, epoch = self._epoch
        is_behind = clock is time.monotonic and time.time() - clock() > epoch + _JUMP
        if clock is not call.clock or is_behind:
            self._epoch = _, epoch = call.clock, time.time() - call.clock()
        return _micros(epoch + now)

    def _write(self, line: _Line, call: Call) -> None:
        data = _encode(line).encode()
        with self._lock:
            self._writer.write(data, call.tenant)


#: A forked child writes files of its own. It starts at once, while it has only one thread.
_recorders = renewed_in_children(Recorder._start)


def _naming(attempt: Attempt) -> _Line:
    call = attempt.call
    return {"attempt": attempt.number, "of": call.recorded_as, "dependency": call.dep.dependency}


def _failure(attempt: Attempt, failure: Failure) -> _Line:
    line: _Line = {"fault": failure.fault.name.lower(), "executed": failure.executed.value}
    line["allowed"] = _micros(attempt.cut_at - attempt.started)
    if failure.retry_after is not None:
        line["retry_after"], line["rests"] = _micros(failure.retry_after), failure.rests
    if failure.should_retry is not None:
        line["should_retry"] = failure.should_retry
    return line


def _group(services: dict[str, Any]) -> str | None:
    """What a gateway's workers have in common, since they share their slots."""
    group = getattr(services.get("fleet"), "group", None)
    return None if group is None else str(group.name)
