"""The messages that the gateway relays.

A caller's is read so that no server could take it for a different one. A server's answer is kept
byte for byte, unless it must change.
"""

from __future__ import annotations

import base64
from collections.abc import Callable
from typing import Any

from seawall._content.violation import Violation
from seawall._engine.api import MAX_LABEL_LENGTH, Lazy, Scope, is_label
from seawall._gateway.front import JSON
from seawall._gateway.holdings import Holdings, dumps_large
from seawall._gateway.links import parse_large
from seawall._http.exchange import Exchange
from seawall._http.headers import Headers
from seawall._policy.budget import Limits as AnyLimits
from seawall._policy.faults import Failure
from seawall._policy.fingerprint import sorted_json
from seawall._policy.limits.memory import size_of_objects
from seawall._policy.outcome import Executed
from seawall._protocols.common import jsonrpc, sse
from seawall._protocols.common.jsonrpc import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    Json,
    Malformed,
    Spelling,
)
from seawall._protocols.common.metadata import (
    IDEMPOTENCY_KEY,
    MalformedBudget,
    read_key,
    scope_of,
)
from seawall._protocols.common.refusal import in_words, is_429, retry_after_header, write_refusal
from seawall._protocols.mcp import messages as mcp
from seawall._protocols.mcp.messages import CALL_TOOL, VERSION_HEADER, VERSION_KEY, is_stateless
from seawall._protocols.mcp.revisions import header_text

LISTEN, TASK_RESULT = "subscriptions/listen", "tasks/result"
ABOUT_A_TASK = frozenset({"tasks/get", "tasks/update", "tasks/cancel", TASK_RESULT})
#: These start no work, so they take no slot: a full or broken wall never locks a client out.
PASSTHROUGH = ABOUT_A_TASK | {
    *("initialize", "server/discover", "ping", "logging/setLevel", LISTEN),
    *("tools/list", "prompts/list", "resources/list", "resources/templates/list", "tasks/list"),
    *("resources/subscribe", "resources/unsubscribe"),
}

_KNOWN = PASSTHROUGH | mcp.READS | {CALL_TOOL}
_KNOWN_FOLDED = frozenset(method.casefold() for method in _KNOWN)
#: The parameter that the Mcp-Name header repeats.
_NAMED_BY = {CALL_TOOL: "name", "prompts/get": "name", "resources/read": "uri"} | dict.fromkeys(
    ABOUT_A_TASK, "taskId"
)
_PARAMS = Spelling(
    *("name", "arguments", "uri", "_meta", "task", "taskId", "requestId", "requestState"),
    "notifications",
)
_FILTER = Spelling("taskIds")
#: Servers behind CGI, WSGI or Rack read these as the headers with hyphens.
_LOOK_ALIKES = frozenset(
    {"mcp_method", "mcp_name", "mcp_session_id", "mcp_session-id", "mcp-session_id"}
)
_NOTHING: Json = {}


class Request(Lazy):
    """One JSON-RPC message from a caller, which stands for its input too. Raises Malformed.

    Attributes:
        id: None for a notification. A response has an id, and "" as its method.
        name: The tool, prompt, resource or task that it is about, or "".
        stateless: It is in 2026-07-28 or later.
    """

    __slots__ = (
        *("_plain", "_text", "id", "message", "meta"),
        *("method", "name", "params", "raw", "stateless"),
    )

    def __init__(self, message: Any, raw: bytes) -> None:
        self.message = message = jsonrpc.check(message)
        self.raw = raw
        self._plain = _NOTHING
        self._text: bytes | None = None
        self.id = id = message.get("id")
        self.method: str = message.get("method", "")
        method, params = self.method, message.get("params") or _NOTHING
        if type(id) not in (str, int) and (
            id is not None or ("method" in message and "id" in message)
        ):
            raise Malformed(INVALID_REQUEST, "'id' must be a string or an integer")
        if type(id) is str and "\ufffd" in id:  # An answer could not be matched to it.
            raise Malformed(INVALID_REQUEST, "'id' holds half of a character")
        if "method" in message and (id is None or method not in _KNOWN):
            _check_method(method, id)
        try:
            if not isinstance(params, dict):
                raise Malformed(INVALID_PARAMS, "'params' must be an object")
            self.params: Json = _PARAMS.read(params) if method in _KNOWN else params
            self.meta: Json = params.get("_meta") or _NOTHING
            if not isinstance(self.meta, dict):
                raise Malformed(INVALID_PARAMS, "'_meta' must be an object")
            key = _NAMED_BY.get(method)
            self.name: str = "" if key is None else params.get(key)  # type: ignore[assignment]
            if not isinstance(self.name, str):
                raise Malformed(INVALID_PARAMS, f"'{key}' must be a string")
            if method == CALL_TOOL and not is_label(self.name):
                reason = f"a tool's name is 1 to {MAX_LABEL_LENGTH} printable characters"
                raise Malformed(INVALID_PARAMS, reason)
        except Malformed as bad:
            bad.id = id
            raise
        self.stateless = is_stateless(self.meta.get(VERSION_KEY))

    @classmethod
    def of(cls, message: Json) -> Request:
        return cls(message, jsonrpc.dumps(message))

    @classmethod
    def own(cls, method: str, params: Json) -> Request:
        """A request of the gateway's own."""
        return cls.of(mcp.request_of(method, params))

    @property
    def is_call(self) -> bool:
        """Whether it awaits a response."""
        return self.id is not None and self.method != ""

    def check_headers(self, headers: Headers) -> None:
        """Refuse headers that contradict the body. Missing ones are the server's to ask for."""
        version = headers.get(VERSION_HEADER)
        if version is not None:
            if self.meta.get(VERSION_KEY, version) != version:
                raise self._mismatch("MCP-Protocol-Version")
            self.stateless = is_stateless(version)
        if self.method and headers.get("mcp-method", self.method) != self.method:
            raise self._mismatch("Mcp-Method")
        name = headers.get("mcp-name")
        if name is not None and self.method in _NAMED_BY and _decoded(name) != self.name:
            raise self._mismatch("Mcp-Name")

    def _mismatch(self, header: str) -> Malformed:
        return Malformed(mcp.HEADER_MISMATCH, f"the {header} header contradicts the body", self.id)

    def scope_and_key(
        self, tenant: str | None, most: AnyLimits, header: str | None = None
    ) -> tuple[Scope, str | None]:
        """The caller's budget within `most`, which starts now, and the idempotency key that it
        chose in `_meta` or in a `header`. Raises Malformed."""
        try:
            scope = scope_of(self.meta, most, tenant)
            key = read_key(self.meta if header is None else {IDEMPOTENCY_KEY: header} | self.meta)
        except MalformedBudget as bad:
            raise Malformed(INVALID_PARAMS, str(bad), self.id) from None
        return scope, key

    def input(self) -> Any:
        """What the call is about, as plain JSON that a review can show and replay."""
        params = (self._plain or jsonrpc.loads(self.raw, exact=False)).get("params") or {}
        if self.method == CALL_TOOL:
            return params.get("arguments") or {}
        return {key: value for key, value in params.items() if key != "_meta"}

    def make(self) -> Any:
        return self.input()

    def text(self) -> bytes | None:
        return self._text

    async def load_input(self, origin: Exchange | None) -> None:
        """Await this before `input` is needed, so that a large one does not stall the loop.

        Raises `Failure` if the caller has no room for a second parsed form.
        """
        if origin is not None and len(self.raw) > jsonrpc.SLICE and not self._plain:
            held: Holdings = origin.account()
            held.take(size_of_objects(self.raw))
            self._plain = await parse_large(self.raw, exact=False, exchange=origin)
            self._text = b"".join(await held.gather(sorted_json(self.input())))
            held.take(len(self._text))

    def close(self) -> None:
        """Free the body. An attempt that keeps its slot refers to its request for as long."""
        self.raw, self._text = b"", None
        self.message = self.params = self.meta = self._plain = _NOTHING

    def watched_tasks(self) -> list[str]:
        """The tasks that a `subscriptions/listen` asks to hear of."""
        wanted, most = self.params.get("notifications"), mcp.MAX_WATCHED_TASKS
        tasks = (_FILTER.read(wanted).get("taskIds") or []) if isinstance(wanted, dict) else []
        if not isinstance(tasks, list) or len(tasks) > most or {*map(type, tasks)} - {str}:
            raise Malformed(INVALID_PARAMS, f"'taskIds' is a list of up to {most} strings", self.id)
        return tasks


def mirrors_of(message: Json) -> Headers:
    """The headers that repeat the body, for a request that the gateway has made or renamed."""
    if (key := _NAMED_BY.get(method := message.get("method", ""))) is None:
        return {"mcp-method": method} if method else {}
    return {"mcp-method": method, "mcp-name": header_text(message["params"][key])}


def check_header_names(headers: Headers) -> None:
    if not _LOOK_ALIKES.isdisjoint(headers):
        raise Malformed(INVALID_REQUEST, "a header's name could be mistaken for one of MCP's")


def is_past_handshake(exchange: Exchange) -> bool:
    version = exchange.headers.get(VERSION_HEADER)
    return mcp.SESSION_HEADER in exchange.headers if version is None else not is_stateless(version)


def _check_method(method: str, id: Any) -> None:
    """Unknown methods pass, but none that a lax server would take for a known one, and none about
    tasks, for which it could not be told whose task is meant."""
    folded = method.strip().casefold()
    mistakable = folded in _KNOWN_FOLDED or folded.startswith("tasks/")
    if not is_label(method) or (id is not None and mistakable):
        raise Malformed(METHOD_NOT_FOUND, "no such method", id)
    if id is None and not method.startswith("notifications/"):
        # Some servers would run it all the same, outside the walls.
        raise Malformed(INVALID_REQUEST, "a request needs an 'id'")


def _decoded(value: str) -> str | None:
    if not (value.startswith("=?base64?") and value.endswith("?=")):
        return value
    try:
        return base64.b64decode(value[9:-2], validate=True).decode()
    except ValueError:
        return None


async def parse(data: bytes, caller: Exchange | None) -> Json:
    """A server's message. Raises Violation."""
    try:
        if len(data) > jsonrpc.SLICE:
            return jsonrpc.check(await parse_large(data, exact=False, exchange=caller))
        return jsonrpc.read(data, exact=False)
    except Malformed:
        reason = "the answer is not a well-formed JSON-RPC message"
        raise Violation(reason, executed=Executed.UNKNOWN) from None


class Answer:
    """A response as it will be sent.

    Attributes:
        message: `raw` parsed, or None for an HTTP error whose body is something else.
        event: The server-sent event that it came in.
        is_refusal: The gateway has made it, about one message and not about the session.
    """

    __slots__ = ("event", "headers", "is_refusal", "message", "raw", "status")

    def __init__(
        self,
        message: Json | None,
        raw: bytes,
        status: int = 200,
        headers: Headers = JSON,
        event: sse.Event | None = None,
    ) -> None:
        self.message = message
        self.raw = raw
        self.status = status
        self.headers = headers
        self.event = event
        self.is_refusal = False

    @classmethod
    def of_result(cls, id: Any, result: Any) -> Answer:
        return cls({"id": id, "result": result}, jsonrpc.result(id, result))

    @classmethod
    def of_error(
        cls, id: Any, code: int, reason: str, status: int = 200, data: Any = None
    ) -> Answer:
        raw = jsonrpc.error(id, code, reason, data)
        return cls({"id": id, "error": {"code": code}}, raw, status)

    @classmethod
    def of_failure(cls, id: Any, name: str, failure: Failure) -> Answer:
        """A JSON-RPC error, for requests that have no way to speak to the model."""
        words, data = in_words(name, failure), write_refusal(failure)
        answer = cls.of_error(id, INTERNAL_ERROR, words, data=data)
        answer.is_refusal = True
        if is_429(failure):
            answer.status = 429
            answer.headers = JSON | {"retry-after": retry_after_header(failure)}
        elif id is None:
            answer.status = 502
        return answer

    @classmethod
    def of_malformed(cls, bad: Malformed, headers: Headers) -> Answer:
        is_unknown = bad.code == METHOD_NOT_FOUND and is_stateless(headers.get(VERSION_HEADER))
        status = 404 if is_unknown or bad.code == mcp.NO_SESSION else 400
        answer = cls.of_error(bad.id, bad.code, bad.reason, status)
        answer.is_refusal = bad.id is not None and bad.code == INVALID_PARAMS
        return answer

    @classmethod
    def of_lost_session(cls, id: Any) -> Answer:
        return cls.of_error(id, mcp.NO_SESSION, mcp.NO_SESSION_WORDS, 404)

    def respond(self, exchange: Exchange, headers: Headers, body: bytes) -> None:
        """Send it as a whole response.

        After the handshake, the Python SDK's 1.x client ends its session at an HTTP error. So there
        a refusal is an ordinary JSON-RPC error, and a message that awaits no answer gets none.
        """
        if not (self.is_refusal and exchange.method == "POST" and is_past_handshake(exchange)):
            exchange.respond(self.status, headers, body)
        elif self.message is not None and self.message.get("id") is not None:
            exchange.respond(200, headers, body)
        else:
            exchange.respond(202, {})

    @property
    def result(self) -> Json | None:
        result = self.message and self.message.get("result")
        return result if isinstance(result, dict) else None

    def failure(self) -> Failure | None:
        """Its row in the fault table, unless it is a success."""
        error = self.message and self.message.get("error")
        if error is not None or self.status >= 400:
            return mcp.failure_of_error(error, self.status, self.headers)
        if (result := self.result) is None:
            return Violation("the answer's result is not an object", executed=Executed.UNKNOWN)
        return mcp.failure_of_result(result)

    @property
    def is_lost_session(self) -> bool:
        return mcp.is_lost_session(self.status, self.message and self.message.get("error"))

    def set_id(self, id: Any) -> None:
        if self.message is not None:
            self.message["id"] = id
            self.raw = jsonrpc.dumps(jsonrpc.loads(self.raw) | {"id": id})

    def change(self, change: Callable[[Json], Json]) -> None:
        """Rewrite the result, read again so that its numbers keep every digit."""
        if self.result is not None:
            self.message = whole = jsonrpc.loads(self.raw)
            whole["result"] = change(whole["result"])
            self.raw = jsonrpc.dumps(whole)

    async def rewrite(self, change: Callable[[Json], Json], origin: Exchange | None) -> None:
        """`change`, which lets the event loop turn while it reads and writes a large answer."""
        if self.result is not None:
            whole = await parse_large(self.raw, exchange=origin)
            self.message = whole = whole | {"result": change(whole["result"])}
            self.raw = await dumps_large(whole, len(self.raw), origin)

    def replace_result(self, result: Json) -> None:
        """Leave the bytes alone if a check has passed the result on as it was."""
        if result is not self.result:
            self.message = (self.message or {}) | {"result": result}
            self.raw = jsonrpc.dumps(self.message)

    def as_event(self, id: Any) -> bytes:
        if self.event is not None:
            return self.event.raw if self.event.data is self.raw else self.event.with_data(self.raw)
        if self.message is None:
            reason = f"the server answered HTTP {self.status}"
            return sse.encode(jsonrpc.error(id, INTERNAL_ERROR, reason), b"message")
        if self.message.get("id") is None:
            self.set_id(id)
        return sse.encode(self.raw, b"message")
