"""Fixed wording around validated data."""

from string import Formatter
from typing import Any

from seawall._content.answers import answer_of
from seawall._content.data import to_loose_data
from seawall._content.quoting import as_text, defused, inline


class Template:
    """Wording of your own with `{fields}` filled from a peer's data.

    A field is a path of keys and list positions, such as `{hotel.name}` or `{offers.0.price:.2f}`;
    no attribute is ever read. Numbers, booleans and null appear as they are. Text, lists and
    objects are quoted, because a schema that allows a string allows any words in it. Write
    `{currency!s}` to leave the marks off a string that the schema pins with `enum` or `pattern`.

    Raises:
        ValueError: The template is malformed.
    """

    def __init__(self, text: str) -> None:
        self._pieces = list(Formatter().parse(text))
        for _, field, spec, conversion in self._pieces:
            if field is None:
                continue
            if not all(field.split(".")) or "[" in field:
                raise ValueError(f"{{{field}}} is not a field such as {{offers.0.price}}")
            if conversion not in (None, "s") or "{" in (spec or ""):
                raise ValueError(f"{{{field}}} may only have !s and a fixed format")

    def render(self, data: Any, *, source: str) -> str:
        """The filled template; for a list, one line for each item.

        Raises:
            ValueError: A field is missing, or does not suit its format.
        """
        answer = answer_of(data)
        data = to_loose_data(data if answer is None else answer.data)
        items = data if isinstance(data, list) else [data]
        return "\n".join(self._fill(item, source) for item in items)

    def _fill(self, item: Any, source: str) -> str:
        out = []
        for literal, field, spec, conversion in self._pieces:
            out.append(literal)
            if field is None:
                continue
            value = _look_up(item, field)
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            try:
                text = format(value if is_number else as_text(value), spec or "")
            except (ValueError, OverflowError):
                raise ValueError(f"{{{field}}} does not suit the format {spec!r}") from None
            is_free_text = isinstance(value, str | list | dict) and conversion is None
            out.append(inline(text, source) if is_free_text else defused(text))
        return "".join(out)


def _look_up(data: Any, field: str) -> Any:
    for step in field.split("."):
        if isinstance(data, dict) and step in data:
            data = data[step]
        elif isinstance(data, list) and step.isdecimal() and int(step) < len(data):
            data = data[int(step)]
        else:
            raise ValueError(f"the data has no field {{{field}}}")
    return data
