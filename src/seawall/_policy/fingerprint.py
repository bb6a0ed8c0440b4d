"""A digest that stands for an input, the same in every process."""

import dataclasses
import hashlib
import re
import unicodedata
import uuid
import weakref
from collections.abc import Mapping, Set
from enum import Enum
from types import MethodType

from pydantic import BaseModel, SecretBytes, SecretStr

_MAX_DEPTH = 100
_MESSAGE_IDS = ("messageId", "message_id")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")

#: A name for each live object that is known by identity alone.
_names: dict[int, str] = {}


def fingerprint(value: object, *, exact: bool = False) -> str:
    """Key order never matters, nor whether a whole number is a float.

    Unless `exact`, neither do whitespace, Unicode form and message ids. Objects other than plain
    data, dataclasses and pydantic models go by their repr. Where that is only an address, they go
    by their attributes if their class defines equality, and otherwise by identity.
    """
    return _digest(value, exact, ()).hex()


def _digest(value: object, exact: bool, inside: tuple[int, ...]) -> bytes:
    if id(value) in inside or len(inside) > _MAX_DEPTH:
        return _hashed(b"cut", b"")
    inside = (*inside, id(value))
    value = _plain(value)
    if isinstance(value, str):
        text = value if exact else " ".join(unicodedata.normalize("NFKC", value).split())
        return _hashed(b"text", text.encode("utf-8", "surrogatepass"))
    if isinstance(value, bytes | bytearray | memoryview):
        return _hashed(b"bytes", bytes(value))
    if isinstance(value, Mapping):
        pairs = (
            _digest(key, exact, inside) + _digest(item, exact, inside)
            for key, item in value.items()
            if exact or key not in _MESSAGE_IDS
        )
        return _hashed(b"map", b"".join(sorted(pairs)))
    if isinstance(value, list | tuple | Set):
        items = [_digest(item, exact, inside) for item in value]
        return _hashed(b"list", b"".join(sorted(items) if isinstance(value, Set) else items))
    shown = hex(value) if type(value) is int else repr(value)
    if _ADDRESS.search(shown) and not isinstance(value, MethodType):
        kind = type(value)
        if kind.__eq__ is not object.__eq__ and hasattr(value, "__dict__"):
            return _hashed(b"object", _digest([kind.__qualname__, vars(value)], exact, inside))
        shown = _name_of(value) or shown
    return _hashed(b"other", shown.encode("utf-8", "surrogatepass"))


def _name_of(value: object) -> str | None:
    """An address will not do: the next object is often made where the last one died."""
    if id(value) not in _names:
        try:
            weakref.finalize(value, _names.pop, id(value), None).atexit = False
        except TypeError:
            return None
    return _names.setdefault(id(value), uuid.uuid4().hex)


def _plain(value: object) -> object:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, SecretStr | SecretBytes):
        return value.get_secret_value()
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value


def _hashed(kind: bytes, content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16, person=kind).digest()
