"""The adaptive limit and the queue's shedding, against backends with few workers."""

import asyncio
from collections import Counter
from contextlib import nullcontext
from contextvars import Context
from random import Random

import pytest

import seawall
from seawall import Seawall
from seawall._engine.api import Override
from seawall._services.monitoring.dependency_causes import LastMinute, finding_of
from seawall._services.monitoring.snapshot import Recorder
from tests.engine.helpers import assert_quiet, clock, hang, ok, start, wall_with

pytestmark = pytest.mark.virtual


class Workers:
    """Calls take about a second each, and queue for a worker."""

    def __init__(self, count, *, stops=False):
        self.free, self.stops = asyncio.Semaphore(count), stops
        self.slower, self.jobs = 1, set()

    def add(self, count):
        for _ in range(count):
            self.free.release()

    async def work(self, seconds):
        async with self.free:
            await asyncio.sleep(seconds * self.slower)

    async def __call__(self, seconds):
        job = asyncio.create_task(self.work(seconds))
        self.jobs.add(job)
        job.add_done_callback(self.jobs.discard)
        await (job if self.stops else asyncio.shield(job))


async def offer(wall, fn, rate, seconds, budget=5, *, size=1, tenant=None, skill=None, seed=1):
    """Calls at random times. Returns how they ended."""
    rng, ends, endings = Random(seed), clock() + seconds, Counter()

    async def call(work):
        with wall.tenant(tenant) if tenant else nullcontext(), wall.budget(seconds=budget):
            outcome = await wall["d"].options(skill=skill).attempt(fn, work)
        endings[outcome.status.value] += 1

    async with asyncio.TaskGroup() as group:
        while clock() < ends:
            group.create_task(call(size * rng.lognormvariate(-0.08, 0.4)))
            await asyncio.sleep(rng.expovariate(rate))
    return endings


def watched(**settings):
    """A wall, and the states that its limit and breaker have had."""
    wall, states = wall_with(**settings), []
    kinds = ("limit", "breaker")
    wall._runtime.events.listen(lambda event: event.kind in kinds and states.append(event.state))
    return wall, states


def limit(wall):
    return wall.status()["d"].limit


@pytest.mark.parametrize("stops", [True, False])
@pytest.mark.parametrize("load", [1.3, 3])
async def test_an_overloaded_backend_is_kept_busy_with_calls_that_finish(stops, load):
    wall, states = watched()
    endings = await offer(wall, Workers(6, stops=stops), 6 * load, 150)
    assert endings["ok"] > 0.83 * 6 * 150
    assert states == ["cut"]
    assert 3 <= limit(wall) <= 18
    assert_quiet(wall)


async def test_without_the_limit_it_serves_next_to_nothing():
    assert (await offer(wall_with(adaptive=False), Workers(6), 18, 60))["ok"] < 0.25 * 6 * 60


async def test_timeouts_under_overload_do_not_open_the_breaker():
    wall, states = watched(timeout=4)
    await offer(wall, Workers(4), 12, 40, budget=None)
    assert states == ["cut"]
    wall, states = watched(timeout=4, adaptive=False)
    await offer(wall, Workers(4), 12, 40, budget=None)
    assert "open" in states


async def test_callers_who_cancel_with_no_budget_are_served_too():
    wall, backend, served = wall_with(), Workers(6), []

    async def call():
        async with asyncio.timeout(5):
            served.append(await wall["d"].call(backend, 1))

    tasks = []
    for _ in range(1200):
        tasks.append(asyncio.create_task(call()))
        await asyncio.sleep(1 / 12)
    await asyncio.gather(*tasks, return_exceptions=True)
    assert len(served) > 0.8 * 600


async def test_it_follows_a_backend_that_gets_slower_for_good():
    wall, backend = wall_with(), Workers(8)
    await offer(wall, backend, 16, 40, budget=10)
    backend.slower = 3
    await offer(wall, backend, 8, 60, budget=10)
    assert (await offer(wall, backend, 8, 120, budget=10))["ok"] > 0.85 * 8 * 120 / 3


async def test_it_grows_when_capacity_comes_back_and_is_then_lifted():
    (wall, states), backend = watched(), Workers(4)
    await offer(wall, backend, 16, 50)
    backend.add(40)
    await offer(wall, backend, 16, 25)
    assert set(await offer(wall, backend, 16, 70)) == {"ok"}
    assert (states, limit(wall)) == (["cut", "lifted"], 64)


async def test_a_limit_is_forgotten_in_a_quiet_time():
    wall = wall_with()
    await offer(wall, Workers(4), 12, 30)
    await asyncio.sleep(120)
    assert limit(wall) == 64
    tasks = await start(*(wall["d"].call(asyncio.sleep, 1) for _ in range(64)))
    assert wall.status()["d"].in_flight == 64
    await asyncio.gather(*tasks)


async def test_each_peer_gets_a_limit_of_its_own():
    pools = {"http://small/": Workers(4), "http://large/": Workers(16)}
    wall = wall_with(peers=list(pools))

    async def send(work):
        await pools[seawall.current().peer](work)

    endings = await offer(wall, send, 40, 80)
    small, large = (peer.limit for peer in wall._runtime.dep("d").admission.router.peers)
    assert endings["ok"] > 0.78 * 20 * 80
    assert 1.5 * small < large < 64


@pytest.mark.parametrize("healthy_first", [0, 150])
async def test_a_quick_skill_is_served_beside_a_slow_one_on_the_same_workers(healthy_first):
    wall, backend = wall_with(), Workers(8, stops=True)

    def both(load, seconds):
        return asyncio.gather(
            offer(wall, backend, 2 * load, seconds, 6, skill="lookup"),
            offer(wall, backend, 0.4 * load, seconds, 90, size=15, skill="research", seed=2),
        )

    await both(0.5, healthy_first)
    quick, slow = await both(2, 500)
    assert quick["ok"] > 0.4 * quick.total()
    assert slow["ok"] > 0.3 * slow.total()


async def test_a_skill_that_does_not_wait_in_the_backends_queue_is_not_held():
    wall = wall_with(queue=0)

    async def ping(seconds):
        await asyncio.sleep(seconds)

    slow, pings = await asyncio.gather(
        offer(wall, Workers(4), 6, 100, skill="search"),
        offer(wall, ping, 6, 100, 0.3, size=0.02, skill="ping", seed=2),
    )
    assert slow["ok"] > 0.75 * 400
    assert set(pings) == {"ok"}
    assert_quiet(wall)


async def test_a_flood_does_not_take_another_tenants_turn():
    wall, backend = wall_with(), Workers(6)
    both = (offer(wall, backend, rate, 100, tenant=str(rate), seed=rate) for rate in (24, 1))
    _, light = await asyncio.gather(*both)
    assert light["ok"] > 0.75 * light.total()


async def test_callers_with_long_budgets_are_not_starved_by_newer_ones():
    wall, backend = wall_with(), Workers(6, stops=True)
    short, long = await asyncio.gather(
        offer(wall, backend, 10, 100), offer(wall, backend, 2, 100, 60, seed=2)
    )
    assert limit(wall) < 64
    assert long["ok"] > 0.97 * long.total()
    assert short["ok"] > 0.7 * 400


async def test_long_streams_do_not_use_up_the_limit():
    wall = wall_with()

    async def events():
        yield "open"
        await hang()

    async def listen():
        async for _ in wall["d"].stream(events):
            pass

    streams = await start(*(listen() for _ in range(24)))
    assert (await offer(wall, Workers(4), 8, 120))["ok"] > 0.8 * 480
    assert not any(stream.done() for stream in streams)
    for stream in streams:
        stream.cancel()
    await asyncio.wait(streams)


# What is not overload


async def test_a_healthy_backend_that_turns_three_times_slower_loses_nothing():
    (wall, states), backend = watched(), Workers(1000)
    endings = await offer(wall, backend, 10, 30, 20)
    backend.slower = 3
    endings += await offer(wall, backend, 10, 60, 20)
    assert (set(endings), states) == ({"ok"}, [])


async def slowed_down(budget, **settings):
    (wall, states), backend = watched(breaker=False, **settings), Workers(1000)
    await offer(wall, backend, 8, 30, budget)
    backend.slower = 3
    return await offer(wall, backend, 8, 150, budget), states


async def test_nor_does_it_lose_more_if_its_tail_is_then_cut():
    endings, states = await slowed_down(4.5)
    assert endings["timeout"] > 0.1 * endings.total()
    assert (set(endings), states) == ({"ok", "timeout"}, [])


async def test_if_it_then_loses_a_third_of_its_calls_the_limit_is_tried_and_lifted():
    endings, states = await slowed_down(3.6)
    assert states in (["cut", "lifted"], ["cut", "lifted"] * 2)
    assert endings["ok"] > 0.85 * (await slowed_down(3.6, adaptive=False))[0]["ok"]


async def test_a_batch_that_is_content_to_queue_is_left_alone():
    (wall, states), backend = watched(), Workers(4)

    async def worker():
        for _ in range(10):
            await wall["d"].call(backend, 1)

    await asyncio.gather(*(worker() for _ in range(60)))
    assert states == []


async def test_one_tenants_short_budgets_cut_nobodys_limit():
    (wall, states), backend = watched(breaker=False), Workers(1000, stops=True)
    await offer(wall, backend, 8, 20, 30, tenant="patient")
    backend.slower = 3
    patient, hasty = await asyncio.gather(
        offer(wall, backend, 8, 60, 30, tenant="patient"),
        offer(wall, backend, 4, 60, 2.5, tenant="hasty", seed=2),
    )
    assert hasty["timeout"] > 100
    assert (set(patient), states) == ({"ok"}, [])


@pytest.mark.parametrize(("priority", "is_cut"), [("normal", False), ("high", True)])
async def test_a_batch_makes_way_only_for_a_tenant_that_outranks_it(priority, is_cut):
    wall = wall_with(tenant={"chat": {"priority": priority}}, breaker=False)
    backend = Workers(4, stops=True)
    chat, _ = await asyncio.gather(
        offer(wall, backend, 2, 100, tenant="chat"),
        offer(wall, backend, 4, 100, 100, tenant="batch", seed=2),
    )
    assert (chat["ok"] > 0.8 * chat.total()) is is_cut


async def test_a_client_that_hangs_up_on_all_its_calls_is_no_overload():
    wall, states = watched()
    for seconds in (1, 1, 3):
        await asyncio.gather(*(wall["d"].call(asyncio.sleep, seconds) for _ in range(32)))
    tasks = await start(*(wall["d"].call(hang) for _ in range(32)))
    await asyncio.sleep(4)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert states == []


async def test_a_hang_opens_the_breaker_as_soon_as_without_the_limit():
    endings = []
    for adaptive in (True, False):
        wall, states = watched(timeout=5, adaptive=adaptive)
        await offer(wall, Workers(1000), 8, 30, None)
        endings.append(await offer(wall, Workers(0, stops=True), 8, 20, None))
        assert states == ["open"]
    assert endings[0] == endings[1]


async def test_a_hang_during_overload_opens_it_too():
    (wall, states), backend = watched(timeout=5), Workers(6, stops=True)
    await offer(wall, backend, 12, 60, None)
    backend.slower = 1e6
    await offer(wall, backend, 12, 20, None)
    assert states == ["cut", "open"]


# The queue


async def test_a_queue_that_loses_calls_serves_those_who_can_still_finish():
    endings = await offer(wall_with(slots=4, wait=60), Workers(4), 12, 100)
    assert endings["ok"] > 0.9 * 400
    assert endings["timeout"] < 0.05 * 400


async def test_a_queue_that_loses_none_serves_in_order_of_arrival():
    wall, order = wall_with(slots=1, wait=60), []

    async def call(number):
        with wall.budget(seconds=12):
            await wall["d"].call(asyncio.sleep, 1)
        order.append(number)

    await asyncio.gather(*map(call, range(10)))
    assert order == list(range(10))


@pytest.mark.parametrize(("settings", "most"), [({}, 128), ({"queue": 0}, 64), ({"wait": 0}, 64)])
async def test_held_calls_outwait_wait_in_the_places_of_the_slots_withheld(settings, most):
    wall = wall_with(**settings)
    wall._runtime.dep("d").override(Override(limit=4))
    tasks = await start(*(wall["d"].attempt(asyncio.sleep, 1) for _ in range(200)))
    status = wall.status()["d"]
    assert (status.limit, status.in_flight, status.waiting) == (4, 4, most - 4)
    assert sum(outcome.ok for outcome in await asyncio.gather(*tasks)) == most


async def test_ending_a_pin_lets_the_held_calls_go():
    wall = wall_with(slots=8)
    wall._runtime.dep("d").override(Override(limit=2))
    tasks = await start(*(wall["d"].call(asyncio.sleep, 1) for _ in range(8)))
    wall._runtime.dep("d").override(Override())
    assert (limit(wall), wall.status()["d"].in_flight) == (8, 8)
    await asyncio.gather(*tasks)


# Settings, and what is shown


@pytest.mark.parametrize(
    ("defaults", "own", "override", "adapts"),
    [
        ({}, {}, Override(), True),
        ({}, {}, Override(mode="enforce"), True),
        ({}, {"slots": 64}, Override(), False),
        ({"slots": 50}, {}, Override(), False),
        ({"slots": 50}, {"adaptive": True}, Override(), True),
        ({"adaptive": False}, {}, Override(), False),
        ({}, {}, Override(slots=50), False),
        ({}, {"adaptive": True}, Override(slots=50), True),
        ({}, {"cell": {"a": {}}}, Override(), True),
        ({}, {"cell": {"a": {"slots": 50}}}, Override(), False),
        ({}, {"slots": 50, "cell": {"a": {}}}, Override(), False),
        ({}, None, Override(), True),
        ({"slots": 50}, None, Override(), False),
    ],
)
async def test_it_is_on_unless_slots_is_set(defaults, own, override, adapts):
    wall = Seawall({"defaults": defaults, "dependency": {} if own is None else {"d": own}})
    wall._runtime.dep("d").override(override)
    await offer(wall, Workers(4), 12, 10)
    assert (limit(wall) < 50) is adapts


async def test_setting_slots_under_overload_lifts_the_limit():
    wall, states = watched()
    await offer(wall, Workers(4), 12, 15)
    wall._runtime.dep("d").override(Override(slots=30))
    assert (states, limit(wall)) == (["cut", "lifted"], 30)


async def test_observe_mode_reports_a_limit_and_holds_nothing():
    wall, states = watched(mode="observe", breaker=False)
    (traffic,) = await start(offer(wall, Workers(4), 8, 30))
    await asyncio.sleep(29)
    status = wall.status()["d"]
    assert (status.limit < 16, status.in_flight > 64, status.waiting) == (True, True, 0)
    assert (set(await traffic), states) == ({"ok"}, ["cut"])
    await asyncio.sleep(300)
    await wall["d"].call(ok)
    assert states == ["cut", "lifted"]


async def test_the_cause_is_overload_and_not_too_few_slots():
    wall = wall_with()
    recorder = Recorder(wall._runtime)
    await offer(wall, Workers(4), 12, 40)
    finding = finding_of(LastMinute(recorder.take()["dependencies"]["d"]))
    assert finding.cause == "overloaded"
    assert f"held to {limit(wall)} of its 64 slots" in finding.evidence


def test_many_waiters_of_a_closed_event_loop_do_not_exhaust_the_stack():
    wall, loop = wall_with(slots=1, queue=1500, wait=600), asyncio.new_event_loop()

    def holder():
        calls = (wall["d"].attempt(ok) for _ in range(1500))
        tasks.extend(Context().run(loop.run_until_complete, start(*calls)))
        loop.close()

    tasks = []
    wall["d"].call_sync(holder)
    assert_quiet(wall)
    for task in tasks:
        task._log_destroy_pending = False
