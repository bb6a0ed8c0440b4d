"""What a peer said, whole or as one event, and how it is handed to the caller."""

from __future__ import annotations

from itertools import count
from typing import Any

from seawall._content.a2a import ReplyCheck
from seawall._engine.api import Lazy
from seawall._gateway.a2a.requests import A2ARequest
from seawall._gateway.links import parse_large
from seawall._http.headers import Headers
from seawall._policy.faults import Failure, Fault
from seawall._policy.outcome import Fallback
from seawall._protocols.a2a.errors import WireError, failure_of_error
from seawall._protocols.common import jsonrpc, sse
from seawall._protocols.common.jsonrpc import Json, Malformed
from seawall._protocols.common.metadata import BUDGET_KEY, IDEMPOTENCY_KEY, OWN_KEY
from seawall._protocols.common.refusal import FALLBACK_KEY, write_fallback

JSON: Headers = {"content-type": "application/json"}

_KINDS_0_3 = {
    "task": "task",
    "message": "message",
    "status-update": "statusUpdate",
    "artifact-update": "artifactUpdate",
}
_W = ord("W")
_NOT_JSON = "the answer is not strict JSON"
_WITH_KEY = (BUDGET_KEY, IDEMPOTENCY_KEY, OWN_KEY)
_KINDS = {kind: legacy for legacy, kind in _KINDS_0_3.items()}


def invalid(reason: str) -> Failure:
    return Failure(Fault.INVALID_OUTPUT, reason)


def unwrap(result: Any) -> tuple[str, Json]:
    """Which of task, message, statusUpdate and artifactUpdate a result is, and its body.

    The kind is "" for anything else, such as an event that a later version adds.
    """
    if isinstance(result, dict):
        if len(result) > 1:
            if "kind" in result and (kind := _KINDS_0_3.get(str(result["kind"]))):
                return kind, result
            if "status" in result and "id" in result:
                return "task", result
        for kind in result:
            if kind in _KINDS and isinstance(body := result[kind], dict):
                return kind, body
    return "", {}


def says_only_working(event: bytes) -> bool:
    """Whether a status update adds nothing to a task, which is quicker to see than to parse."""
    return (
        _W in event  # One byte is found ten times as fast as a word.
        and event.find(b'"TASK_STATE_WORKING"') > 0
        and event.find(b'"statusUpdate"') > 0
        and max(event.find(b'"message"'), event.find(b'"metadata"'), event.find(b'"parts"')) < 0
    )


def parse(data: bytes, exact: bool, *, relayed: bool = True) -> Any:
    try:
        return jsonrpc.loads(data, exact=exact, relayed=relayed)
    except Malformed:
        raise invalid(_NOT_JSON) from None


class Answer(Lazy):
    """One JSON document from a peer. It keeps its own bytes for as long as nothing changes it.

    Attributes:
        whole: The JSON-RPC envelope. On HTTP+JSON, which has none, it is the result.
        error: The `error` member, if it is an error.
    """

    __slots__ = ("_alias", "_rest", "error", "event", "headers", "raw", "result", "status", "whole")

    def __init__(self, request: A2ARequest, whole: Any, raw: bytes | None = None) -> None:
        self._rest = rest = bool(request.rest)
        self._alias = request.alias
        self.whole = whole
        self.raw = raw
        self.event: sse.Event | None = None
        self.status = 200
        self.headers = JSON
        if isinstance(whole, dict):
            self.error: Any = whole.get("error")
            self.result: Any = whole if rest else whole.get("result")
        else:
            self.error = self.result = None

    @classmethod
    def read(cls, request: A2ARequest, data: bytes, exact: bool = True) -> Answer:
        return cls(request, parse(data, exact), data)

    @classmethod
    async def parsed(cls, request: A2ARequest, data: bytes, exact: bool = True) -> Answer:
        """`read`, which lets the event loop turn while it parses a large document."""
        if len(data) <= jsonrpc.SLICE:
            return cls(request, parse(data, exact), data)
        try:
            return cls(
                request, await parse_large(data, exact=exact, exchange=request.exchange), data
            )
        except Malformed:
            raise invalid(_NOT_JSON) from None

    @classmethod
    def of_result(cls, request: A2ARequest, result: Any) -> Answer:
        return cls(
            request,
            result if request.rest else {"jsonrpc": "2.0", "id": request.id, "result": result},
        )

    @classmethod
    def of_update(cls, request: A2ARequest, kind: str, body: Json) -> Answer:
        return cls.of_result(
            request, {"kind": _KINDS[kind], **body} if request.legacy else {kind: body}
        )

    @classmethod
    def of_error(cls, request: A2ARequest, error: WireError) -> Answer:
        envelope = {} if request.rest else {"jsonrpc": "2.0", "id": request.id}
        answer = cls(request, {**envelope, "error": error.error})
        answer.status, answer.headers = error.status, JSON | error.headers
        return answer

    def failure(self) -> Failure | None:
        """The failure, if this is an error. Its `value` is this answer, to be relayed."""
        return None if self.error is None and self.status < 300 else self.as_failure()

    def as_failure(self) -> Failure:
        failure = failure_of_error(self.error, self.status, self.headers)
        # A bare 429 or 5xx would tell the caller's SDK less than our own error does.
        if isinstance(self.error, dict) or failure.fault is Fault.CALLER:
            failure.value = self
        return failure

    def replace(self, result: Any) -> None:
        self.whole = result if self._rest else {**self.whole, "result": result}
        self.result, self.raw = result, None

    def check(self, contract: ReplyCheck | None) -> bool:
        """Apply an output contract, or raise its violation. False if nothing is left to send."""
        if contract is None or self.error is not None:
            return True
        checked = contract.event(self.result)
        if checked is not None and checked is not self.result:
            self.replace(checked)
        return checked is not None

    def tag(self, fallback: Fallback | None) -> None:
        if fallback is not None and (body := unwrap(self.result)[1]):
            known = body.get("metadata")
            tag = {FALLBACK_KEY: write_fallback(fallback)}
            body["metadata"] = known | tag if isinstance(known, dict) else tag
            self.raw = None

    def hide_ours(self, request: A2ARequest, history: object) -> None:
        """A task's history repeats the message. Leave out what the gateway added to it."""
        for message in history if isinstance(history, list) else ():
            metadata = message.get("metadata") if isinstance(message, dict) else None
            if isinstance(metadata, dict) and metadata:
                for key in _WITH_KEY if OWN_KEY in metadata else (BUDGET_KEY,):
                    if key not in request.metadata and metadata.pop(key, None) is not None:
                        self.raw = None
                if not metadata:
                    del message["metadata"]

    def body(self) -> bytes:
        return jsonrpc.dumps(self.whole) if self.raw is None else self.raw

    def make(self) -> bytes:
        """What a judge is shown."""
        return jsonrpc.dumps(self.result)

    def as_event(self) -> bytes:
        if self._alias is not None and self._alias.show(self.result):
            self.raw = None
        if self.event is None:
            return sse.encode(self.body(), None if self.error is None else b"error")
        return self.event.with_data(self.body()) if self.raw is None else self.event.raw

    def send(self, request: A2ARequest) -> None:
        if self._alias is not None and self._alias.show(self.result):
            self.raw = None
        request.exchange.respond(self.status, self.headers, self.body())


class TaskBuilder:
    """Builds from events, in place and in linear time, the task that a blocking send returns."""

    __slots__ = ("_places", "task")

    def __init__(self, task: Json) -> None:
        self.task = task
        self._places: dict[str, int] | None = None

    def status(self, update: Json) -> object:
        """Returns the new state, as it is spelled."""
        task = self.task
        before = task.get("status")
        if isinstance(before, dict) and before.get("message"):
            _list(task, "history").append(before["message"])
        task["status"] = status = update.get("status")
        if "metadata" in update:
            _merge_metadata(task, update)
        return status.get("state") if type(status) is dict else None

    def artifact(self, update: Json) -> None:
        artifact, artifacts = update.get("artifact"), _list(self.task, "artifacts")
        if self._places is None:
            self._places = dict(zip(map(_id_of, artifacts), count())) if artifacts else {}
        at = self._places.setdefault(_id_of(artifact), len(artifacts))
        assert artifact is not None
        if at == len(artifacts):
            artifacts.append(artifact)
        elif update.get("append"):
            _list(artifacts[at], "parts").extend(_list(artifact, "parts"))
            _merge_metadata(artifacts[at], artifact)
        else:
            artifacts[at] = artifact


def trim_history(task: Json, length: int | None) -> None:
    if length == 0:
        task.pop("history", None)
    elif length is not None and isinstance(history := task.get("history"), list):
        del history[:-length]


def _id_of(artifact: Any) -> str:
    if not isinstance(artifact, dict):
        raise invalid("an artifact is not an object")
    return str(artifact.get("artifactId"))


def _list(holder: Json, key: str) -> list[Any]:
    value = holder.get(key)
    if value is None:
        value = holder[key] = []
    elif not isinstance(value, list):
        raise invalid(f"the answer's '{key}' is not a list")
    return value


def _merge_metadata(into: Json, update: Json) -> None:
    if isinstance(new := update.get("metadata"), dict) and new:
        if isinstance(known := into.get("metadata"), dict):
            known.update(new)
        else:
            into["metadata"] = new
