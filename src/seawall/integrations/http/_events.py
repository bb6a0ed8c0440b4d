"""Notices when an event stream ends in an error, as a model provider's may inside its 200."""

from __future__ import annotations

from seawall._policy.faults import Failure, Fault
from seawall._protocols.common import sse
from seawall._protocols.common.jsonrpc_errors import INTERNAL_ERROR
from seawall._protocols.models.consequences import failure_of
from seawall._protocols.models.errors import classify, error_of
from seawall._protocols.models.fields import parsed
from seawall._protocols.models.openai import Responses

_MAX_EVENT = 2**20
_MARKS = (b"error", b"response.failed")
#: It knows the other dialects' error events too.
_DIALECT = Responses()


class LastEvent:
    """Give it the stream's decoded bytes. Only an event that mentions an error is parsed."""

    def __init__(self) -> None:
        self._reader = sse.Reader(_MAX_EVENT)
        self._last: sse.Event | None = None

    def feed(self, piece: bytes) -> None:
        try:
            events = self._reader.feed(piece)
        except sse.EventTooLarge:  # No error is so long.
            self._reader, self._last, events = sse.Reader(_MAX_EVENT), None, []
        for event in reversed(events):
            is_bare_json = event.data is None and event.raw.startswith(b"{")
            if is_bare_json or event.data not in (None, b"[DONE]"):
                self._last = event
                break

    def failure(self) -> Failure | None:
        """The verdict, once the reader has stopped."""
        if 0 < self._reader.pending < _MAX_EVENT:
            whole = self._last
            self.feed(b"\n\n")
            if self._last is not None and parsed(self._last.data or self._last.raw) is None:
                self._last = whole
        if (event := self._last) is None or not any(mark in event.raw for mark in _MARKS):
            return None
        data = parsed(event.data or event.raw)
        error = _DIALECT.error_in(data) if isinstance(data, dict) else None
        if error is None and event.name != b"error":
            return None
        error = error_of(data) if error is None else error
        failure = failure_of(classify(None, error), error, None, has_run=True)
        if isinstance(data, dict) and "jsonrpc" in data and error.get("code") != INTERNAL_ERROR:
            failure.fault = Fault.CALLER
        failure.reason = "the stream ended in an error event"
        return failure
