"""Server-sent events: a bounded, incremental reader that keeps each event's bytes for relaying."""

from __future__ import annotations

KEEPALIVE = b": keep-alive\n\n"
_BOM = b"\xef\xbb\xbf"
_CR, _LF = b"\r\n"


class EventTooLarge(ValueError):
    """One event is longer than the reader's limit."""


class Event:
    """One block of a stream, up to its blank line.

    Attributes:
        data: Its data lines joined by LF, or None when it has none, as in a comment.
    """

    __slots__ = ("_block", "data")

    def __init__(self, block: bytes) -> None:
        self._block = block
        values = self._values(b"data")
        self.data = b"\n".join(values) if values else None

    @property
    def raw(self) -> bytes:
        """The block and its blank line, with every line ended by LF."""
        return self._block + b"\n\n"

    @property
    def name(self) -> bytes:
        """The event's type, which is b"message" unless it names another."""
        return self.field(b"event") or b"message"

    @property
    def message(self) -> bytes | None:
        """`data`, unless the event is of another type, such as a server's own `ping`."""
        return self.data if self.name == b"message" else None

    def _values(self, name: bytes) -> list[bytes]:
        fields = [line.partition(b":") for line in self._block.split(b"\n")]
        return [value.removeprefix(b" ") for key, _, value in fields if key == name]

    def field(self, name: bytes) -> bytes | None:
        """The last value of a field, such as b"id" or b"event"."""
        values = self._values(name)
        return values[-1] if values else None

    def with_data(self, data: bytes) -> bytes:
        """The bytes of this event with other data, and its other fields kept."""
        lines = self._block.split(b"\n")
        kept = [line + b"\n" for line in lines if line.partition(b":")[0] != b"data"]
        return b"".join(kept) + encode(data)


class _DataLine(Event):
    """The usual event: one data line and nothing else."""

    __slots__ = ()

    data: bytes
    name = b"message"

    def __init__(self, data: bytes) -> None:
        self.data = data

    @property
    def raw(self) -> bytes:
        return b"data: %b\n\n" % self.data

    def field(self, name: bytes) -> bytes | None:
        return self.data if name == b"data" else None

    def with_data(self, data: bytes) -> bytes:
        return encode(data)


def _event_of(block: bytes) -> Event:
    return _DataLine(block[6:]) if block[:6] == b"data: " and _LF not in block else Event(block)


def encode(data: bytes, event: bytes | None = None) -> bytes:
    """The bytes of one event."""
    lines = b"".join([b"data: %b\n" % line for line in data.splitlines() or [b""]])
    return b"event: %b\n%b\n" % (event, lines) if event else lines + b"\n"


def _data_lines(chunk: bytes) -> list[Event] | None:
    """The usual chunk, whole events of one data line each, is cut at a third of the cost."""
    end = b"\r\n\r\n" if _CR in chunk else b"\n\n"
    if chunk[:6] != b"data: " or chunk[-len(end) :] != end:
        return None
    lines = chunk[6 : -len(end)].split(end + b"data: ")
    text = b"".join(lines)
    return None if _LF in text or _CR in text else list(map(_DataLine, lines))


class Reader:
    """Cuts a stream into events, in time linear in its length, however it was chunked.

    An unfinished event at the end of a stream is never returned, as the standard requires.
    """

    __slots__ = ("_after_cr", "_limit", "_pending", "_start")

    def __init__(self, max_event: int) -> None:
        self._limit = max_event
        self._pending = bytearray()
        self._after_cr = False
        self._start: bytes | None = b""  # the first bytes, while they may yet be a byte order mark

    @property
    def pending(self) -> int:
        """The size of the event that is being read."""
        return len(self._pending)

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that `chunk` completes. Raises EventTooLarge."""
        if self._start is not None:
            chunk = self._start + chunk
            if len(chunk) < len(_BOM) and _BOM.startswith(chunk):
                self._start = chunk
                return []
            self._start = None
            chunk = chunk.removeprefix(_BOM)
        if self._after_cr and chunk:
            self._after_cr = False
            chunk = chunk.removeprefix(b"\n")
        if not chunk:
            return []
        pending = self._pending
        may_be_long = len(pending) + len(chunk) > self._limit
        if not pending and not may_be_long and (events := _data_lines(chunk)):
            return events
        self._after_cr = chunk[-1] == _CR
        lines = chunk.splitlines()
        unfinished = b"" if self._after_cr or chunk[-1] == _LF else lines.pop()
        events = []
        block: list[bytes] = []
        for line in lines:
            if pending:  # An event that began in an earlier chunk.
                if line or pending[-1] != _LF:
                    pending += line + b"\n"
                    continue
                block = [bytes(pending[:-1])]
                pending.clear()
            if line:
                block.append(line)
            elif block:
                whole = b"\n".join(block)
                if may_be_long:
                    self._check(len(whole))
                events.append(_event_of(whole))
                block = []
        if block or unfinished:
            pending += b"\n".join([*block, unfinished])
        if may_be_long:
            self._check(len(pending) - pending.endswith(b"\n"))
        return events

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise EventTooLarge(f"an event is longer than {self._limit} bytes")
