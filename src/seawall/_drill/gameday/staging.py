"""Rounds in real time, through a running gateway and on to its real peers."""

from __future__ import annotations

import asyncio
import json
import os
import uuid
from functools import partial
from typing import Any

from seawall._config.problems import ConfigError, Problem
from seawall._drill.gameday import requests
from seawall._drill.gameday.rounds import ANSWERED, SECONDS, Lifted
from seawall._drill.gameday.script import Sample, Script
from seawall._engine.api import Runtime
from seawall._extras import needs_extra
from seawall._sim.faults import TOKEN_VARIABLE, Kind
from seawall._wall import Seawall
from seawall.integrations.http._pool import Pool

with needs_extra("http"):
    import httpx

MAX_FLOOD = 500

#: A fault outlasts its round by this much if the drill dies before lifting it.
_SPARE = 15.0
_ADMIN_TIMEOUT = 10.0
#: The fault stays in this long after the load, for requests that are still on their way.
_ARRIVAL = 1.0
#: For calls to end, and for a dependency to answer again, once a fault is lifted.
_SETTLE = 60.0


class Staging:
    def __init__(self, script: Script, gateway: str, admin: str) -> None:
        self._script = script
        self._gateway = gateway.rstrip("/")
        self._chaos = f"{admin.rstrip('/')}/chaos"
        runtime = Runtime(script.config.model_copy(update={"mode": "enforce"}))
        self.wall = Seawall._around(runtime)
        # The drill's own client must not be the pool that everything queues on.
        transport: Any = Pool(runtime.dep("(drill)"))
        self._http = httpx.AsyncClient(transport=transport, timeout=None)
        #: The gateway's own account of each route, which may differ from the local config.
        self.routes: dict[str, dict[str, Any]] = {}
        self._sessions: dict[int, dict[str, str]] = {}

    async def open(self) -> None:
        """Raises ConfigError unless the gateway allows chaos and serves every sample."""
        self.routes = (await self._admin("GET"))["routes"]
        for name, samples in self._script.samples.items():
            if name not in self.routes:
                raise _problem(self._chaos, f"the gateway serves no {name!r}")
            key = "text" if self.routes[name]["protocol"] == "a2a" else "tool"
            if any(one.request is None and getattr(one, key) is None for one in samples):
                raise _problem("the drill", f"a sample for {name} needs `{key}` or `request`")
        for name, samples in self._script.samples.items():
            for sample in samples:
                if self.routes[name]["protocol"] == "mcp" and sample.request is None:
                    self._sessions[id(sample)] = await self._mcp_session(name, sample)

    async def aclose(self) -> None:
        await self._http.aclose()
        await self.wall.aclose()

    async def _admin(self, method: str, order: dict[str, Any] | None = None) -> Any:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        headers = {b"authorization": f"Bearer {token}".encode()} if token else {}
        try:
            response = await self._http.request(
                method, self._chaos, json=order, headers=headers, timeout=_ADMIN_TIMEOUT
            )
        except httpx.HTTPError as error:
            raise _problem(self._chaos, f"no answer ({type(error).__name__})") from None
        state = requests.document(response)
        if response.status_code == 200 and "routes" in state:
            return state
        cause = {
            401: f"set {TOKEN_VARIABLE} to the token that the gateway was started with",
            400: str(state.get("error")),
        }.get(response.status_code, "not the admin port of a gateway started with --allow-chaos")
        raise _problem(self._chaos, cause)

    async def _post(self, name: str, sample: Sample, request: requests.Request) -> httpx.Response:
        own = {header: value.get_secret_value() for header, value in sample.headers.items()}
        body = json.dumps(request.body, default=str).replace("{id}", uuid.uuid4().hex)
        url = f"{self._gateway}{requests.route(self.routes[name]['protocol'], name)}"
        return await self._http.post(url, content=body, headers=request.headers | own)

    async def _mcp_session(self, name: str, sample: Sample) -> dict[str, str]:
        try:
            async with asyncio.timeout(_SETTLE):
                return await requests.open_session(partial(self._post, name, sample))
        except (httpx.HTTPError, TimeoutError) as error:
            raise _problem(self._gateway, f"no answer ({type(error).__name__})") from None

    async def send(self, name: str, sample: Sample) -> str:
        protocol = self.routes[name]["protocol"]
        request = requests.of_sample(protocol, sample, self._sessions.get(id(sample), {}))
        try:
            return requests.status_of(protocol, await self._post(name, sample, request))
        except httpx.HTTPError:
            return "no answer"

    async def recovers(self, name: str) -> bool:
        """Wait until a dependency answers for itself again, so the next round starts clean."""
        try:
            async with asyncio.timeout(_SETTLE):
                while await self.send(name, self._script.samples[name][0]) != ANSWERED[0]:
                    await asyncio.sleep(0.1)
        except TimeoutError:
            return False
        return True

    async def inject(self, victim: str, fault: Kind) -> None:
        order = {"dependency": victim, "fault": fault.value, "seconds": SECONDS.get(fault)}
        await self._admin("POST", order | {"for": self._script.rules.duration + _SPARE})

    async def lift(self) -> Lifted:
        last = (await self._admin("DELETE"))["last"]
        if last is None:
            raise _problem(self._chaos, "the fault is gone: name one gateway, not a load balancer")
        return Lifted(last["hits"], last["peak"], last["slots"])

    async def busy(self) -> int:
        routes = (await self._admin("GET"))["routes"]
        return sum(routes[name]["busy"] for name in self._script.samples if name in routes)

    def flood(self, victim: str, fault: Kind) -> int:
        return min(MAX_FLOOD, int(self.routes[victim]["room"]) + 1)

    def patience(self, victim: str | None) -> tuple[float, float]:
        return _ARRIVAL, _SETTLE


def _problem(where: str, cause: str) -> ConfigError:
    return ConfigError(where, [Problem((), cause)])
