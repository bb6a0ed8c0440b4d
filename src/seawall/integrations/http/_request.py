"""What one attempt sends: the caller's request, aimed at the chosen peer and with its headers."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from seawall._content.limits import ACCEPT_ENCODING
from seawall._engine.api import Attempt, DependencyState
from seawall.integrations.http._library import library_of

READS = frozenset(("GET", "HEAD", "OPTIONS"))
#: Left on a request's extensions, which httpx copies to the redirects that follow from it.
_FIRST_URL = "seawall.first_url"
#: The headers in which the SDKs send a provider its key.
KEY_HEADERS = ("authorization", "cookie", "x-api-key", "api-key", "x-goog-api-key")
#: A fallback on another origin gets none of these. The gateway drops more, but programs may rely
#: on the others reaching their fallback.
_SECRETS = (*KEY_HEADERS, "apikey")
_SLACK = 0.05
_READABLE = frozenset(("gzip", "deflate", "identity"))


def peers_of(dep: DependencyState) -> list[str]:
    return [url for part in (dep, *dep.cells.values()) for url in part.settings.peers]


@lru_cache(maxsize=1024)
def _base(library: Any, peer: str) -> str:
    return str(library.URL(peer)).partition("?")[0].rstrip("/")


def _peer_above(url: Any, peers: Iterable[str]) -> str | None:
    """The peer whose URL `url` begins with."""
    library, text = library_of(type(url)), str(url)

    def is_above(peer: str) -> bool:
        base = _base(library, peer)
        return text.startswith(base) and text[len(base) :][:1] in ("", "/", "?", "#")

    return max(filter(is_above, peers), key=len, default=None)


def tail_of(url: Any, bases: Iterable[str]) -> str | None:
    """What follows the longest of `bases` that `url` begins with."""
    base = _peer_above(url, bases)
    return base and str(url)[len(_base(library_of(type(url)), base)) :]


def in_memory(request: Any) -> bool:
    """Whether the body can be sent twice, as that from a file or a generator cannot."""
    return isinstance(request.stream, library_of(type(request)).ByteStream)


def limit_timeouts(request: Any, seconds: float) -> None:
    """A blocking socket gives up just after `seconds`, so that the wall reports that first."""
    timeouts, limit = request.extensions["timeout"], max(0.0, seconds) + _SLACK
    for phase in ("connect", "write", "read") if limit < math.inf else ():
        timeouts[phase] = min(timeouts.get(phase) or limit, limit)


def _origin(url: Any) -> tuple[object, ...]:
    return url.scheme, url.host, url.port


@dataclass(slots=True)
class Outgoing:
    request: Any
    dependency: str
    #: What follows the peer's URL; None if the request is for none of the peers.
    tail: str | None
    redirected: bool
    #: The peer that a redirect names. A relative one seems to name the first, and pins nothing.
    pin: str | None
    #: A redirect to a stranger, who is told no secrets.
    strayed: bool
    key: str | None = None

    @classmethod
    def of(cls, request: Any, dep: DependencyState) -> Outgoing:
        url, peers = request.url, peers_of(dep)
        first = request.extensions.setdefault(_FIRST_URL, url)
        peer, redirected = _peer_above(url, peers), first != url
        if peers and peer is None and not redirected:
            raise ValueError(
                f"the request's URL does not begin with that of a peer of {dep.name}: "
                f"set the client's base_url to {peers[0]}"
            )
        tail = peer and tail_of(url, [peer])
        strayed = peer is None and _origin(first) != _origin(url)
        pin = peer if redirected and peer != _peer_above(first, peers) else None
        return cls(request, dep.dependency, tail, redirected, pin, strayed)

    def for_attempt(self, attempt: Attempt, aimed: Any = None) -> Any:
        """`aimed` is the URL, for a front that works it out for itself."""
        request, peer, dep = self.request, attempt.peer.url, attempt.call.dep
        library, settings = library_of(type(request)), dep.settings
        url, headers = request.url, request.headers.copy()
        stands_in = dep.dependency != self.dependency
        if aimed is not None:
            url = aimed
        elif peer is not None and self.tail is not None:
            url = library.URL(_base(library, peer) + self.tail)
        elif peer is not None and stands_in and not self.strayed:
            url = library.URL(_base(library, peer) + url.raw_path.decode())
        if _origin(url) != _origin(request.url):
            if headers.get("host") == request.url.netloc.decode():
                headers["Host"] = url.netloc.decode()
            for name in _SECRETS if stands_in else ():
                if name not in settings.forward_credentials:
                    headers.pop(name, None)
        if not self.strayed:
            headers.update(settings.headers_for(_peer_above(url, settings.peers) or ""))
        if self.key is not None:
            headers["Idempotency-Key"] = self.key
        if not _READABLE.issuperset(headers.get_list("accept-encoding", split_commas=True)):
            headers["Accept-Encoding"] = ACCEPT_ENCODING  # Others could expand past the size cap.
        extensions = request.extensions | {"timeout": dict(request.extensions.get("timeout", {}))}
        return library.Request(
            request.method, url, headers=headers, stream=request.stream, extensions=extensions
        )
