"""Finds a revision that a server speaks."""

from __future__ import annotations

import asyncio
import contextlib
from importlib.metadata import version
from typing import NamedTuple

from seawall._content.limits import Meter
from seawall._gateway.hub.transport import Transport
from seawall._gateway.mcp.messages import Answer
from seawall._policy.faults import Failure, Fault, refusal
from seawall._protocols.common.jsonrpc import Json
from seawall._protocols.mcp.messages import object_in, request_of
from seawall._protocols.mcp.revisions import STATELESS, WITH_HANDSHAKE, with_envelope

SEAWALL = {"name": "seawall", "version": version("seawall")}
#: A server that has answered a ping, and after this long not `server/discover`, never will.
_AFTER_A_PING = 1.0
_MAX_INSTRUCTIONS = 16 * 2**10
#: How a URL that has another transport, or a server of another revision, turns a handshake down.
TURNED_DOWN = (400, 404, 405)


class Greeting(NamedTuple):
    capabilities: Json
    instructions: str


class NoHandshake(Failure):
    """The server has turned down every revision."""


async def shake_hands(transport: Transport, capabilities: Json, *, stateless: bool) -> Greeting:
    """Try the client's own kind of revision first, which needs no translation. Raises `Failure`."""
    for attempt in (_discover, _initialize) if stateless else (_initialize, _discover):
        answer = await attempt(transport, capabilities)
        if transport.version is not None and answer is not None:
            result = answer.result or {}
            text = result.get("instructions")
            instructions = text[:_MAX_INSTRUCTIONS] if isinstance(text, str) else ""
            return Greeting(object_in(result, "capabilities"), instructions)
        if answer is not None and answer.status in (401, 403, 429):
            break
    if answer is not None and answer.status not in (200, *TURNED_DOWN):
        raise answer.failure() or refusal(Fault.NOT_SENT, f"HTTP {answer.status}")
    status = f" (HTTP {answer.status})" if answer is not None and answer.status != 200 else ""
    raise NoHandshake(Fault.NOT_SENT, f"the server refused the handshake{status}")


async def _initialize(transport: Transport, capabilities: Json) -> Answer | None:
    hello = {"protocolVersion": WITH_HANDSHAKE[-1], "capabilities": capabilities}
    request = request_of("initialize", hello | {"clientInfo": SEAWALL})
    answer = await transport.ask(request, Meter())
    if (agreed := (answer.result or {}).get("protocolVersion")) in WITH_HANDSHAKE:
        transport.version = agreed
        await transport.listen()
        await transport.tell({"jsonrpc": "2.0", "method": "notifications/initialized"})
    return answer


async def _discover(transport: Transport, capabilities: Json) -> Answer | None:
    params = {"_meta": with_envelope({}, capabilities, SEAWALL, None)}
    transport.version, answer = STATELESS, None
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as limit:
                pinging = asyncio.create_task(_cut_after_a_ping(transport, limit))
                try:
                    answer = await transport.ask(request_of("server/discover", params), Meter())
                finally:
                    pinging.cancel()
    finally:
        versions = ((answer and answer.result) or {}).get("supportedVersions")
        transport.version = (
            STATELESS if isinstance(versions, list) and STATELESS in versions else None
        )
    return answer


async def _cut_after_a_ping(transport: Transport, limit: asyncio.Timeout) -> None:
    """Some servers on stdio ignore a method that they don't know. Others are slow to start."""
    if not transport.relates:
        await asyncio.sleep(_AFTER_A_PING)
        with contextlib.suppress(Failure):
            await transport.ask(request_of("ping", {}), Meter())
            limit.reschedule(asyncio.get_running_loop().time() + _AFTER_A_PING)
