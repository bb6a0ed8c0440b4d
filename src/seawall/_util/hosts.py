"""Which names in a Host header are a server's own."""

import ipaddress
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

_HOST = re.compile(r"(?:([a-z0-9._-]{1,253})|\[([0-9a-f:.]{2,45})\])(?::\d{1,5})?")


class KnownHosts:
    """`names` are patterns, besides localhost. People also write them with a port, or as URLs."""

    def __init__(self, names: Iterable[str]) -> None:
        listed = (urlsplit(name).netloc or name for name in ("localhost", *names))
        self._patterns = [re.sub(r":\d+$", "", name.lower()).rstrip(".") for name in listed]

    def knows(self, host: str) -> bool:
        """A web page can point its own name at a server (DNS rebinding), but not an address."""
        if (found := _HOST.fullmatch(host.lower())) is None:
            return False
        name = (found[1] or found[2]).rstrip(".")
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return any(fnmatchcase(name, pattern) for pattern in self._patterns)
        return True
