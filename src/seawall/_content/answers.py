"""What an A2A reply or an MCP tool result says, without the protocol's wrapping.

They are told by their shape, so that neither SDK is imported.
"""

from typing import Any, NamedTuple


class Answer(NamedTuple):
    #: None when there is only text.
    data: Any
    text: str
    source: str | None = None

    def whole(self) -> Any:
        if self.data is None:
            return self.text
        return {"data": self.data, "text": self.text} if self.text else self.data


def answer_of(value: Any) -> Answer | None:
    """None for any other value."""
    names = {kind.__name__ for kind in type(value).__mro__}
    if "Reply" in names and hasattr(getattr(value, "text", None), "raw"):
        return Answer(value.data, value.text.raw, value.text.source)
    if "CallToolResult" not in names or not hasattr(value, "structured_content"):
        return None
    # Beside structured content, the text is by convention a copy of it.
    has_data = value.structured_content is not None and not value.is_error
    lines = ["[The tool reported an error.]"] if value.is_error else []
    for block in value.content:
        text = getattr(getattr(block, "resource", block), "text", None)
        if block.type != "text" or not has_data:
            lines.append(text if text is not None else _in_place_of(block))
    return Answer(value.structured_content if has_data else None, "\n".join(lines))


def _in_place_of(block: Any) -> str:
    link = getattr(block, "uri", None)
    return f"[A link to {link}]" if link else f"[A block of type {block.type} was left out.]"
