"""One call as a row of JSON, for the access log and for the list of recent failures.

A row holds no payload, and no text from a peer or an exception. Its ids and its route are the
caller's own text, so they are cut short here, and whoever shows them must treat them as text.
"""

import re
import sys
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Protocol

from seawall._config.values import public_url
from seawall._engine.api import Attempt, Call, Lazy
from seawall._policy.faults import Failure, Fault
from seawall._services.monitoring.counts import Json

_MAX_ID = 128
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")
_public_url = lru_cache(1024)(public_url)
_BLANK: Json = {
    **dict.fromkeys(("time", "tenant", "route", "dependency", "skill", "peer")),
    "status": "ok",
    "executed": "yes",
    "fault": None,
    "reason": None,
    "fallback": None,
    "attempts": 0,
    "queued": 0.0,
    "seconds": None,
    "request_id": None,
    "trace_id": None,
}


class Origin(Protocol):
    """The HTTP request that a gateway's call was made for."""

    path: str
    tenant: str | None
    request_id: object

    @property
    def headers(self) -> Mapping[str, str]: ...


@lru_cache(2)
def _second(whole: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(whole))


def timestamp(at: float) -> str:
    """RFC 3339 in UTC, to the millisecond. These sort as their times do."""
    return f"{_second(int(at))}.{int(at % 1 * 1000):03}Z"


def row_of_call(call: Call, failure: Failure | None, seconds: float | None) -> Json:
    row, options, peer = _BLANK.copy(), call.options, call.peer
    row["time"], row["tenant"] = timestamp(time.time()), call.tenant
    row["dependency"], row["skill"], row["attempts"] = call.dep.name, options.skill, call.attempts
    if peer is not None:
        row["peer"] = _public_url(peer.url)
    if call.queued:
        row["queued"] = round(call.queued, 6)
    if seconds is not None:
        row["seconds"] = int(seconds * 1e6) / 1e6
    if call.fallback is not None:
        row["fallback"] = call.fallback.target
    if failure is not None:
        _add_failure(row, failure)
    if call.origin is not None:
        _add_origin(row, call.origin)
    if isinstance(message := options.input, Lazy):
        # MCP has the trace context in its `_meta`, and each message of a batch has its own id.
        if row["trace_id"] is None and (meta := getattr(message, "meta", None)):
            row["trace_id"] = _trace_in(meta.get("traceparent"))
        if row["request_id"] is None:
            row["request_id"] = _id_of(getattr(message, "id", None))
    return row


def row_of_failure(
    dependency: str,
    failure: Failure,
    call: Call | None = None,
    attempt: Attempt | None = None,
    origin: Origin | None = None,
    message_id: object = None,
    **fields: Any,
) -> Json:
    """From what `Runtime.report_failure` is given. `seconds` is the last attempt's."""
    if call is not None:
        row = row_of_call(
            call, failure, None if attempt is None else call.clock() - attempt.started
        )
        if row["trace_id"] is None and call.origin is None:
            row["trace_id"] = _current_trace()
        return row
    row = _BLANK | {"time": timestamp(time.time()), "dependency": dependency or None}
    _add_failure(row, failure)
    if origin is not None:
        row["tenant"] = origin.tenant
        _add_origin(row, origin)
        row["request_id"] = row["request_id"] or _id_of(message_id)
    return row | fields | {"peer": _public_url(fields.get("peer"))}


def status_word(failure: Failure | None) -> str:
    """How a call or an attempt ended, in logs and in spans."""
    if failure is None:
        return "ok"
    return "cancelled" if failure.fault is Fault.CANCELLED else failure.status.value


def _add_failure(row: Json, failure: Failure) -> None:
    row["status"] = status_word(failure)
    row["executed"], row["fault"] = failure.executed.value, failure.fault.name.lower()
    row["reason"] = failure.reason or None


def _add_origin(row: Json, origin: Origin) -> None:
    headers, route = origin.headers, origin.path
    if route.count("/") > 2:  # The rest may name a task or a file.
        route = "/".join(route.split("/", 3)[:3])
    row["route"] = route[:_MAX_ID]
    row["request_id"] = _id_of(headers.get("x-request-id") or origin.request_id)
    if "traceparent" in headers:
        row["trace_id"] = _trace_in(headers["traceparent"])


def _id_of(given: object) -> str | None:
    if type(given) is str:
        return given[:_MAX_ID]
    return str(given) if type(given) is int and given.bit_length() <= _MAX_ID else None


def _trace_in(traceparent: object) -> str | None:
    found = _TRACEPARENT.match(traceparent) if isinstance(traceparent, str) else None
    return found[1] if found else None


def _current_trace() -> str | None:
    """For a program that uses OpenTelemetry. Seawall does not import it to find out."""
    if (
        current := getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    ) is None:
        return None
    context = current().get_span_context()
    return f"{context.trace_id:032x}" if context.is_valid else None
