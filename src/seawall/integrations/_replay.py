"""Runs the input of a review record once more, for the command line and the dashboard."""

import functools
import inspect
import uuid
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from seawall._config.root import Config
from seawall._engine.api import GUARDED_BY, Runtime
from seawall._extras import needs_extra
from seawall._policy.outcome import Outcome
from seawall._protocols.mcp.messages import READS
from seawall._services.review.records import ESCALATION, HELD, ReviewError
from seawall._store import Record
from seawall._wall import Seawall

_ONCE = {"retry": None, "hedge": None, "fallback": None, "quarantine": None}


def is_safe_to_replay(config: Config, record: Record) -> bool:
    """Whether the work is idempotent. If not, ask the person first."""
    runtime = Runtime(config)
    try:
        return runtime.dep(record.data["dependency"]).rules_for(record.data["skill"]).idempotent
    finally:
        runtime.close()


async def replay(
    config: Config, record: Record, function: Callable[..., Any] | None = None
) -> Outcome[Any]:
    """One attempt, under the dependency's timeout and contract, with no retry and no fallback.

    Pass the outcome to `records.replayed`.

    Raises:
        ReviewError: The record can't be replayed.
    """
    payload = _payload(record)
    name, skill, tenant = (record.data[key] for key in ("dependency", "skill", "tenant"))
    settings = config.dependency.get(name, config.defaults)
    cells = {cell: own.model_copy(update=_ONCE) for cell, own in settings.cell.items()}
    once = settings.model_copy(update={**_ONCE, "cell": cells})
    own = config.model_copy(update={"dependency": {**config.dependency, name: once}})
    async with Seawall._around(Runtime(own)) as wall:
        with wall.tenant(tenant) if tenant else nullcontext():
            if function is not None:
                return await wall[name].options(skill=skill).attempt(_bound(function, payload))
            if payload["form"] == "value" and settings.protocol == "a2a":
                return await _send_message(wall, name, skill, payload["data"])
            is_mcp = settings.protocol == "mcp" or settings.command or settings.server
            if payload["form"] == "value" and is_mcp:
                return await _call_tool(wall, settings.server or name, skill, payload["data"])
    raise ReviewError(f"{name} was called by your own code: name it with --call MODULE:FUNCTION")


async def _send_message(wall: Seawall, name: str, skill: str, stored: Any) -> Outcome[Any]:
    with needs_extra("a2a"):
        from a2a.types import Message
        from google.protobuf.json_format import ParseDict, ParseError

        from seawall.integrations.a2a import A2AClient

    # The gateway stores a message; the client stores its parts, then a follow-up's task.
    pieces = [*(stored.get("parts") or ()), stored] if isinstance(stored, dict) else stored
    if not isinstance(pieces, list) or not all(isinstance(piece, dict) for piece in pieces):
        raise ReviewError("the stored input is not a message: name a function with --call")
    if any(piece.get("taskId") for piece in pieces):
        raise ReviewError("the input is a follow-up, and its task has ended")
    parts = [_part(piece) for piece in pieces if piece is not stored]
    fields = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": parts}
    try:
        message = ParseDict(fields, Message()) if parts else None
    except ParseError:
        message = None
    if message is None:
        raise ReviewError("the stored input is not a valid message: name a function with --call")
    async with A2AClient(wall, name) as client:
        return await client.options(skill=skill).attempt(message)


def _part(part: dict[str, Any]) -> dict[str, Any]:
    """A2A 0.3 wraps a file's fields, and names them otherwise."""
    if not isinstance(part.get("file"), dict):
        return part
    names = {"uri": "url", "bytes": "raw", "name": "filename", "mimeType": "mediaType"}
    return {names[key]: value for key, value in part["file"].items() if key in names}


async def _call_tool(wall: Seawall, server: str, tool: str, arguments: Any) -> Outcome[Any]:
    from seawall.integrations.mcp import MCPClient

    if not isinstance(arguments, dict | None) or tool in READS:
        raise ReviewError("the stored input is not a tool call: name a function with --call")
    async with MCPClient(wall, server) as client:
        return await client.attempt_tool(tool, arguments)


def _payload(record: Record) -> dict[str, Any]:
    payload: dict[str, Any] | None = record.data.get("input")
    if record.kind not in (HELD, ESCALATION):
        raise ReviewError(f"{record.id} is neither a held input nor an escalation")
    if payload is None:
        raise ReviewError(f"{record.id} holds no input to replay")
    if not payload["complete"]:
        raise ReviewError(
            f"the input of {record.id} was too large or not all JSON, so it is partial"
        )
    return payload


def _bound(function: Callable[..., Any], payload: dict[str, Any]) -> Callable[[], Any]:
    """The function with the stored arguments, rebuilt as the types that it declares."""
    while hasattr(function, GUARDED_BY):  # its own wall still holds this input
        function = function.__wrapped__  # type: ignore[attr-defined]
    data = payload["data"]
    args, kwargs = (
        (data["args"], data["kwargs"]) if payload["form"] == "arguments" else ([data], {})
    )
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError) as error:
        raise ReviewError(f"the stored input does not fit that function: {error}") from None
    hints: dict[str, Any] = {}
    with suppress(NameError, TypeError):
        hints = get_type_hints(function)
    for name in hints.keys() & bound.arguments.keys():
        with suppress(ValidationError, PydanticUserError):  # it may be held for being ill-typed
            bound.arguments[name] = TypeAdapter(hints[name]).validate_python(bound.arguments[name])
    return functools.partial(function, *bound.args, **bound.kwargs)
