"""An output contract, compiled once and applied to each answer."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

from pydantic import ValidationError

from seawall._config.output import TOOL_SCHEMA, Output
from seawall._content.data import (
    NOT_JSON,
    Projection,
    from_json,
    room_after,
    simplify,
    to_json,
    to_loose_json,
)
from seawall._content.limits import Meter
from seawall._content.quoting import Quoted, quote_once
from seawall._content.shapes import SchemaShape, TypeShape
from seawall._content.violation import Violation

__all__ = ["Contract", "Violation", "meter_for"]

T = TypeVar("T")

#: Levels that a protocol wraps around the data: JSON-RPC, result, task, artifacts, parts.
_ENVELOPE_DEPTH = 8
#: Plain data within these bounds is checked as it is, without being written as JSON and read back.
_SMALL_BYTES, _SMALL_DEPTH = 8192, 16


class Contract:
    """Checks answers against one `Output`. Immutable, so threads may share it.

    Attributes:
        structured: There is a schema or `keep`, so an answer must hold data and may be rewritten.
        uses_tool_schema: The schema is each MCP tool's own `outputSchema`.
        quotes: Free text that is passed on is quoted, as from `source`.
    """

    source = "unknown"

    def __init__(self, output: Output) -> None:
        self.max_bytes = output.max_bytes
        self.max_depth = output.max_depth
        self.keeps_text = output.text != "drop"
        self.quotes = output.text == "quote"
        self.keeps_files = output.files == "keep"
        self.uses_tool_schema = isinstance(output.shape, str) and output.shape == TOOL_SCHEMA
        self._schema = SchemaShape(output.shape) if isinstance(output.shape, dict) else None
        is_type = not (output.shape is None or self.uses_tool_schema or self._schema)
        self._type = TypeShape(output.shape) if is_type else None
        self._keep = Projection(output.keep) if output.keep else None
        self.has_schema = bool(self._schema or self._type)
        self._small = min(self.max_bytes, _SMALL_BYTES), min(self.max_depth, _SMALL_DEPTH)
        self.structured = self.has_schema or self._keep is not None

    @classmethod
    def of(cls, spec: Any) -> Contract:
        """The contract for an `Output`, a dict of its keys, a JSON Schema or a pydantic type.

        The last 256 are remembered, so passing the same one on each call compiles it once.

        Raises:
            ValueError: `spec` is none of these.
        """
        if isinstance(spec, Contract):
            return spec
        if isinstance(spec, Output):
            return _compiled(_Spec(id(spec), spec))  # the cache holds it, so the id stays its own
        try:
            key = _frozen(spec)
            hash(key)
        except TypeError:
            return cls(_output(spec))
        return _compiled(_Spec(key, spec))

    def named(self, source: str) -> Contract:
        """The same contract for the dependency called `source`, which its quotes will name."""
        return _named(self, source) if self.quotes else self

    def quoted(self, value: Any) -> str:
        """The quoted form of `value`, as text for a model or the wire."""
        return str(quote_once(value, self.source))

    def check(self, value: Any) -> Any:
        """What the caller gets for `value`, or `Violation`.

        That is the listed fields as plain data under `keep`, else an instance of the pydantic
        type if there is one, else `value` itself. Text is a `Quoted` if the contract quotes.
        """
        if not self.quotes:
            return self._check(value)
        if isinstance(value, Quoted):
            self._check(value.raw)
            return value
        checked = self._check(value)
        return quote_once(checked, self.source) if isinstance(checked, str) else checked

    def _check(self, value: Any) -> Any:
        room, depth = self._small
        if self._keep is None and room_after(value, room, depth) >= 0:
            if self._schema is not None:
                self._schema.validate(value)
            return value if self._type is None else self._type.validate(value, is_small=True)
        if not self.structured:
            self._measure_loosely(value)
            return value
        data, typed = self._validate(value)
        if self._keep is not None:
            return self._project(self._type.dump(typed) if self._type else data)
        return typed if self._type else value

    def kept(
        self, blocks: list[T], is_text: Callable[[T], bool], as_block: Callable[[], T]
    ) -> list[T]:
        """What goes on of an answer's blocks. If text is dropped, `as_block` gives the checked data
        in its place, for readers of text alone."""
        kept = [b for b in blocks if (self.keeps_text if is_text(b) else self.keeps_files)]
        return kept if self.keeps_text else [as_block(), *kept]

    def check_data(self, value: Any) -> Any:
        """Like `check`, but the result is plain JSON data that can go back on the wire."""
        if not self.structured:
            return self._check(value)
        data, typed = self._validate(value)
        return self._project(self._type.dump(typed) if self._type else data)

    def typed(self, data: Any) -> Any:
        """What `check` would have given, for data that came out of `check_data`.

        It stays plain data if the type can't read what it writes, as with an excluded field.
        """
        if self._type is not None and self._keep is None:
            with suppress(Violation):
                return self._type.validate(data)
        return data

    def _validate(self, value: Any) -> tuple[Any, Any]:
        has_objects = False

        def note_object(part: Any) -> Any:
            nonlocal has_objects
            has_objects = True
            return simplify(part)

        try:
            raw = to_json(value, note_object).encode()
        except NOT_JSON:
            raw = None
        if raw is None:
            raise Violation("$: is not JSON data, or is nested too deeply")
        self._measure(raw)
        data = from_json(raw.decode())
        if self._schema is not None:
            self._schema.validate(data)
        if self._type is not None:
            return data, self._type.validate(data, value if has_objects else None)
        return data, None

    def _project(self, data: Any) -> Any:
        if self._keep is None:
            return data
        if not isinstance(data, dict | list):
            raise Violation("$: is not an object or a list, which 'keep' needs")
        return self._keep(data)

    def _measure_loosely(self, value: Any) -> None:
        if isinstance(value, str):
            value = value[: self.max_bytes + 1].encode(errors="replace")
        if isinstance(value, bytes | bytearray):
            if len(value) > self.max_bytes:
                raise Violation(f"the answer is larger than max_bytes ({self.max_bytes})")
            return
        try:
            raw = to_loose_json(value).encode(errors="replace")
        except NOT_JSON:
            raise Violation("the answer is nested deeper than max_depth") from None
        self._measure(raw)

    def _measure(self, raw: bytes) -> None:
        meter = Meter(self.max_bytes, self.max_depth)
        try:
            meter.count(len(raw))
            meter.document(raw)
        except Violation as cut:
            raise Violation(cut.reason) from None  # here the work is known to have run


def meter_for(contract: Contract | None) -> Meter:
    """A fresh meter for the raw bytes of one answer, protocol envelope included."""
    if contract is None:
        return Meter()
    return Meter(contract.max_bytes, contract.max_depth + _ENVELOPE_DEPTH)


def _output(spec: Any) -> Output:
    try:
        return Output.model_validate(spec)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, ("output", *first["loc"])))
        raise ValueError(f"{where}: {first['msg'].removeprefix('Value error, ')}") from None


def _frozen(spec: Any) -> Any:
    if not isinstance(spec, Mapping):
        return spec
    types: list[Any] = []
    text = json.dumps(dict(spec), default=types.append)
    return text, tuple(types)


class _Spec:
    """Lets a value that can't be hashed be cached under a key that can."""

    __slots__ = ("key", "value")

    def __init__(self, key: Any, value: Any) -> None:
        self.key = key
        self.value = value

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Spec) and bool(self.key == other.key)


@lru_cache(maxsize=256)
def _compiled(spec: _Spec) -> Contract:
    return Contract(_output(spec.value))


@lru_cache(maxsize=1024)
def _named(contract: Contract, source: str) -> Contract:
    named = copy.copy(contract)
    named.source = source
    return named
