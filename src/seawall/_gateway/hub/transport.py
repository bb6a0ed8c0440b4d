"""What a connection needs of a transport, and the one for stdio."""

from __future__ import annotations

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from seawall._config.dependency import DependencySettings
from seawall._content.limits import Meter
from seawall._engine.api import RemoteAttempt
from seawall._gateway.hub.clients import Inbound
from seawall._gateway.mcp.child import KeptChild, ask_child
from seawall._gateway.mcp.messages import Answer
from seawall._gateway.mcp.relay import Relay
from seawall._http.headers import Headers
from seawall._policy.limits.memory import FREE, footprint
from seawall._policy.outcome import Executed
from seawall._protocols.common import jsonrpc
from seawall._protocols.common.jsonrpc import Json
from seawall._protocols.mcp.handshakes import NOT_READY
from seawall._protocols.mcp.roots import RootsGate
from seawall._util.clock import now
from seawall.integrations._mcp_process import Child

#: What a server gets of the gateway's environment, which holds the secrets of all the others.
INHERITED = frozenset(
    {
        *("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER"),
        *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE"),
    }
    | {
        *("APPDATA", "COMSPEC", "HOMEDRIVE", "HOMEPATH", "LOCALAPPDATA", "PATHEXT", "PROGRAMFILES"),
        *("PROCESSOR_ARCHITECTURE", "SYSTEMDRIVE", "SYSTEMROOT", "TEMP", "USERNAME", "USERPROFILE"),
    }
)
#: A server may send this many messages a second besides its answers, and a burst of as many.
#: One that belongs to no call counts as `UNRELATED` of them, and so does each kilobyte.
PER_SECOND, UNRELATED = 2_000, 20
#: The reason of a failure after which a request may at once be sent in a new session.
LOST_SESSION = "the server has lost the session"


@dataclass(slots=True, eq=False)
class Work:
    """One attempt of a client's call, on its way through a connection."""

    inbound: Inbound
    relay: Relay
    remote: RemoteAttempt
    headers: Headers


#: Takes a server's notification or request, with the call that it came in if that is known.
#: Returns whether it belongs to a call.
Hear = Callable[["Transport", Json, Work | None], bool]


class Transport(ABC):
    """One process, or one session with a server. Its coroutines raise `Failure`.

    Attributes:
        ended: Done, with the reason in words, once it is of no more use.
        version: The revision that has been agreed.
    """

    ended: asyncio.Future[str]
    version: str | None = None
    #: Whether a message comes in the response to the request that it belongs to.
    relates = False
    #: Holds calls back until the server has its client's roots.
    gate: RootsGate

    def __init__(self, hear: Hear) -> None:
        self._hear = hear
        self._paid_until = 0.0

    @property
    def has_session(self) -> bool:
        """Whether the server may be keeping state for it."""
        return True

    @abstractmethod
    async def ask(self, message: Json, meter: Meter | None, work: Work | None = None) -> Answer:
        """The answer to a request. If this ends early, it cancels the request.

        With no meter, the messages before the answer may be endless.
        """

    @abstractmethod
    async def tell(self, message: Json) -> None:
        """Send a notification or a response."""

    async def listen(self) -> None:  # noqa: B027
        """After `initialize`: start to hear the messages that belong to no request."""

    @abstractmethod
    async def close(self, *, at_once: bool = False) -> None:
        """`at_once` gives a process no time to end by itself."""

    async def heard(self, message: Json, work: Work | None, size: int) -> None:
        await self.pace(size, self._hear(self, message, work))

    async def pace(self, size: int, is_related: bool = False) -> None:
        """Read no faster than the rate, so that a flood costs its own server and nobody else."""
        cost, at = (1 if is_related else UNRELATED) + size // 1024, now()
        self._paid_until = max(self._paid_until, at - 1.0) + cost / PER_SECOND
        if self._paid_until > at:
            await asyncio.sleep(self._paid_until - at + 0.05)


async def written(message: Json, work: Work | None) -> bytes:
    return await work.relay.written(work.remote, message) if work else jsonrpc.dumps(message)


def counted(answer: Answer, work: Work | None) -> Answer:
    """Count an answer that was read for no caller in particular against its own."""
    if len(answer.raw) > FREE // 4 and work is not None and work.inbound.origin is not None:
        work.inbound.origin.account().take(footprint(answer.raw), Executed.UNKNOWN)
    return answer


class _PacedChild(KeptChild):
    """Also slows a flood of lines that are no messages, or that answer nothing."""

    was_heard = False
    pace: Callable[[int], Awaitable[None]] | None = None

    async def _take(self, line: bytes) -> None:
        waiting, self.was_heard = len(self._waiting), False
        await super()._take(line)
        if not self.was_heard and len(self._waiting) == waiting and self.pace and self.alive:
            await self.pace(len(line))


class StdioTransport(Transport):
    _child: _PacedChild

    async def open(self, name: str, settings: DependencySettings) -> None:
        assert settings.command is not None
        env = {key: value for key, value in os.environ.items() if key.upper() in INHERITED}
        env |= settings.environment()
        self._child = _PacedChild(name, self._take)
        await self._child.start(settings.command, env, settings.working_dir)
        self._child.pace, self.ended = self.pace, self._child.ended

    async def _take(self, child: Child, line: bytes, message: Json) -> None:
        assert isinstance(child, _PacedChild)
        child.was_heard = True
        if child.alive:
            await self.heard(message, None, len(line))

    async def ask(self, message: Json, meter: Meter | None, work: Work | None = None) -> Answer:
        child, line = self._child, await written(message, work)
        remote = None if work is None else work.remote
        if child.stalled and remote is not None:
            async with remote.before_sending(NOT_READY):
                await child.writable()
        return counted(await ask_child(child, message["id"], line, meter or Meter(), remote), work)

    async def tell(self, message: Json) -> None:
        await self._child.writable()
        self._child.write(jsonrpc.dumps(message))

    async def close(self, *, at_once: bool = False) -> None:
        if at_once:
            self._child.terminate()
        await self._child.stop()
