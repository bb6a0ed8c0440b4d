"""A caller's request, read into one shape whatever its binding and version."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from enum import Enum
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

from seawall._engine.api import Lazy
from seawall._gateway.a2a.contexts import Alias, new_context
from seawall._gateway.front import FrontContext, Route
from seawall._gateway.holdings import Holdings, dumps_large
from seawall._gateway.links import parse_large
from seawall._http.exchange import Exchange, Refused
from seawall._policy.fingerprint import sorted_json
from seawall._protocols.a2a.tasks import input_of
from seawall._protocols.common import jsonrpc
from seawall._protocols.common.jsonrpc import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    Json,
    Malformed,
    Spelling,
)
from seawall._protocols.common.metadata import IDEMPOTENCY_KEY


class Op(Enum):
    """What a request asks for, with its names in 1.0, in 0.3 and on HTTP+JSON."""

    SEND = "SendMessage", "message/send", "POST /message:send"
    STREAM = "SendStreamingMessage", "message/stream", "POST /message:stream"
    GET = "GetTask", "tasks/get", "GET /tasks/{}"
    CANCEL = "CancelTask", "tasks/cancel", "POST /tasks/{}:cancel"
    SUBSCRIBE = "SubscribeToTask", "tasks/resubscribe", "POST /tasks/{}:subscribe"
    LIST = "ListTasks", "", "GET /tasks"
    EXTENDED_CARD = (
        "GetExtendedAgentCard",
        "agent/getAuthenticatedExtendedCard",
        "GET /extendedAgentCard",
    )
    #: Any of the four methods on a task's push notification configs.
    PUSH = "push"
    #: A JSON-RPC method that an extension adds.
    OTHER = "other"

    def __init__(self, *names: str) -> None:
        self.names = names


#: Every send reads these, and Python 3.11 is slow to find a member through its class.
SEND, STREAM, OTHER = Op.SEND, Op.STREAM, Op.OTHER
_NAMED = [op for op in Op if op not in (Op.PUSH, OTHER)]
#: By JSON-RPC method: the operation, whether it is 0.3, and the parameter that names the task.
_METHODS = {
    **{
        name: (op, legacy, "id" if op in (Op.GET, Op.CANCEL, Op.SUBSCRIBE) else "")
        for op in _NAMED
        for name, legacy in ((op.names[0], False), (op.names[1], True))
        if name
    },
    **{
        f"{verb}TaskPushNotificationConfig": (Op.PUSH, False, "taskId")
        for verb in ("Create", "Get", "Delete")
    },
    "ListTaskPushNotificationConfigs": (Op.PUSH, False, "taskId"),
    "tasks/pushNotificationConfig/set": (Op.PUSH, True, "taskId"),
    **{
        f"tasks/pushNotificationConfig/{verb}": (Op.PUSH, True, "id")
        for verb in ("get", "list", "delete")
    },
}
_PATHS = {
    **{op.names[2]: op for op in _NAMED},
    "GET /tasks/{}:subscribe": Op.SUBSCRIBE,
    "POST /tasks/{}/pushNotificationConfigs": Op.PUSH,
    "GET /tasks/{}/pushNotificationConfigs": Op.PUSH,
    "GET /tasks/{}/pushNotificationConfigs/{}": Op.PUSH,
    "DELETE /tasks/{}/pushNotificationConfigs/{}": Op.PUSH,
}

_PARAMS = Spelling(
    *("id", "taskId", "tenant", "message", "configuration", "metadata", "pageSize", "pageToken"),
    "contextId",
    snake=True,
)
_MESSAGE = Spelling(
    *("taskId", "contextId", "referenceTaskIds", "metadata", "parts"),
    *("messageId", "role", "kind", "extensions"),
    snake=True,
)
_PUSH_CONFIGS = ("taskPushNotificationConfig", "pushNotificationConfig")
_CONFIGURATION = Spelling(
    "returnImmediately", "blocking", "historyLength", *_PUSH_CONFIGS, snake=True
)
_PUSH_CONFIG = Spelling("taskId", snake=True)
_MAX_QUERY_FIELDS = 100
_PARTS_A_TURN = 1024
_EMPTY: Json = {}


class A2ARequest(Lazy):
    """One request, whose objects nobody may change. Reading it raises `Malformed` or `Refused`.

    Attributes:
        rest: The HTTP+JSON path below the agent's URL, or "" for JSON-RPC.
        legacy: Whether it is in version 0.3.
        blocks: Whether it is a send whose answer waits for the task to stop.
        params: The JSON-RPC params, or the HTTP+JSON body; for a list, the query.
        metadata: That of a send's `message`.
        task_id: The task that it is about, also for a follow-up message.
        context_id: What the agent is given in place of a tenant's `contextId`.
        alias: The context's two names, where they differ.
        assigns_context: Whether the agent is given a new context id of the gateway's making.
        was_resent: Whether the agent refused that id.
    """

    op = OTHER
    id: Any = None
    legacy = blocks = assigns_context = was_resent = False
    context_id: str | None = None
    alias: Alias | None = None
    task_id: str | None = None
    envelope = params = message = metadata = configuration = _EMPTY
    _prefix = ""
    _input: Any = None
    _text: bytes | None = None

    def __init__(self, exchange: Exchange, route: Route, rest: str) -> None:
        self.exchange = exchange
        self.route = route
        self.rest = rest
        self.tenant: str | None = None

    def read(self, app: FrontContext) -> None:
        if self.rest:
            self._read_rest(app)
        else:
            self._read_rpc(app)
        if self.op is SEND or self.op is STREAM:
            self._read_message()

    def _read_rpc(self, app: FrontContext) -> None:
        if self.exchange.method != "POST":
            raise Refused(405, "JSON-RPC requests are POSTed", {"allow": "POST"})
        self.envelope = envelope = jsonrpc.check(app.json_of(self.exchange))
        self.id = self.exchange.request_id = envelope.get("id")
        if "method" not in envelope or "id" not in envelope:
            raise Malformed(INVALID_REQUEST, "an A2A request has a 'method' and an 'id'")
        self.op, self.legacy, key = _METHODS.get(envelope["method"], (OTHER, False, ""))
        if self.op is not OTHER:
            self.params = _PARAMS.read(_object(envelope, "params"))
            self.task_id = _text(self.params, key) if key else None

    def _read_rest(self, app: FrontContext) -> None:
        exchange, segments = self.exchange, self.rest[1:].split("/")
        # A peer may decode the path before it routes, or resolve dot segments.
        for plain in map(unquote, segments):
            if "/" in plain or "\\" in plain or plain.partition(";")[0] in (".", ".."):
                raise Refused(400, "the path could be read in two ways")
        if not self._match(segments):
            self._prefix = f"/{segments[0]}"
            version = exchange.headers.get("a2a-version", "")
            is_0_3 = unquote(segments[0]) == "v1" and not version.startswith("1")
            if is_0_3 or unquote(segments[0]) in ("", "tasks") or not self._match(segments[1:]):
                raise Refused(404, "not a method of A2A 1.0 on HTTP+JSON")
        if exchange.body and not exchange.body.isspace():
            body = app.json_of(exchange)
            if not isinstance(body, dict):
                raise Malformed(INVALID_REQUEST, "the body must be a JSON object")
            self.params = _PARAMS.read(body)
        query = _PARAMS.read(_fields(exchange.query)) if exchange.query else {}
        if self.op is Op.LIST:
            self.params = query
        if self.task_id is not None:
            key = "taskId" if self.op is Op.PUSH else "id"
            if any(
                other.get(key) not in (None, "", self.task_id) for other in (self.params, query)
            ):
                raise Malformed(INVALID_REQUEST, f"'{key}' names another task than the path does")

    def _match(self, segments: list[str]) -> bool:
        shape, task_id = list(segments), None
        if len(shape) > 1 and shape[0] == "tasks" and shape[1]:
            head, _, verb = shape[1].rpartition(":")
            has_verb = verb in ("cancel", "subscribe")
            task_id = unquote(head if has_verb else shape[1])
            if task_id.endswith((":cancel", ":subscribe")):
                return False
            shape[1] = f"{{}}:{verb}" if has_verb else "{}"
            shape[3:4] = ["{}"] * len(shape[3:4])
        op = _PATHS.get(f"{self.exchange.method} /{'/'.join(shape)}")
        if op is not None:
            self.op, self.task_id = op, task_id
        return op is not None

    def _read_message(self) -> None:
        if not isinstance(message := self.params.get("message"), dict):
            raise Malformed(INVALID_PARAMS, "'message' must be an object")
        self.message = message = _MESSAGE.read(message)
        self.blocks = self.op is SEND
        if "configuration" in self.params:
            self.configuration = own = _CONFIGURATION.read(_object(self.params, "configuration"))
            key, at_once = ("blocking", False) if self.legacy else ("returnImmediately", True)
            self.blocks &= own.get(key) is not at_once
        if "taskId" in message:
            self.task_id = _text(message, "taskId")
        if "contextId" in message:
            _text(message, "contextId")
        self.metadata = _object(message, "metadata")

    def other_task_ids(self, most: int) -> list[str]:
        """The tasks that a message refers to, or sets a webhook on. An agent may read them."""
        references = self.message.get("referenceTaskIds") or []
        if not isinstance(references, list) or len(references) > most:
            reason = f"'referenceTaskIds' must be a list of at most {most} ids"
            raise Malformed(INVALID_PARAMS, reason)
        configs = (_PUSH_CONFIG.read(_object(self.configuration, key)) for key in _PUSH_CONFIGS)
        hooked = filter(None, (_text(config, "taskId") for config in configs))
        return [*(id_ if isinstance(id_, str) else "" for id_ in references), *hooked]

    def make(self) -> Any:
        """A send's input. Its numbers are Python's own, for the same fingerprint as the library."""
        return self._input or jsonrpc.loads(jsonrpc.dumps(input_of(self.message)), exact=False)

    def text(self) -> bytes | None:
        return self._text

    async def load_input(self) -> None:
        """If a large input will be needed, `make` it in short steps. Raises `Failure`."""
        is_needed = self.route.dep.settings.quarantine or IDEMPOTENCY_KEY in self.metadata
        if is_needed and (size := len(self.exchange.body)) > jsonrpc.SLICE:
            held: Holdings = self.exchange.account()
            held.take(held.size)  # For a second form of the parts.
            content: list[Any] = []
            await held.gather(map(content.extend, _input_in_batches(self.message)))
            data = await dumps_large(content, size, self.exchange)
            while content:
                del content[-16 * _PARTS_A_TURN :]
                await asyncio.sleep(0)
            self._input = await parse_large(data, exact=False, exchange=self.exchange)
            self._text = b"".join(await held.gather(sorted_json(self._input)))
            held.take(len(self._text))

    def close(self) -> None:
        """Keep only what it takes to cancel its task, which may go on after the request."""
        if isinstance(parts := self.message.get("parts"), list):
            parts.clear()  # Copies of the message share this list.
        self.envelope, self.metadata, self._input = {"jsonrpc": "2.0", "id": self.id}, _EMPTY, None
        self._text = None
        self.params = {"tenant": self.params["tenant"]} if "tenant" in self.params else _EMPTY
        self.message, self.configuration = {"messageId": self.message.get("messageId")}, _EMPTY

    def request(self, op: Op, params: Json) -> tuple[str, str, str, Json | None]:
        """A request in this caller's binding and version: method, path, query and any body."""
        query = self.exchange.query
        if self.tenant is not None and (op is SEND or op is STREAM):
            context = new_context(self.tenant) if self.assigns_context else self.context_id
            if context is not None:
                params = params | {"message": params["message"] | {"contextId": context}}
        if not self.rest:
            if "tenant" in self.params:
                params = {"tenant": self.params["tenant"], **params}
            envelope = self.envelope.copy()
            envelope["method"], envelope["params"] = op.names[self.legacy], params
            return "POST", "", query, envelope
        method, _, path = op.names[2].partition(" ")
        if "{}" in path:
            params = dict(params)
            path = path.format(quote(params.pop("id"), safe="", errors="replace"))
        if op is not self.op or op is Op.LIST:
            query = urlencode([pair for pair in parse_qsl(query) if pair[0] == "A2A-Version"])
        if method == "POST":
            return method, self._prefix + path, query, params
        return (
            method,
            self._prefix + path,
            urlencode(_fields(query) | params, errors="replace"),
            None,
        )


def _input_in_batches(message: Json) -> Iterator[list[Any]]:
    parts = message.get("parts")
    parts = parts if isinstance(parts, list) else []
    for start in range(0, len(parts), _PARTS_A_TURN):
        yield input_of({"parts": parts[start : start + _PARTS_A_TURN]})
    yield input_of({"taskId": message.get("taskId")})


def whole_number(value: Any) -> int | None:
    """A count as JSON or a query gives it: 3, 3.0 or "3". None for anything else."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return int(number) if number.is_integer() and not isinstance(value, bool) else None


def _fields(query: str) -> Json:
    try:
        pairs = parse_qsl(query, max_num_fields=_MAX_QUERY_FIELDS)
    except ValueError:
        raise Malformed(INVALID_REQUEST, "the query has too many fields") from None
    if len(fields := dict(pairs)) < len(pairs):
        raise Malformed(INVALID_REQUEST, "the query has a duplicate key")
    return fields


def _object(holder: Json, key: str) -> Json:
    value = holder.get(key)
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise Malformed(INVALID_PARAMS, f"'{key}' must be an object")
    return value


def _text(holder: Json, key: str) -> str | None:
    value = holder.get(key)
    if value is not None and not isinstance(value, str):
        raise Malformed(INVALID_PARAMS, f"'{key}' must be a string")
    return value or None
