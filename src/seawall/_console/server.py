"""Serves the dashboard by itself, on a thread, for `seawall dashboard` and the demo."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from seawall._config.gateway import Address
from seawall._console.app import console
from seawall._console.ports import Server, bind, host_of
from seawall._console.report import Refusal
from seawall._console.sources import Source
from seawall._extras import needs_extra
from seawall._util.hosts import KnownHosts

with needs_extra("dashboard"):
    from starlette.responses import PlainTextResponse


@contextmanager
def served(source: Source, address: Address, hosts: tuple[str, ...] = ()) -> Iterator[str]:
    """Gives the page's URL. With no token configured, one is made and put in its fragment."""
    try:
        made = None if source.config.admin.secret() else secrets.token_urlsafe(24)
        names = KnownHosts([address.host, *hosts])
        sock = bind(address, "--listen")
    except ValueError as error:
        raise Refusal(str(error)) from None
    app = console(source, made)

    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        refusal = PlainTextResponse("start the dashboard with --allow-host to use this name\n", 421)
        await (app if names.knows(host_of(scope)) else refusal)(scope, receive, send)

    server = Server(guarded)
    thread = threading.Thread(target=server.run, args=([sock],), name="seawall-page", daemon=True)
    with sock:
        url = f"http://{Address(*sock.getsockname()[:2])}/"
        thread.start()
        try:
            yield f"{url}#token={made}" if made else url
        finally:
            server.should_exit = True
            thread.join(5)
