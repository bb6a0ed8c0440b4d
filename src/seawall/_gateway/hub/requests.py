"""What a hub checks of a client's message, and does with one that awaits no response."""

from __future__ import annotations

from functools import lru_cache

from seawall._gateway.hub.clients import Client
from seawall._gateway.mcp.messages import Answer, Request
from seawall._http.headers import Headers
from seawall._protocols.common.jsonrpc import INVALID_PARAMS, INVALID_REQUEST, dumps, loads
from seawall._protocols.mcp.messages import (
    CANCELLED,
    HEADER_MISMATCH,
    VERSION_HEADER,
    VERSION_KEY,
    WORK,
)
from seawall._protocols.mcp.revisions import (
    CAPABILITIES_KEY,
    ROOTS_CHANGED,
    STATELESS,
    UNSUPPORTED_VERSION,
    WITH_HANDSHAKE,
    profile_of,
)


def check_envelope(request: Request, headers: Headers | None) -> Answer | None:
    """The refusal of a request that lacks what its revision requires. `headers` are HTTP's."""
    id, meta = request.id, request.meta
    header = None if headers is None else headers.get(VERSION_HEADER)
    version = meta.get(VERSION_KEY, header)
    if version in WITH_HANDSHAKE or version is None:
        return None
    if not request.stateless and VERSION_KEY not in meta:
        reason = f"the MCP-Protocol-Version is none of {', '.join([*WITH_HANDSHAKE, STATELESS])}"
        return (
            None
            if request.method == "initialize"
            else Answer.of_error(id, INVALID_REQUEST, reason, 400)
        )
    if not request.is_call:
        return None
    if VERSION_KEY not in meta or not isinstance(meta.get(CAPABILITIES_KEY), dict):
        reason = f"'_meta' needs {VERSION_KEY} and {CAPABILITIES_KEY}"
        return Answer.of_error(id, INVALID_PARAMS, reason, 400)
    if headers is not None and (
        header is None
        or "mcp-method" not in headers
        or (request.method in WORK and "mcp-name" not in headers)
    ):
        reason = "the headers MCP-Protocol-Version, Mcp-Method and Mcp-Name must repeat the body"
        return Answer.of_error(id, HEADER_MISMATCH, reason, 400)
    if version != STATELESS:
        data = {"supported": [STATELESS], "requested": str(version)[:64]}
        return Answer.of_error(id, UNSUPPORTED_VERSION, "Unsupported protocol version", 400, data)
    return None


def client_of(request: Request, tenant: str | None) -> Client:
    """The sender of a request of 2026-07-28."""
    capabilities = request.meta.get(CAPABILITIES_KEY)
    if not capabilities or not isinstance(capabilities, dict):
        return Client(tenant, "{}")
    text = dumps(capabilities)
    return Client(tenant, _profile_of(text) if len(text) < 1024 else profile_of(capabilities))


@lru_cache(256)
def _profile_of(capabilities: bytes) -> str:
    return profile_of(loads(capabilities))


def take_message(client: Client, request: Request) -> None:
    """Act on a notification, or on the response to a server's request."""
    if not request.method:
        client.answered(request.message)
    elif request.method == CANCELLED:
        if type(id := request.params.get("requestId")) in (str, int) and id in client.requests:
            client.requests.pop(id)[1].cancel()
    elif request.method == ROOTS_CHANGED:
        for attachment in client.attachments:
            attachment.roots_changed(client)
