"""What `seawall dashboard` and the gateway's ports for operators share: a socket and a server."""

import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from seawall._config.gateway import Address
from seawall._extras import needs_extra

with needs_extra("dashboard"):
    import uvicorn

Asgi = Callable[[Any, Any, Any], Awaitable[None]]

_MAX_CONNECTIONS = 256


def bind(address: Address, flag: str) -> socket.socket:
    """Raises ValueError, which names the command's `flag` for the address."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=4096)
    except OSError as error:
        why = str(error.strerror).partition(" (while")[0]
        raise ValueError(f"cannot listen on {address}: {why}; choose another with {flag}") from None


def host_of(scope: Any) -> str:
    return bytes.decode(dict(scope["headers"]).get(b"host", b""), "latin-1")


class Server(uvicorn.Server):
    def __init__(self, app: Asgi) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            loop="asyncio",
            http="h11",  # unlike uvicorn's other one, it limits the size of headers
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They belong to the program that runs this server.
