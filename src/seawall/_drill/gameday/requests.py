"""Sample requests as JSON-RPC for a gateway, and how each one ended. "{id}" stands for a new id."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from urllib.parse import quote

from seawall._drill.gameday.rounds import FALLBACK
from seawall._drill.gameday.script import Sample
from seawall._protocols.a2a import errors as a2a_errors
from seawall._protocols.a2a import tasks as a2a
from seawall._protocols.common import sse
from seawall._protocols.common.refusal import FALLBACK_KEY
from seawall._protocols.mcp import messages as mcp
from seawall._protocols.mcp.messages import object_in
from seawall._protocols.mcp.revisions import STATELESS, WITH_HANDSHAKE, with_envelope
from seawall._protocols.models.fields import parsed

_JSON = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
_WITH_SESSIONS = WITH_HANDSHAKE[-1]
_CLIENT = {"name": "seawall-drill", "version": "1"}


class Request(NamedTuple):
    body: dict[str, Any]
    headers: dict[str, str]


def _rpc(method: str, params: dict[str, Any], headers: dict[str, str]) -> Request:
    body = {"jsonrpc": "2.0", "id": "{id}", "method": method, "params": params}
    return Request(body, _JSON | headers)


def _stateless(method: str, params: dict[str, Any]) -> Request:
    meta = with_envelope({}, {}, _CLIENT, None)
    headers = {mcp.VERSION_HEADER: STATELESS, "mcp-method": method}
    named = {"mcp-name": params["name"]} if "name" in params else {}
    return _rpc(method, params | {"_meta": meta}, headers | named)


async def open_session(post: Callable[[Request], Awaitable[Any]]) -> dict[str, str]:
    """No headers for an MCP server that needs no session; else those of a new one."""
    if "result" in document(await post(_stateless("server/discover", {}))):
        return {}
    hello = {"protocolVersion": _WITH_SESSIONS, "capabilities": {}, "clientInfo": _CLIENT}
    response = await post(_rpc("initialize", hello, {}))
    version = object_in(document(response), "result").get("protocolVersion", _WITH_SESSIONS)
    session = {mcp.VERSION_HEADER: str(version)}
    if id := response.headers.get(mcp.SESSION_HEADER):
        session[mcp.SESSION_HEADER] = id
    await post(Request({"jsonrpc": "2.0", "method": "notifications/initialized"}, _JSON | session))
    return session


def route(protocol: str, name: str) -> str:
    return f"/{protocol}/{quote(name, safe='')}"


def of_sample(protocol: str, sample: Sample, session: dict[str, str]) -> Request:
    if sample.request is not None:
        return Request({"jsonrpc": "2.0", "id": "{id}"} | sample.request, _JSON)
    if protocol == "a2a":
        message = {"messageId": "{id}", "role": "ROLE_USER", "parts": [{"text": sample.text}]}
        return _rpc("SendMessage", {"message": message}, {"a2a-version": "1.0"})
    params = {"name": sample.tool, "arguments": sample.arguments}
    return _rpc(mcp.CALL_TOOL, params, session) if session else _stateless(mcp.CALL_TOOL, params)


def document(response: Any) -> dict[str, Any]:
    """A response's JSON object, or the last one in its event stream; empty if it has none."""
    texts = [response.content]
    if response.headers.get("content-type", "").startswith("text/event-stream"):
        events = sse.Reader(len(response.content) + 1).feed(response.content)
        texts = [event.data for event in events if event.data]
    found = parsed(texts[-1]) if texts else None
    return found if isinstance(found, dict) else {}


def status_of(protocol: str, response: Any) -> str:
    whole = document(response)
    result, code = object_in(whole, "result"), response.status_code
    if "result" not in whole:
        classify = a2a_errors.failure_of_error if protocol == "a2a" else mcp.failure_of_error
        return classify(object_in(whole, "error") or None, code).status.value
    if protocol == "a2a":
        bodies = (object_in(result, kind) for kind in ("task", "message", "statusUpdate"))
        body = next(filter(None, bodies), result)
        failure, tags = a2a.failure_of_task(body), object_in(body, "metadata")
    else:
        failure, tags = mcp.failure_of_result(result), object_in(result, "_meta")
    if failure is not None:
        return failure.status.value
    return FALLBACK if FALLBACK_KEY in tags else "ok"
