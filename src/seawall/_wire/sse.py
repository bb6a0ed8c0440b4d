"""Server-sent events: a bounded, incremental reader that keeps each event's bytes for relaying."""

from __future__ import annotations

KEEPALIVE = b": keep-alive\n\n"
_BOM = b"\xef\xbb\xbf"


class EventTooLarge(ValueError):
    """One event is longer than the reader's limit."""


class Event:
    """One block of a stream, up to its blank line.

    Attributes:
        raw: The block and its blank line, with every line ended by LF.
        data: Its data lines joined by LF, or None when it has none, as in a comment.
    """

    __slots__ = ("data", "raw")

    def __init__(self, block: bytes) -> None:
        self.raw = block + b"\n\n"
        self.data: bytes | None
        if block.startswith(b"data: ") and b"\n" not in block:
            self.data = block[6:]
        else:
            lines = self._values(b"data")
            self.data = b"\n".join(lines) if lines else None

    def _values(self, name: bytes) -> list[bytes]:
        fields = (line.partition(b":") for line in self.raw.split(b"\n"))
        return [value.removeprefix(b" ") for key, _, value in fields if key == name]

    def field(self, name: bytes) -> bytes | None:
        """The last value of a field, such as b"id" or b"event"."""
        values = self._values(name)
        return values[-1] if values else None

    def with_data(self, data: bytes) -> bytes:
        """The bytes of this event with other data, and its other fields kept."""
        lines = self.raw[:-2].split(b"\n")
        kept = [line + b"\n" for line in lines if line.partition(b":")[0] != b"data"]
        return b"".join(kept) + encode(data)


def encode(data: bytes, event: bytes | None = None) -> bytes:
    """The bytes of one event."""
    lines = b"".join([b"data: %b\n" % line for line in data.splitlines() or [b""]])
    return b"event: %b\n%b\n" % (event, lines) if event else lines + b"\n"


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

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that `chunk` completes. Raises EventTooLarge."""
        if self._start is not None:
            chunk = self._start + chunk
            if len(chunk) < len(_BOM) and _BOM.startswith(chunk):
                self._start = chunk
                return []
            self._start = None
            chunk = chunk.removeprefix(_BOM)
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

        pending = self._pending
        if pending:
            straddles = pending.endswith(b"\n") and chunk.startswith(b"\n")
            pending += chunk
            if not straddles and b"\n\n" not in chunk:
                self._check(len(pending) - pending.endswith(b"\n"))
                return []
            chunk = bytes(pending)
            pending.clear()
        blocks = chunk.split(b"\n\n")
        rest = blocks.pop().lstrip(b"\n")
        if len(chunk) > self._limit:
            self._check(max(len(block.strip(b"\n")) for block in (*blocks, rest)))
        pending += rest
        return [Event(block.lstrip(b"\n")) for block in blocks if block]

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise EventTooLarge(f"an event is longer than {self._limit} bytes")
