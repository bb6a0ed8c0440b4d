"""Output contracts applied to the result of an MCP `tools/call`, as plain JSON."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from seawall._content.contract import Contract
from seawall._content.data import to_json
from seawall._content.shapes import SchemaShape
from seawall._content.violation import Violation

_Json = dict[str, Any]


def tool_shape(output_schema: Mapping[str, Any] | None) -> SchemaShape | None:
    """Compile a tool's `outputSchema`. Keep the result beside the tool list to save the look-up.

    Raises:
        Violation: The schema is not valid, or refers to another document.
    """
    return None if output_schema is None else _compiled(json.dumps(output_schema, sort_keys=True))


@lru_cache(maxsize=256)
def _compiled(schema: str) -> SchemaShape:
    try:
        return SchemaShape(json.loads(schema), trusted=False)
    except (ValueError, TypeError):
        pass
    raise Violation("the tool's outputSchema is not a valid, self-contained JSON Schema")


def check_tool_result(
    result: _Json,
    contract: Contract | None,
    output_schema: Mapping[str, Any] | SchemaShape | None = None,
) -> _Json:
    """Check a result against the tool's own `outputSchema` and against the contract.

    An error result, a request for input and a task handle are not answers, and pass as they are.
    `result` is never changed, and itself comes back unless the contract rewrites it: then the
    text blocks give way to one that holds the checked data, for clients that read only text.

    Raises:
        Violation: There is a schema, and the structured content is missing or breaks it.
    """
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
    shape = output_schema if isinstance(output_schema, SchemaShape) else tool_shape(output_schema)
    if shape is not None:
        shape.validate(data)
    if contract is None or not rewrites:
        return result
    data = contract.check_data(data)
    blocks = result.get("content") or []
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise Violation("the result's 'content' is not a list of objects")
    content = [
        block
        for block in blocks
        if (contract.keeps_text if block.get("type") == "text" else contract.keeps_files)
    ]
    if not contract.keeps_text:
        content.insert(0, {"type": "text", "text": to_json(data)})
    return {**result, "content": content, "structuredContent": data}
