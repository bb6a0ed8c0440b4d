"""httpx and httpx2 have one API and separate classes. Neither is imported: objects say which."""

import sys
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def library_of(kind: type) -> Any:
    """The module, httpx or httpx2, that `kind` or one of its bases comes from."""
    for base in kind.__mro__:
        if (package := base.__module__.partition(".")[0]) in ("httpx", "httpx2"):
            return sys.modules[package]
    raise TypeError(f"{kind.__name__} is not a class of httpx or httpx2")


def as_stream(kind: type[T], request: Any) -> type[T]:
    """`kind` as a body that the request's library accepts, for it checks with isinstance."""
    made: type[T] = _stream_class(kind, library_of(type(request)))  # type: ignore[arg-type]
    return made


@cache
def _stream_class(kind: type, library: Any) -> Any:
    base = library.AsyncByteStream if hasattr(kind, "__aiter__") else library.SyncByteStream
    return type(kind.__name__, (kind, base), {})
