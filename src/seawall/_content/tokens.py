"""The token counter and the summariser that need no model and no network."""

import re
from collections.abc import Callable
from typing import Any

from seawall._content.quoting import as_text

_ASCII_PIECE = re.compile(r" ?[A-Z]?[a-z]{1,4}| ?[A-Z]{1,2}|[0-9]{1,2}|[\x00-\x7f]")
_MAX_LEVELS = 8


def estimate_tokens(text: str) -> int:
    """An estimate that errs high for prose, JSON and code, in any script."""
    other_bytes = len(text.encode(errors="replace")) - len(text.encode("ascii", "ignore"))
    return len(_ASCII_PIECE.findall(text)) + (2 * other_bytes + 2) // 3


def largest(low: int, high: int, fits: Callable[[int], bool]) -> int | None:
    """The largest number in the range that was seen to fit, found by doubling and halving.

    The answer has always been tested, so it holds even if `fits` is not monotonic.
    """
    best, trial = None, low
    while low <= high:
        if fits(trial):
            best, low = trial, trial + 1
            trial = min(2 * trial + 1, (low + high + 1) // 2)
        else:
            high = trial - 1
            trial = (low + high) // 2
    return best


def abridge(data: Any, fits: Callable[[str], bool], max_chars: int) -> str:
    """A shorter form that keeps the shape: the start of each list and text, and what follows."""

    def shortened(size: int) -> str | None:
        try:
            return as_text(_Abridger(size, max_chars).shorten(data, _MAX_LEVELS))
        except OverflowError:
            return None

    size = largest(1, max_chars, lambda n: (text := shortened(n)) is not None and fits(text))
    return shortened(size or 1) or as_text(_Abridger(1, max_chars).shorten(data, 0))


class _Abridger:
    """Keeps `size` items of a list, a few more keys of an object, and 24 characters for each."""

    def __init__(self, size: int, max_values: int) -> None:
        self._size = size
        self._values_left = max_values

    def shorten(self, data: Any, levels: int) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise OverflowError
        size = self._size
        if isinstance(data, str) and len(data) > 24 * size + 48:
            start = data[: 24 * size + 24]
            start = start.rpartition(" ")[0] if " " in start[-16:] else start
            return f"{start} [{len(data) - len(start)} more characters]"
        if isinstance(data, list):
            items = [self.shorten(item, levels - 1) for item in data[: size if levels else 0]]
            rest = len(data) - len(items)
            return [*items, f"[{rest} more items]"] if rest else items
        if isinstance(data, dict):
            keys = zip(range(size + 11 if levels else 0), data, strict=False)
            fields = {key: self.shorten(data[key], levels - 1) for _, key in keys}
            rest = len(data) - len(fields)
            return {**fields, "...": f"[{rest} more fields]"} if rest else fields
        return data
