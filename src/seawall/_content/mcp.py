"""Output contracts applied to the result of an MCP `tools/call`, as plain JSON."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

from seawall._content.contract import Contract
from seawall._content.data import NOT_JSON, to_json
from seawall._content.shapes import SchemaShape
from seawall._content.violation import Violation

_Json = dict[str, Any]


@lru_cache(maxsize=256)
def tool_shape(output_schema: str) -> SchemaShape | None:
    """A tool's `outputSchema`, compiled. None if it is not valid or refers to another document."""
    try:
        return SchemaShape(json.loads(output_schema), trusted=False)
    except (ValueError, TypeError):
        return None


def check_tool_result(
    result: _Json, contract: Contract | None, output_schema: SchemaShape | None = None
) -> _Json:
    """Check a result against the tool's own `outputSchema` and against the contract.

    An error result, a request for input and a task handle are not answers, and are not checked.
    `result` is never changed, and itself comes back unless the contract rewrites it: then the
    text blocks are quoted, or give way to one that holds the checked data, for clients that read
    only text.

    Raises:
        Violation: There is a schema, and the structured content is missing or breaks it.
    """
    checked = _checked(result, contract, output_schema)
    if contract is None or not contract.quotes:
        return checked
    by_tool = contract.uses_tool_schema and output_schema is not None
    return quote_tool_result(checked, contract, validated=contract.has_schema or by_tool)


def hides_output_schema(contract: Contract | None) -> bool:
    """Whether results may no longer fit the tool's `outputSchema`, so that it can't be listed."""
    if contract is None:
        return False
    return contract.structured or (contract.quotes and not contract.uses_tool_schema)


def quote_tool_result(
    result: _Json, contract: Contract | None, *, validated: bool = False
) -> _Json:
    """`result` with its text quoted, or itself if the contract does not quote.

    Structured content stays only if the contract's schema has `validated` it. Otherwise it moves
    into a quoted block, unless the text is a copy of it already.
    """
    if contract is None or not contract.quotes:
        return result
    blocks, data = result.get("content"), result.get("structuredContent")
    if not blocks and data is None:
        return result
    blocks = blocks if isinstance(blocks, list) else [blocks] if blocks else []
    quoted = result | {"content": [quote_block(block, contract) for block in blocks]}
    stays = validated and result.get("isError") is not True
    if data is not None and not (blocks if stays else _is_copied(data, blocks)):
        quoted["content"].insert(0, {"type": "text", "text": contract.quoted(data)})
    if not stays:
        quoted.pop("structuredContent", None)
    return quoted


def quote_block(block: Any, contract: Contract) -> _Json:
    """A content block with its prose quoted: text, an embedded text resource, a link's blurb."""
    if not isinstance(block, dict):
        return {"type": "text", "text": contract.quoted(block)}
    prose = [key for key in ("text", "title", "description") if block.get(key)]
    quoted = block | {key: contract.quoted(block[key]) for key in prose}
    if isinstance(resource := block.get("resource"), dict) and resource.get("text"):
        quoted["resource"] = resource | {"text": contract.quoted(resource["text"])}
    return quoted


def is_text(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "text"


def _is_copied(data: Any, blocks: list[Any]) -> bool:
    """The SDKs write data as JSON text too, and wrap what is not an object in `result`."""
    texts = [block["text"] for block in blocks if isinstance(block, dict) and "text" in block]
    copies = list(texts)
    for at, text in enumerate(texts):
        with suppress(*NOT_JSON):
            copies[at] = json.loads(text)
    if data in copies:
        return True
    is_wrapped = isinstance(data, dict) and data.keys() == {"result"}
    return bool(texts) and is_wrapped and data["result"] in (texts, copies, *texts, *copies)


def _checked(result: _Json, contract: Contract | None, output_schema: SchemaShape | None) -> _Json:
    if result.get("isError") is True:
        return result
    # A client that does not know `resultType` would take any content for the answer.
    has_content = bool(result.get("content")) or result.get("structuredContent") is not None
    if result.get("resultType") in ("input_required", "task") and not has_content:
        return result
    if result.keys() - {"_meta"} == {"task"}:  # a task handle as 2025-11-25 writes it
        return result
    rewrites = contract is not None and (
        contract.structured or (contract.uses_tool_schema and output_schema is not None)
    )
    if output_schema is None and not rewrites:
        return result
    if "structuredContent" not in result:
        raise Violation("the result has no structuredContent, which its schema needs")
    data = result["structuredContent"]
    if output_schema is not None:
        output_schema.validate(data)
    if contract is None or not rewrites:
        return result
    data = contract.check_data(data)
    blocks = result.get("content") or []
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise Violation("the result's 'content' is not a list of objects")
    content = contract.kept(blocks, is_text, lambda: {"type": "text", "text": to_json(data)})
    return {**result, "content": content, "structuredContent": data}
