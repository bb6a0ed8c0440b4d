"""MCP results and errors as rows of the fault table, and Seawall's answers as MCP results.

Everything here works on plain JSON, for the 2025 revisions and for 2026-07-28.
"""

import json
import re
import uuid
from collections.abc import Mapping
from typing import Any

from seawall._policy.faults import Failure, Fault
from seawall._policy.http_status import Headers, failure_of_status
from seawall._policy.outcome import Executed, Fallback, Outcome, Status
from seawall._policy.streaks import RequestKind
from seawall._protocols.common import sse
from seawall._protocols.common.jsonrpc_errors import INTERNAL_ERROR, INVALID_PARAMS
from seawall._protocols.common.refusal import (
    FALLBACK_KEY,
    code_in,
    read_refusal,
    write_fallback,
    write_refusal,
)

Json = dict[str, Any]

CALL_TOOL = "tools/call"
#: The requests that run the server's own code, which may ask the client for input.
WORK = (CALL_TOOL, "resources/read", "prompts/get")
#: The requests that take a slot and change nothing.
READS = frozenset({"resources/read", "prompts/get", "completion/complete"})
CANCELLED = "notifications/cancelled"
PROGRESS = "notifications/progress"
TOOLS_CHANGED = "notifications/tools/list_changed"
SESSION_HEADER = "mcp-session-id"
VERSION_HEADER = "mcp-protocol-version"
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
HEADER_MISMATCH = -32020
#: With HTTP 404. Some clients start a new session only for this code.
NO_SESSION = -32001
NO_SESSION_WORDS = "no such session: send `initialize` to start another"
#: In one `subscriptions/listen`.
MAX_WATCHED_TASKS = 256

#: For a handshake or a listing over HTTP, when there is no other peer to try.
HANDSHAKE_SECONDS = 30.0
#: The same for a stdio server, which may first have to download itself.
STDIO_START_SECONDS = 60.0
#: For the reply to a call whose cancellation the server has taken in, and so need not answer.
AFTER_A_CANCEL = 0.25

#: The first revision with no handshake and no session. Revisions are dates, so they sort.
_FIRST_STATELESS = "2026-07-28"
_URL_ELICITATION = -32042
#: The request was turned down before any handler ran.
_TURNED_DOWN = frozenset((-32700, -32600, -32601, -32602, -32002, -32020, -32021, -32022))
_MAX_BATCHED = 1_000
_BATCH = re.compile(rb"\s*\[")
_PUNCTUATION = re.compile(r"\s*([\[,\]]?)\s*")


def is_stateless(version: object) -> bool:
    """Whether a revision has no sessions, and cancels an HTTP request by hanging up."""
    return isinstance(version, str) and version >= _FIRST_STATELESS


def object_in(holder: Mapping[str, Any], key: str) -> Json:
    """The object under `key`, or an empty one if anything else is there."""
    value = holder.get(key)
    return value if isinstance(value, dict) else {}


def objects_in(holder: Mapping[str, Any], key: str) -> list[Json]:
    """The objects in the list under `key`, without whatever else is there."""
    listed = holder.get(key)
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def member_of(response: Json) -> Json:
    """A response's `result` or its `error`. Some peers write the unused one as null."""
    key = "result" if response.get("error") is None else "error"
    return {key: response.get(key)}


def with_tools(page: Json, tools: list[Json]) -> Json:
    """A page of `tools/list` for one tenant, which a shared cache must not give to another."""
    return page | {"tools": tools} | ({"cacheScope": "private"} if "cacheScope" in page else {})


def is_outage(status: int) -> bool:
    """Whether an HTTP status says that the server could not take a request just now."""
    return status == 429 or status >= 500


def failure_of_result(result: Json) -> Failure | None:
    """The failure inside a successful response, if there is one."""
    if result.get("resultType") == "input_required":
        return Failure(Fault.INTERRUPTED, "the server asked for input")
    if result.get("isError") is not True:
        return None
    meta = object_in(result, "_meta")
    code = code_in(object_in(result, "structuredContent")) or code_in(meta)
    return read_refusal(meta) or Failure(Fault.TOOL_ERROR, "the tool reported an error", code=code)


def request_kind(method: str) -> RequestKind | None:
    """What on-call counts a request as, if it is one that clients need before they can call."""
    if method in ("initialize", "server/discover"):
        return "handshake"
    return "listing" if method.endswith("/list") and method != "tasks/list" else None


def failure_of_error(
    error: Json | None, status: int = 200, headers: Headers | None = None
) -> Failure:
    """The row for a JSON-RPC error, an HTTP error status, or both."""
    data = object_in(error or {}, "data")
    if (refused := read_refusal(data)) is not None:
        return refused
    code = error.get("code") if error and type(error.get("code")) is int else None
    own = code_in(data) or str(status if code is None else code)
    if (failure := failure_of_status(status, headers)) is not None:
        failure.code = own
        if failure.fault is Fault.CALLER:
            failure.executed = Executed.NO
        return failure
    if code is None or abs(code) >= 2**63:
        return Failure(Fault.INVALID_OUTPUT, "the error has no usable code")
    reason = f"JSON-RPC error {code}"
    if code in _TURNED_DOWN:
        return Failure(Fault.CALLER, reason, executed=Executed.NO, code=own)
    if code == _URL_ELICITATION:
        return Failure(Fault.INTERRUPTED, "the server asked the user to visit a page")
    if code == INTERNAL_ERROR:
        return Failure(Fault.TRANSIENT, reason, code=own)
    # SDKs report a handler's exception as 0 or in the range for server errors. Any other code is
    # the application's own, and says no more about the server's health than `isError` does.
    crashed = code == 0 or -32099 <= code <= -32000
    return Failure(Fault.CRASHED if crashed else Fault.CALLER, reason, code=own)


def is_lost_session(status: int, error: Json | None) -> bool:
    """Whether the answer to a request in a session says that the server does not know that session.

    The specification asks for a 404. Servers that follow the TypeScript SDK's examples give a 400.
    """
    if status != 400 or error is None or error.get("code") == INVALID_PARAMS:
        return status == 404
    words = str(error.get("message")).lower()
    return "session" in words or "not initialized" in words


def refusal_result(outcome: Outcome[Any], failure: Failure, *, stateless: bool = False) -> Json:
    """A tool result that tells the model what happened, and a program the same in `_meta`."""
    result = {
        "content": [{"type": "text", "text": outcome.for_model()["detail"]}],
        "isError": True,
        "_meta": write_refusal(failure),
    }
    return result | {"resultType": "complete"} if stateless else result


def with_fallback(result: Json, tag: Fallback, *, tool: bool) -> Json:
    """A copy of `result` that says a fallback answered. A model sees only a tool's content."""
    tagged = result | {"_meta": object_in(result, "_meta") | {FALLBACK_KEY: write_fallback(tag)}}
    if tool and isinstance(content := result.get("content"), list):
        told: Outcome[None] = Outcome(
            status=Status.OK, dependency=tag.source, tool="", executed=Executed.YES, fallback=tag
        )
        tagged["content"] = [*content, {"type": "text", "text": told.for_model()["detail"]}]
    return tagged


def related_tasks(meta: Json) -> list[Any]:
    """The task that a request says it is part of. A server may queue the answer on that task."""
    related = object_in(meta, "io.modelcontextprotocol/related-task").get("taskId")
    return [] if related is None else [related]


def task_in(result: Json) -> Json | None:
    """The task that a result hands out in place of an answer."""
    task = result if result.get("resultType") == "task" else result.get("task")
    return task if isinstance(task, dict) and isinstance(task.get("taskId"), str) else None


def unbatched(data: bytes) -> list[bytes]:
    """The members of a batch, byte for byte and with responses last. Anything else comes whole."""
    if not _BATCH.match(data):
        return [data]
    members: list[tuple[bool, bytes]] = []
    try:
        text, end, decoder = data.decode(), 0, json.JSONDecoder()
        while (mark := _PUNCTUATION.match(text, end)) and len(members) <= _MAX_BATCHED:
            if members and mark[1] == "]" and mark.end() == len(text):
                return [raw for _, raw in sorted(members, key=lambda member: member[0])]
            if mark[1] != ("," if members else "["):
                break
            member, end = decoder.raw_decode(text, mark.end())
            if not isinstance(member, dict):
                break
            members.append(("method" not in member, text[mark.end() : end].encode()))
    except (ValueError, RecursionError):
        pass
    return [data]


def unbatched_events(events: list[sse.Event]) -> list[sse.Event]:
    """An event for each message. Of a batch's, the last keeps the event's id."""
    single = []
    for event in events:
        if event.message and _BATCH.match(event.message):
            *first, last = unbatched(event.message)
            single += [sse.Event(sse.encode(data)[:-2]) for data in first]
            event = sse.Event(event.with_data(last)[:-2])
        single.append(event)
    return single


def fresh_id() -> str:
    """For a request of Seawall's own."""
    return f"seawall-{uuid.uuid4().hex}"


def request_of(method: str, params: Json | None = None) -> Json:
    """A request of Seawall's own."""
    request: Json = {"jsonrpc": "2.0", "id": fresh_id(), "method": method}
    return request if params is None else request | {"params": params}


def cancellation(request_id: object) -> Json:
    params = {"requestId": request_id, "reason": "Seawall stopped waiting"}
    return {"jsonrpc": "2.0", "method": CANCELLED, "params": params}
