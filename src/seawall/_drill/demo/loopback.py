"""Serves an ASGI application on a free loopback port, in the running event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from seawall._extras import needs_extra

with needs_extra("a2a"):
    import uvicorn


@asynccontextmanager
async def serve(make_app: Callable[[str], Any], **options: Any) -> AsyncIterator[str]:
    """Yields the URL, which `make_app` is given too. `options` go to `uvicorn.Config`."""
    with socket.create_server(("127.0.0.1", options.pop("port", 0))) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        scheme = "https" if options.get("ssl_certfile") else "http"
        url = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"
        options.setdefault("ws", "none")
        config = uvicorn.Config(
            make_app(url), log_config=None, access_log=False, lifespan="off", **options
        )
        server = uvicorn.Server(config)
        config.load()
        server.lifespan = config.lifespan_class(config)
        await server.startup([listener])
        try:
            yield url
        finally:
            for own in server.servers:
                own.close()
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            if requests := list(server.server_state.tasks):
                await asyncio.wait(requests, timeout=0.1)
            for request in requests:
                request.cancel()
            await asyncio.gather(*requests, return_exceptions=True)
