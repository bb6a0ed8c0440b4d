"""Log lines, written by a thread of their own so that a stuck handler cannot stop calls."""

import logging
import threading
import time
from collections import deque

from seawall._content.quoting import printable

MAX_PENDING = 1_000
#: While handlers keep up, the caller gives them this long, so lines stay in step with its own.
_PATIENCE = 0.02

logger = logging.getLogger("seawall")


class Log:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pending: deque[tuple[int, str]] = deque(maxlen=MAX_PENDING)
        self._writer: threading.Thread | None = None
        self._handlers_keep_up = True

    def write(self, level: int, line: str) -> None:
        if not logger.isEnabledFor(level):
            return
        with self._lock:
            self._pending.append((level, printable(line)))
            if self._writer is not None and self._writer.is_alive():
                return
            writer = threading.Thread(target=self._drain, name="seawall-log", daemon=True)
            try:
                writer.start()
            except RuntimeError:
                # No thread can start. During exit there is no next writer to leave the line for.
                if not threading.main_thread().is_alive():
                    self._drain()
                return
            self._writer = writer
        if self._handlers_keep_up:
            writer.join(_PATIENCE)

    def flush(self, seconds: float) -> None:
        if (writer := self._writer) is not None and writer is not threading.current_thread():
            writer.join(seconds)

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._pending:
                    self._writer = None
                    return
                level, line = self._pending.popleft()
            started = time.monotonic()
            logger.log(level, "%s", line)
            self._handlers_keep_up = time.monotonic() - started < _PATIENCE / 4
