"""The gateway's stdio servers: a request to one, and a process that cannot outlive the gateway."""

from __future__ import annotations

import logging
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from seawall._content.limits import Meter
from seawall._engine.api import Log, RemoteAttempt
from seawall._gateway.mcp.messages import Answer
from seawall._protocols.common import jsonrpc
from seawall._protocols.mcp.lines import Lines, Unread
from seawall._protocols.mcp.messages import Json, cancellation
from seawall._util.clock import now
from seawall.integrations._mcp_process import Child, Hear, patience_of

_KEEPER = str(Path(__file__).with_name("keeper.py"))
#: Of stderr, a process gets this many lines of this many bytes into the log in each window.
MAX_LINES, MAX_LINE, WINDOW = 100, 2_000, 10.0

_log = Log()


def parse_line(line: bytes) -> Json:
    return jsonrpc.read(line, exact=False)


async def ask_child(
    child: Child, id: object, line: bytes, meter: Meter, remote: RemoteAttempt | None = None
) -> Answer:
    """If this ends early it cancels the request, and `remote` keeps its slot until that is seen."""
    try:
        raw, message = await child.ask(id, line, meter, is_work=remote is not None)
    except BaseException:
        if remote is None:
            child.write(jsonrpc.dumps(cancellation(id)))
        elif child.alive:
            remote.cancel(child.cancel(id, patience_of(remote)))
        raise
    return Answer(message, raw)


class KeptChild(Child):
    """On POSIX it runs under `keeper.py`, which ends its whole tree when the lifeline closes.

    Its stderr goes to the log.
    """

    _lifeline: int | None = None
    _lines_left, _window_ends = 0, 0.0

    def __init__(self, name: str, hear: Hear) -> None:
        """`name` begins the lines in the log."""
        super().__init__(parse_line, hear)
        self._name, self._errors = name, Lines()

    async def _spawn(
        self, command: Sequence[str], env: Mapping[str, str], cwd: Path | None
    ) -> None:
        program = _found(command[0], env, cwd)
        if sys.platform == "win32":
            await super()._spawn([program, *command[1:]], env, cwd)
            return
        theirs, self._lifeline = os.pipe()
        words = [sys.executable, "-IS", _KEEPER, str(theirs), *command]
        try:
            await self._loop.subprocess_exec(
                lambda: self, *words, env=env, cwd=cwd, pass_fds=[theirs], start_new_session=True
            )
        except BaseException:
            self._cut_lifeline()
            raise
        finally:
            os.close(theirs)

    def _cut_lifeline(self) -> None:
        if self._lifeline is not None:
            os.close(self._lifeline)
            self._lifeline = None

    def _signal(self, *, hard: bool) -> None:
        if hard and sys.platform != "win32":
            self._cut_lifeline()  # SIGKILL would end the keeper before it had done its work.
        else:
            super()._signal(hard=hard)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 2:
            self._take_errors(b"\n")
        else:
            super().pipe_connection_lost(fd, exc)

    def _take_errors(self, data: bytes) -> bool:
        """False if the window's lines are used up, or `data` is a flood with no end of line."""
        if now() >= self._window_ends:
            self._lines_left, self._window_ends = MAX_LINES, now() + WINDOW
        if self._lines_left <= 0:
            return False
        for line in self._errors.feed(data, MAX_LINE)[: self._lines_left]:
            text = line.head + b"..." if isinstance(line, Unread) else line
            _log.write(logging.INFO, f"{self._name} (stderr): {text.decode(errors='replace')}")
            self._lines_left -= 1
        if self._lines_left <= 0:
            self._errors = Lines()
            dropping = f"over {MAX_LINES} lines in {WINDOW:g} s, so the rest are dropped"
            _log.write(logging.WARNING, f"{self._name} (stderr): {dropping}")
        return self._lines_left > 0 and len(data) < MAX_LINES * MAX_LINE // 8


def _found(program: str, env: Mapping[str, str], cwd: Path | None) -> str:
    """Where the program is. On Windows "npx" is really "npx.cmd". Raises OSError."""
    if os.path.dirname(program):
        program = os.path.join(cwd or "", program)
    if found := shutil.which(program, path=env.get("PATH")):
        return found
    why = "Permission denied" if os.path.isfile(program) else "No such file or directory"
    raise OSError(0, why, program)
