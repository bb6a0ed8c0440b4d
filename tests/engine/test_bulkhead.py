import asyncio
from collections import Counter

import pytest

import seawall
from seawall import Seawall
from tests.engine.helpers import Backend, assert_quiet, clock, hang, ok, settle, start, wall_with

pytestmark = pytest.mark.virtual


async def test_slots_then_queue_then_busy():
    wall, backend = wall_with(slots=2, queue=3, wait=10), Backend(seconds=1)
    tasks = await start(*(wall["d"].attempt(backend) for _ in range(8)))
    assert (wall.status()["d"].in_flight, wall.status()["d"].waiting) == (2, 3)
    outcomes = await asyncio.gather(*tasks)
    assert [out.status for out in outcomes] == ["ok"] * 5 + ["busy"] * 3
    assert outcomes[-1].executed == "no"
    assert (backend.peak, backend.calls) == (2, 5)
    assert_quiet(wall)


async def test_a_hung_dependency_leaves_others_alone():
    wall = Seawall({"defaults": {"slots": 2}})
    await start(*(wall["slow"].attempt(hang) for _ in range(50)))
    before = clock()
    assert await wall["fast"].call(ok) == "ok"
    assert clock() == before


@pytest.mark.parametrize(("budget", "waited"), [(None, 2), (1, 0.9)])
async def test_the_wait_is_bounded_by_wait_and_by_the_deadline(budget, waited):
    wall = wall_with(slots=1, wait=2)
    await start(wall["d"].call(hang))
    before = clock()
    with wall.budget(seconds=budget), pytest.raises(seawall.Busy):
        await wall["d"].call(ok)
    assert clock() - before == pytest.approx(waited)


async def test_queueing_is_not_part_of_the_timeout():
    wall, backend = wall_with(slots=1, wait=5, timeout=1.5), Backend(seconds=1)
    assert await asyncio.gather(*(wall["d"].call(backend) for _ in range(3))) == ["ok"] * 3


@pytest.mark.parametrize("hold", [0.2, 20])
async def test_retry_after_follows_how_long_slots_are_held(hold):
    wall, backend = wall_with(slots=4, queue=0), Backend(seconds=hold)
    await asyncio.gather(*(wall["d"].call(backend) for _ in range(4)))
    await start(*(wall["d"].call(backend) for _ in range(4)))
    await asyncio.sleep(hold / 2)
    out = await wall["d"].attempt(backend)
    assert out.retry_after_ms == pytest.approx(hold * 500, abs=2)


async def test_retry_after_notices_a_backend_that_has_turned_slow():
    wall = wall_with(slots=1, queue=0)
    await wall["d"].call(Backend(seconds=0.04))
    await start(wall["d"].call(hang))
    await asyncio.sleep(8)
    assert (await wall["d"].attempt(ok)).retry_after_ms == pytest.approx(8000, abs=2)


@pytest.mark.parametrize("cancel_first", [True, False])
async def test_a_release_and_a_cancel_in_one_tick_lose_no_slot(cancel_first):
    wall, gate = wall_with(slots=1, wait=10), asyncio.Event()

    async def holder():
        await gate.wait()
        if cancel_first:
            waiter.cancel()

    async def release_then_cancel():
        await wall["d"].call(holder)
        waiter.cancel()

    _, waiter, last = await start(release_then_cancel(), wall["d"].call(ok), wall["d"].call(ok))
    gate.set()
    assert await last == "ok"
    assert waiter.cancelled()
    assert_quiet(wall)


async def test_defaults_never_harm_healthy_traffic():
    wall = Seawall()
    for _ in range(3):
        turn = [wall["tool"].attempt(asyncio.sleep, 2) for _ in range(15)]
        assert all(out.ok for out in await asyncio.gather(*turn))
    agent = Seawall({"dependency": {"agent": {"delegation": True}}})["agent"]
    assert await agent.call(asyncio.sleep, 600, "done") == "done"


async def test_undefined_names_are_bounded():
    wall = Seawall()
    for number in range(1_200):
        assert await wall[f"tool{number}"].call(ok) == "ok"
    assert len(wall.status()) == 1_001
    assert wall.status()["(overflow)"].outcomes["ok"] == 200


async def as_tenant(wall, tenant, fn, *args):
    with wall.tenant(tenant):
        return await wall["d"].attempt(fn, *args)


async def test_a_flooder_cannot_own_the_queue():
    wall, order = wall_with(slots=1, queue=4, wait=60), []

    async def work(who):
        order.append(who)
        await asyncio.sleep(1)

    flood = await start(*(as_tenant(wall, "loud", work, "loud") for _ in range(50)))
    quiet = await start(as_tenant(wall, "a", work, "a"), as_tenant(wall, "b", work, "b"))
    assert all(out.ok for out in await asyncio.gather(*quiet))
    await asyncio.gather(*flood)
    assert order == ["loud", "loud", "a", "b", "loud"]


async def test_runs_are_served_in_turn():
    wall, order = wall_with(slots=1, wait=60), []

    async def work(who):
        order.append(who)
        await asyncio.sleep(1)

    async def run(who, calls):
        with wall.budget(retries=3):
            await asyncio.gather(*(wall["d"].call(work, who) for _ in range(calls)))

    await asyncio.gather(run("big", 5), run("small", 2))
    assert order == ["big", "big", "small", "big", "small", "big", "big"]


async def test_tenant_caps_have_a_default_and_overrides():
    wall = wall_with(per_tenant={"slots": 2}, tenant={"big": {"slots": 4}})
    tenants = ["a", "b", "big"] * 6
    outcomes = await asyncio.gather(*(as_tenant(wall, t, asyncio.sleep, 1) for t in tenants))
    served = Counter(tenant for tenant, out in zip(tenants, outcomes, strict=True) if out.ok)
    assert served == {"a": 2, "b": 2, "big": 4}
    assert_quiet(wall)


async def test_a_refusal_gives_back_the_tenants_slot_and_the_fan_out():
    wall = wall_with(slots=1, wait=0.1, per_tenant={"slots": 1}, delegation=True)
    (holder,) = await start(as_tenant(wall, "other", asyncio.sleep, 5))
    with wall.budget(fanout=1):
        assert (await as_tenant(wall, "acme", ok)).status == "busy"
        await holder
        assert (await as_tenant(wall, "acme", ok)).ok


async def test_idle_tenants_take_no_memory():
    wall = wall_with(per_tenant={"slots": 1})
    for number in range(2_000):
        assert (await as_tenant(wall, f"t{number}", ok)).ok
    assert_quiet(wall)


async def test_reload_resizes_without_dropping_calls():
    wall, backend = wall_with(slots=1, wait=60), Backend(seconds=5)
    tasks = await start(*(wall["d"].call(backend) for _ in range(3)))
    wall.reload({"dependency": {"d": {"slots": 3}}})
    await settle()
    assert backend.running == 3
    with pytest.raises(seawall.ConfigError):
        wall.reload({"dependency": {"d": {"slots": 0}}})
    assert wall.status()["d"].slots == 3
    assert await asyncio.gather(*tasks) == ["ok"] * 3
