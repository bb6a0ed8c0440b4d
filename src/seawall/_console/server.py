"""Serves the dashboard by itself, on a thread, for `seawall dashboard` and the demo."""

from __future__ import annotations

import ipaddress
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import urlsplit

from seawall._config.gateway import Address
from seawall._console.app import console
from seawall._console.report import Refusal
from seawall._console.sources import Source
from seawall._extras import needs_extra

with needs_extra("dashboard"):
    import uvicorn
    from starlette.responses import PlainTextResponse


def _is_ours(host: str, names: list[str]) -> bool:
    """A web page can point its own name at this port (DNS rebinding), but not an address."""
    name = ""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        ipaddress.ip_address(name)
    except ValueError:
        return any(fnmatchcase(name, pattern.lower()) for pattern in names)
    return True


@contextmanager
def served(source: Source, address: Address, hosts: tuple[str, ...] = ()) -> Iterator[str]:
    """Gives the page's URL. With no token configured, one is made and put in its fragment."""
    try:
        made = None if source.config.admin.secret() else secrets.token_urlsafe(24)
    except ValueError as error:
        raise Refusal(str(error)) from None
    app, names = console(source, made), ["localhost", address.host, *hosts]

    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        known = _is_ours(dict(scope["headers"]).get(b"host", b"").decode("latin-1"), names)
        refusal = PlainTextResponse("start the dashboard with --allow-host to use this name\n", 421)
        await (app if known else refusal)(scope, receive, send)

    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        sock = socket.create_server(address, family=family)
    except OSError as error:
        why = str(error.strerror).partition(" (while")[0]
        raise Refusal(f"cannot listen on {address}: {why}; choose another with --listen") from None
    config = uvicorn.Config(
        guarded,
        loop="asyncio",
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        server_header=False,
        limit_concurrency=256,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([sock],), name="seawall-page", daemon=True)
    with sock:
        url = f"http://{Address(*sock.getsockname()[:2])}/"
        thread.start()
        try:
            yield f"{url}#token={made}" if made else url
        finally:
            server.should_exit = True
            thread.join(5)
