"""Applies an output contract to what a tool returns, in whatever wrapping its framework uses."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from seawall._config.output import Output
from seawall._content.answers import answer_of
from seawall._content.contract import Contract
from seawall._content.data import NOT_JSON, from_json, to_json, to_loose_data, to_loose_json
from seawall._content.mcp import is_text, quote_block
from seawall._content.quoting import Quoted
from seawall._engine.api import Attempt
from seawall._policy.faults import Failure, Fault
from seawall._policy.outcome import Executed, Outcome, Status

#: Finds the data in a tool's result, and returns the result with that data checked.
#: It raises `tool_error` for a result that is an error message for the model.
Reader = Callable[[Any, Contract | None], Any]
#: Returns a result with its text quoted, in a form that the framework takes.
Quoter = Callable[[Any, Contract], Any]

_BLOCKS = ("text", "image", "audio", "file")
_MEDIA_KEYS = ("base64", "data", "file_data", "file_id", "file_url", "image_url", "source", "url")
_UNUSED = Contract(Output())


def tool_error(result: Any) -> Failure:
    """The model gets `result` as it is. Only the loop guard counts it."""
    return Failure(Fault.TOOL_ERROR, "the tool reported an error", value=result)


def turned_down(tool: str, why: str) -> dict[str, Any]:
    """What the model is told of a call that never reached a wall."""
    outcome: Outcome[None] = Outcome(
        status=Status.FAILED, dependency=tool, tool=tool, executed=Executed.NO
    )
    return outcome.for_model() | {"detail": f"{why} Nothing ran."}


class Image(NamedTuple):
    media_type: str
    base64: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"

    @property
    def left_out(self) -> str:
        return "[an image was left out]"


def mcp_content(result: dict[str, Any]) -> tuple[str, list[Image]]:
    """The text and the images of an MCP tool's result. Other media are only mentioned."""
    texts, images = [], []
    for block in result.get("content") or ():
        text = (block.get("resource") or block).get("text")
        if block["type"] == "image":
            images.append(Image(block["mimeType"], block["data"]))
        elif block["type"] == "resource_link":
            link = {key: block[key] for key in ("uri", "name", "description") if block.get(key)}
            texts.append(to_json(link))
        else:
            texts.append(f"[{block['type']} content was left out]" if text is None else text)
    if not texts and result.get("structuredContent") is not None:
        texts.append(to_json(result["structuredContent"]))
    return "\n".join(texts), images


def as_text(value: Any) -> str:
    """A result as the model reads it. Keys such as dates and UUIDs are kept, as text."""
    if isinstance(value, str):
        return value
    with suppress(*NOT_JSON):
        return to_json(value)
    with suppress(*NOT_JSON):
        value = to_jsonable_python(value, by_alias=True, fallback=to_loose_data)
    return to_loose_json(value)


def read_plain(value: Any, contract: Contract | None) -> Any:
    """Text that holds a JSON object or list is checked as that data, and stays text."""
    if contract is None:
        return value
    if contract.quotes and contract.structured and isinstance(value, Quoted):
        value = value.raw
    if contract.structured and isinstance(value, str) and len(value) <= contract.max_bytes:
        data = None
        with suppress(*NOT_JSON):
            data = from_json(value)
        if isinstance(data, dict | list):
            return to_json(contract.check_data(data))
    return contract.check_data(value)


def read_blocks(blocks: list[Any], structured: Any, contract: Contract) -> tuple[list[Any], Any]:
    """Check an MCP result that a framework has turned into content blocks.

    Returns the blocks and the structured content that may be passed on.
    """
    if not contract.structured:
        contract.check(blocks)
        return blocks, structured
    if structured is None:
        checked = read_plain("".join(block["text"] for block in filter(is_text, blocks)), contract)
    else:
        structured = contract.check_data(structured)
        checked = to_json(structured)
    return contract.kept(blocks, is_text, lambda: {"type": "text", "text": checked}), structured


def are_blocks(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(block, dict) and block.get("type") in _BLOCKS for block in value
    )


def quote_plain(value: Any, contract: Contract) -> Any:
    """The whole result as quoted text. None says nothing, and to some frameworks "not yet"."""
    if value is None:
        return None
    if not isinstance(value, str | Quoted) and answer_of(value) is None:
        with suppress(*NOT_JSON):
            value = json.loads(as_text(value))
    return contract.quoted(value)


def quote_content(value: Any, contract: Contract) -> Any:
    """Like `quote_plain`, but content blocks stay blocks, so that a model can see an image."""
    if value and are_blocks(value) and all(map(_has_content, value)):
        return [quote_block(block, contract) for block in value]
    return quote_plain(value, contract)


def _has_content(block: dict[str, Any]) -> bool:
    """Tells a block from a record that only happens to have such a `type`."""
    keys = ("text",) if block["type"] == "text" else _MEDIA_KEYS
    return any(key in block for key in keys)


class ResultCheck(Contract):
    """Stands in for a call's contract, so that the engine reads the result inside the attempt."""

    def __init__(self, contract: Contract | None, read: Reader) -> None:
        vars(self).update(vars(contract or _UNUSED))
        self._contract = contract
        self._read = read
        self._attempt: Attempt | None = None

    async def follow(self, attempt: Attempt) -> None:
        """A gate. A call nested in the attempt may have applied the same contract already."""
        self._attempt = attempt

    def check(self, value: Any) -> Any:
        inner = self._attempt.borrowed if self._attempt else None
        already = inner is not None and inner.contract is self._contract
        return self._read(value, None if already else self._contract)
