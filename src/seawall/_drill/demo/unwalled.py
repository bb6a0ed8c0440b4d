"""The usual way, for comparison: the SDK's own client, with one pool for all agents."""

import asyncio
from types import SimpleNamespace
from typing import Any

import httpx
from a2a.client import Client, ClientConfig, create_client
from a2a.helpers import get_data_parts, new_data_message
from a2a.types import Role, SendMessageRequest

POOL_SIZE = 64


class SharedPool:
    """Like a thread pool: a call that was handed in runs to its end, wanted or not."""

    def __init__(self, transport: Any) -> None:
        self.running = 0
        self._places = asyncio.Semaphore(POOL_SIZE)
        self._calls: set[asyncio.Task[Any]] = set()
        self._http = httpx.AsyncClient(transport=transport, timeout=None)

    @property
    def waiting(self) -> int:
        return len(self._calls) - self.running

    async def connect(self, url: str) -> "PooledAgent":
        config = ClientConfig(streaming=False, httpx_client=self._http)
        return PooledAgent(self, await create_client(url, config))

    async def run(self, client: Client, query: dict[str, Any]) -> Any:
        call = asyncio.create_task(self._send(client, query))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return await asyncio.shield(call)

    async def _send(self, client: Client, query: dict[str, Any]) -> Any:
        request = SendMessageRequest(message=new_data_message(query, role=Role.ROLE_USER))
        async with self._places:
            self.running += 1
            try:
                [event] = [event async for event in client.send_message(request)]
            finally:
                self.running -= 1
        return get_data_parts(event.task.artifacts[0].parts)[0]

    async def aclose(self) -> None:
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        await self._http.aclose()


class PooledAgent:
    """As much of `A2AClient` as the orchestrator uses."""

    def __init__(self, pool: SharedPool, client: Client) -> None:
        self._pool, self._client = pool, client

    async def call(self, query: dict[str, Any]) -> SimpleNamespace:
        return SimpleNamespace(data=await self._pool.run(self._client, query))
