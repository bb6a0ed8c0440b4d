"""Config errors that name the file, the key and the cause."""

import difflib
import json
import re
import typing
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

_SHOWN = 20
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
#: What other tools call the same setting.
_OTHER_NAMES = {
    "concurrency": "slots",
    "max_concurrency": "slots",
    "max_concurrent": "slots",
    "retries": "retry",
    "max_retries": "retry",
    "circuit_breaker": "breaker",
    "url": "peers",
    "urls": "peers",
}


@dataclass(frozen=True)
class Problem:
    at: tuple[str | int, ...]
    cause: str

    @property
    def key(self) -> str:
        """The place as a TOML dotted key."""
        key = ""
        for part in self.at:
            if isinstance(part, int):
                key += f"[{part}]"
            else:
                key += "." + (part if _BARE_KEY.fullmatch(part) else json.dumps(part))
        return key.removeprefix(".")

    def __str__(self) -> str:
        return f"{self.key}: {self.cause}" if self.at else self.cause


class ConfigError(ValueError):
    """The configuration cannot be used. The message has one line for each fault."""

    def __init__(self, source: str, problems: Sequence[Problem]) -> None:
        super().__init__(source, problems)
        self.source = source
        self.problems = tuple(problems)

    def __str__(self) -> str:
        lines = [f"{self.source}: {problem}" for problem in self.problems[:_SHOWN]]
        if len(self.problems) > _SHOWN:
            lines.append(f"{self.source}: and {len(self.problems) - _SHOWN} more")
        return "\n".join(lines)


def nearest(word: str, known: Iterable[str]) -> str:
    """A "did you mean" to append to a message, or nothing."""
    names = list(known)
    plain = word.lower().replace("-", "_")
    other = _OTHER_NAMES.get(plain)
    close = [other] if other in names else difflib.get_close_matches(plain, names, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def problems_of(error: ValidationError, model: type[BaseModel]) -> list[Problem]:
    """Pydantic's findings in plain words. Values are left out, since they may be secrets."""
    found: dict[tuple[str | int, ...], Problem] = {}
    for item in error.errors(include_url=False):
        at, keys = _locate(model, item["loc"])
        cause = _misplaced(item, model) or _cause(item, keys)
        found.setdefault(at, Problem(at, cause))
    return list(found.values())


def _misplaced(item: ErrorDetails, model: type[BaseModel]) -> str:
    """Where a key belongs, if it is right but for its table."""
    if item["type"] != "extra_forbidden":
        return ""
    key, value = str(item["loc"][-1]), item["input"]
    top = {name: _members(annotation) for name, annotation in _fields(model).items()}
    if len(item["loc"]) > 1:
        # TOML gives every line after a [table] header to that table.
        is_top = key in top and not isinstance(value, dict)
        is_plain = is_top and not _table(top[key]) and not _entries(top[key])
        return "unknown key here; it belongs at the top, before any [table]" if is_plain else ""
    if nearest(key, top):
        return ""
    homes = [f"[{name}]" for name, types in top.items() if key in _keys(_table(types))]
    if homes:
        return f"unknown key here; it belongs under {' or '.join(homes)}"
    for name, types in top.items():
        if isinstance(value, dict) and value and value.keys() <= _keys(_entries(types)):
            return f"unknown key; did you mean [{Problem((name, key), '').key}]?"
    return ""


def _keys(table: type[BaseModel] | None) -> set[str]:
    return set(_fields(table)) if table else set()


def _entries(options: Sequence[object]) -> type[BaseModel] | None:
    """The table under each name, for a key such as `dependency`."""
    mapping = next((o for o in options if typing.get_origin(o) is dict), None)
    return None if mapping is None else _table(_members(typing.get_args(mapping)[1]))


def _cause(item: ErrorDetails, keys: Sequence[str]) -> str:
    kind = item["type"]
    if kind == "extra_forbidden":
        hint = nearest(str(item["loc"][-1]), keys)
        return "unknown key" + (hint or (f"; the keys here are {', '.join(keys)}" if keys else ""))
    if kind in ("model_type", "dict_type"):
        return "expected a table" + (f" with keys from {', '.join(keys)}" if keys else "")
    if kind == "tuple_type":
        return "expected a list"
    if kind == "missing":
        return "is required"
    return item["msg"].removeprefix("Value error, ").replace("Input should", "should")


def _locate(
    model: type[BaseModel], loc: tuple[str | int, ...]
) -> tuple[tuple[str | int, ...], list[str]]:
    """`loc` without pydantic's names for union members, and the keys of the table it ends in."""
    at: list[str | int] = []
    expected: object = model
    for part in loc:
        options = _members(expected)
        table = _table(options)
        mapping = next((o for o in options if typing.get_origin(o) is dict), None)
        if table is not None and (part in _fields(table) or part is loc[-1]):
            expected = _fields(table).get(str(part), table)
        elif mapping is not None:
            expected = typing.get_args(mapping)[1]
        elif not isinstance(part, int):
            continue
        at.append(part)
    table = _table(_members(expected))
    return tuple(at), list(_fields(table)) if table else []


def _fields(table: type[BaseModel]) -> dict[str, object]:
    table.model_rebuild()
    return {field.alias or name: field.annotation for name, field in table.model_fields.items()}


def _table(options: Sequence[object]) -> type[BaseModel] | None:
    return next((o for o in options if isinstance(o, type) and issubclass(o, BaseModel)), None)


def _members(annotation: object) -> list[object]:
    """The types inside unions, `Annotated` and lists."""
    if typing.get_origin(annotation) in (None, dict):
        return [annotation]
    return [member for part in typing.get_args(annotation) for member in _members(part)]
