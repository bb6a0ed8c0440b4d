"""Runs the orchestrator twice at once, with walls and without, while the hotels agent goes slow.

All times are on the event loop's clock: see `clock.run`.
"""

from __future__ import annotations

import asyncio
import tomllib
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from seawall._drill.demo.agents import Agent
from seawall._drill.demo.orchestrator import connect, plan_trip
from seawall._drill.demo.unwalled import SharedPool
from seawall._engine.api import Event
from seawall._policy.errors import SeawallError
from seawall._sim.summary import percentile
from seawall._util.clock import now
from seawall._wall import Seawall
from seawall.integrations.http._pool import Pool

TRIPS_A_SECOND = 4
USUAL = {"flights": 1.2, "hotels": 1.5, "fx": 0.6}
SLOW = 30.0
#: How long each phase lasts.
PHASES = {"before": 10, "fault": 36, "after": 20}
COMPLETE, PARTIAL, FAILED = "complete", "partial", "failed"


def _settings() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("travel.toml").read_text("utf-8"))


BUDGET = float(_settings()["plan"]["trip"]["budget"]["seconds"])


@dataclass
class Trip:
    phase: str
    #: None until it has ended.
    result: str | None = None
    seconds: float = 0.0
    answer: dict[str, Any] = field(default_factory=dict)
    #: How long the trip waited for each agent.
    waits: dict[str, float] = field(default_factory=dict)


@dataclass
class Side:
    """One orchestrator, and the three agents that serve it alone."""

    wall: Seawall
    agents: dict[str, Agent]
    clients: Mapping[str, Any]
    trips: list[Trip] = field(default_factory=list)

    def results(self) -> Counter[str | None]:
        return Counter(trip.result for trip in self.trips)

    def figures(self) -> dict[str, Any]:
        hotels = self.agents["hotels"]
        return {
            **{name: _figures([t for t in self.trips if t.phase == name]) for name in PHASES},
            "hotels_agent": {
                "most_running": hotels.most_running,
                "cancelled": hotels.cancelled,
                "left_running": hotels.running,
            },
        }


def p99(seconds: list[float]) -> float | None:
    return percentile(sorted(round(each, 2) for each in seconds), 99)


def _figures(trips: list[Trip]) -> dict[str, Any]:
    useful = [trip for trip in trips if "flights" in trip.answer and "fx" in trip.answer]
    return {
        "trips": len(trips),
        **{
            word: sum(trip.result == word for trip in trips) for word in (COMPLETE, PARTIAL, FAILED)
        },
        "with_flights_and_fx": len(useful),
        "with_flights_and_fx_in_budget": sum(trip.seconds <= BUDGET for trip in useful),
        "with_note_about_hotels": sum("hotels" in trip.answer.get("note", "") for trip in trips),
        "p99_s": {
            "trip": p99([trip.seconds for trip in trips]),
            **{name: p99([t.waits[name] for t in trips if name in t.waits]) for name in USUAL},
        },
    }


class _Timed:
    def __init__(self, demo: Demo, trip: Trip, name: str, client: Any) -> None:
        self._demo, self._trip, self._name, self._client = demo, trip, name, client

    async def call(self, query: dict[str, Any]) -> Any:
        started = self._demo.now()
        try:
            return await self._client.call(query)
        finally:
            self._trip.waits[self._name] = self._demo.now() - started


class Demo:
    """Made by `started`. `walled.wall` is the Seawall to watch."""

    def __init__(self, walled: Side, unwalled: Side, pool: SharedPool) -> None:
        self.walled, self.unwalled, self.pool = walled, unwalled, pool
        self.phase = "before"
        #: The hotels breaker's changes: when, and to which state.
        self.breaker: list[tuple[float, str]] = []
        self._start = now()
        walled.wall.listen(self._note)

    def now(self) -> float:
        return now() - self._start

    def _note(self, event: Event) -> None:
        if event.kind == "breaker" and event.dependency == "hotels" and event.state:
            self.breaker.append((self.now(), event.state))

    async def run(self) -> None:
        self._start = due = now()
        gap = 1 / TRIPS_A_SECOND
        async with asyncio.TaskGroup() as trips:
            for self.phase, seconds in PHASES.items():
                for side in (self.walled, self.unwalled):
                    usual = SLOW if self.phase == "fault" else USUAL["hotels"]
                    side.agents["hotels"].seconds = usual
                for _ in range(seconds * TRIPS_A_SECOND):
                    for side in (self.walled, self.unwalled):
                        side.trips.append(Trip(self.phase))
                        trips.create_task(self._travel(side, side.trips[-1]))
                        # After a stall of this machine, do not make up for it with a burst.
                        due = max(due, now() - gap / 4) + gap / 2
                        await asyncio.sleep(due - now())

    async def _travel(self, side: Side, trip: Trip) -> None:
        started = self.now()
        timed: Any = {name: _Timed(self, trip, name, own) for name, own in side.clients.items()}
        try:
            trip.answer = await plan_trip(side.wall, timed, "Lisbon")
        except SeawallError:
            trip.result = FAILED
        else:
            trip.result = PARTIAL if "note" in trip.answer else COMPLETE
        trip.seconds = self.now() - started

    def figures(self) -> dict[str, Any]:
        breaker = {
            "changes": [{"at_s": round(at, 1), "state": state} for at, state in self.breaker],
            "at_end": self.walled.wall.status()["hotels"].breaker.value,
        }
        return {
            "budget_s": BUDGET,
            "phases_s": PHASES,
            "with_walls": self.walled.figures() | {"hotels_breaker": breaker},
            "without_walls": self.unwalled.figures(),
        }


@asynccontextmanager
async def started() -> AsyncIterator[Demo]:
    """Six agents and two orchestrators, which have each made one trip to warm up."""
    async with AsyncExitStack() as stack:

        async def start_agents() -> dict[str, Agent]:
            agents = (Agent(name, 0.0) for name in USUAL)
            return {a.name: await stack.enter_async_context(a.served()) for a in agents}

        ours, theirs = await start_agents(), await start_agents()
        settings = _settings()
        for name, agent in ours.items():
            settings["dependency"][name]["peers"] = [agent.url]
        wall = Seawall(settings)
        stack.push_async_callback(wall.aclose, 1.0)
        walled = Side(wall, ours, connect(wall))

        # This one has only the plan, so that both give up on a trip at the same moment.
        planner = stack.enter_context(Seawall({"plan": settings["plan"]}))
        # Bare connections. When crowded, httpx's own pool takes CPU that both sides would pay for.
        pool = SharedPool(Pool(planner._runtime.dep("connections"), trust_env=False))
        stack.push_async_callback(pool.aclose)
        pooled = {name: await pool.connect(agent.url) for name, agent in theirs.items()}
        unwalled = Side(planner, theirs, pooled)

        for side in (walled, unwalled):
            for name, agent in side.agents.items():
                await side.clients[name].call({"warm": "up"})
                agent.seconds = USUAL[name]
        yield Demo(walled, unwalled, pool)
