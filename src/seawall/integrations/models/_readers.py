"""Gives a response's body to its `ModelAttempt`, in async and in blocking code.

A reader is also the body that the SDK gets, if the answer goes on as a stream.
"""

from __future__ import annotations

import math
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from seawall._engine.api import at_deadline
from seawall._policy.exceptions import failure_of
from seawall._policy.faults import Failure
from seawall._protocols.models.attempt import ModelAttempt, unread
from seawall._util.timeouts import within
from seawall.integrations.http._errors import raise_failure


def _broken(error: Exception) -> Failure:
    failure = failure_of(error)
    failure.reason = f"the reply broke off ({failure.reason})"
    return failure


def too_late(model: ModelAttempt) -> Failure:
    """For a wait that has run out: it was the deadline's, or else the peer's silence."""
    return model.silence() if model.remote.time_left() > 0 else model.remote.attempt.timed_out()


class _Reader:
    def __init__(self, model: ModelAttempt, response: Any, library: Any) -> None:
        self.model = model
        self.first = b""
        self._library = library
        self._reading = False
        self._attempt = model.remote.attempt
        self._attempt.on_release(response.stream.abandon)

    def _reclaim(self) -> None:
        """At the deadline: a caller who neither reads nor closes loses the slot."""
        if not (self._reading or self.model.holding):
            self._attempt.finish(unread())

    def _raise_if_broken(self) -> None:
        if self.model.must_abort and self._attempt.call.failure is not None:
            raise_failure(self._attempt.call, self._library)


class AsyncReader(_Reader):
    def __init__(self, model: ModelAttempt, response: Any, library: Any) -> None:
        super().__init__(model, response, library)
        self._chunks: AsyncIterator[bytes] = aiter(response.stream)
        self._cancel_alarm: Callable[[], None] | None = None

    def handed_over(self) -> None:
        self._cancel_alarm = at_deadline(self._attempt, self._reclaim)

    async def next(self) -> bytes:
        model = self.model
        if self._attempt.finished:
            return model.broke(unread())
        # While it is holding, the engine keeps the deadline.
        seconds = min(model.patience(), math.inf if model.holding else model.remote.time_left())
        self._reading = True
        try:
            if seconds <= 0:
                raise TimeoutError
            chunk = await within(seconds, self._chunk())
        except TimeoutError:
            return model.broke(too_late(model))
        except Exception as error:
            return model.broke(_broken(error))
        finally:
            self._reading = False
        model.waited()
        return model.feed(chunk)

    async def _chunk(self) -> bytes:
        async for chunk in self._chunks:
            if chunk:
                return chunk
        return b""

    async def __aiter__(self) -> AsyncIterator[bytes]:
        data, self.first = self.first, b""
        try:
            while data or not self.model.over:
                if data:
                    yield data
                data = b"" if self.model.over else await self.next()
        finally:
            await self.aclose()
        self._raise_if_broken()

    async def aclose(self) -> None:
        if self._cancel_alarm is not None:
            self._cancel_alarm()
        self.model.leave()


class SyncReader(_Reader):
    """A thread drops the connection when a wait runs out, since a trickle beats read timeouts."""

    def __init__(self, model: ModelAttempt, response: Any, library: Any) -> None:
        super().__init__(model, response, library)
        self._chunks: Iterator[bytes] = filter(None, response.stream)
        self._abandon = response.stream.abandon
        self._clock = self._attempt.call.clock
        #: When the read in progress runs out, and when the thread next looks.
        self._due = self._looks_at = math.inf
        self._struck = self._released = False
        self._changed = threading.Condition()
        if model.remote.enforcing:
            self._attempt.on_release(self._release)
            self._attempt.call.dep.threads.submit(self._watch)

    def handed_over(self) -> None:
        if self._struck:
            self._reclaim()

    def _release(self) -> None:
        with self._changed:
            self._released = True
            self._changed.notify()

    def _watch(self) -> None:
        with self._changed:
            while not self._released:
                self._looks_at = min(self._due, self._attempt.cut_at)
                if (left := self._looks_at - self._clock()) <= 0:
                    self._struck = True
                    break
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
        if self._struck:
            self._abandon()
            self._reclaim()

    def _allow(self, seconds: float) -> None:
        with self._changed:
            self._due = self._clock() + seconds
            if self._due < self._looks_at:
                self._changed.notify()

    def next(self) -> bytes:
        model = self.model
        if self._attempt.finished:
            return model.broke(unread())
        if (patience := model.patience()) <= 0:
            return model.broke(too_late(model))
        self._reading = True
        self._allow(patience)
        try:
            chunk = b"" if self._struck else next(self._chunks, b"")
        except Exception as error:
            return model.broke(too_late(model) if self._struck else _broken(error))
        finally:
            self._allow(math.inf)
            self._reading = False
        if self._struck:
            return model.broke(too_late(model))
        model.waited()
        return model.feed(chunk)

    def __iter__(self) -> Iterator[bytes]:
        data, self.first = self.first, b""
        try:
            while data or not self.model.over:
                if data:
                    yield data
                data = b"" if self.model.over else self.next()
        finally:
            self.close()
        self._raise_if_broken()

    def close(self) -> None:
        self.model.leave()
