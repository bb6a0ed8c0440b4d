"""Applies a config file again when it changes, in this process and in each that it forks."""

from __future__ import annotations

import logging
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from seawall._config.problems import ConfigError
from seawall._config.reader import load_config
from seawall._util.forks import renewed_in_children

if TYPE_CHECKING:
    from seawall._engine.api import Runtime

log = logging.getLogger("seawall")

POLL = 0.5

_Version = tuple[int, int, int] | None


def version_of(file: Path) -> _Version:
    """None while the file is missing or empty, as it is in the middle of a save."""
    try:
        found = file.stat()
    except OSError:
        return None
    return (found.st_ino, found.st_mtime_ns, found.st_size) if found.st_size else None


class Reloader:
    """`applied` is the version from before the file was read, so that no change is missed."""

    def __init__(self, runtime: Runtime, file: Path, applied: _Version) -> None:
        self._runtime, self._file = runtime, file
        self._applied = self._seen = applied
        runtime.on_close(lambda: self._stop.set())
        _reloaders.add(self)
        self._start()

    def _start(self) -> None:
        self._stop = threading.Event()
        if not self._runtime.closed:
            threading.Thread(target=self._run, name="seawall-reload", daemon=True).start()

    def _run(self) -> None:
        while not self._stop.wait(POLL):
            # A version is read once it has stood for one poll, so that its writer has finished.
            earlier, self._seen = self._seen, version_of(self._file)
            if self._seen is not None and self._seen == earlier != self._applied:
                try:
                    self._runtime.reconfigure(load_config(self._file))
                except ConfigError as error:
                    log.error("the old config stays in force: %s", error)
                except Exception:  # Watching must go on, since the next save may mend it.
                    log.exception("%s could not be applied", self._file)
                self._applied = earlier


_reloaders = renewed_in_children(Reloader._start)
