import asyncio

import pytest

import seawall
from tests.engine.helpers import Backend, assert_quiet, clock, fail, hang, ok, start, wall_with

pytestmark = pytest.mark.virtual


def state(wall):
    return wall.status()["d"].breaker


async def trip(wall, times=5):
    for _ in range(times):
        await wall["d"].attempt(fail)


async def test_failures_in_a_row_open_it():
    wall, backend = wall_with(), Backend()
    await trip(wall, 4)
    assert state(wall) == "closed"
    await trip(wall, 1)
    with pytest.raises(seawall.CircuitOpen) as refused:
        await wall["d"].call(backend)
    assert (backend.calls, refused.value.outcome.retry_after_ms) == (0, 30_000)


@pytest.mark.parametrize("rate", [0.2, 2_000])
async def test_the_failure_rate_trips_it_at_any_call_rate(rate):
    wall, backend = wall_with(), Backend(*[None, ConnectionError] * 50)
    for _ in range(22):
        await wall["d"].attempt(backend)
        await asyncio.sleep(1 / rate)
    assert (state(wall), backend.calls) == ("open", 20)


async def test_scattered_failures_leave_it_closed():
    wall, backend = wall_with(), Backend(*[None, None, ConnectionError] * 50)
    for _ in range(150):
        await wall["d"].attempt(backend)
    assert backend.calls == 150


@pytest.mark.parametrize(("breaker", "expected"), [({"slow_after": 2}, "open"), ({}, "closed")])
async def test_slow_calls_trip_it_only_when_asked(breaker, expected):
    wall = wall_with(breaker=breaker)
    for _ in range(20):
        await wall["d"].call(asyncio.sleep, 3)
    assert state(wall) == expected


@pytest.mark.parametrize(("script", "after"), [((), "closed"), ((ValueError,), "open")])
async def test_half_open_admits_one_probe(script, after):
    wall, backend = wall_with(), Backend(*script, seconds=1)
    await trip(wall)
    await asyncio.sleep(30)
    tasks = await start(*(wall["d"].attempt(backend) for _ in range(10)))
    assert (state(wall), backend.calls) == ("half_open", 1)
    outcomes = await asyncio.gather(*tasks)
    assert {out.status for out in outcomes[1:]} == {"circuit_open"}
    assert state(wall) == after


async def test_a_cancelled_probe_makes_way_for_another():
    wall = wall_with()
    await trip(wall)
    await asyncio.sleep(30)
    (probe,) = await start(wall["d"].call(hang))
    probe.cancel()
    await asyncio.wait([probe])
    assert await wall["d"].call(ok) == "ok"
    assert state(wall) == "closed"


async def test_opening_refuses_the_waiters_at_once():
    wall = wall_with(slots=1, wait=60, breaker={"failures": 1})
    backend, before = Backend(ConnectionError, seconds=1), clock()
    outcomes = await asyncio.gather(*(wall["d"].attempt(backend) for _ in range(5)))
    assert [out.status for out in outcomes] == ["failed"] + ["circuit_open"] * 4
    assert (clock() - before, backend.calls) == (1, 1)
    assert_quiet(wall)


async def test_results_from_before_a_change_do_not_change_it_again():
    wall = wall_with(breaker={"failures": 1, "cooldown": 10})
    old_success, old_failure = await start(
        wall["d"].attempt(asyncio.sleep, 5), wall["d"].attempt(Backend(ValueError, seconds=20))
    )
    await trip(wall, 1)
    await old_success
    assert state(wall) == "open"
    await asyncio.sleep(6)
    await wall["d"].call(ok)
    await old_failure
    assert state(wall) == "closed"


@pytest.mark.parametrize("error", [seawall.Permanent, KeyError])
async def test_callers_faults_and_ignored_types_do_not_count(error):
    wall = wall_with(errors={"ignore": ["LookupError"]})
    for _ in range(30):
        with pytest.raises(error):
            await wall["d"].call(fail, error)
    assert state(wall) == "closed"


async def test_unsent_calls_are_counted_apart():
    wall = wall_with()
    await trip(wall, 4)
    for _ in range(4):
        await wall["d"].attempt(fail, ConnectionRefusedError)
    assert state(wall) == "closed"
    await wall["d"].attempt(fail, ConnectionRefusedError)
    assert state(wall) == "open"


@pytest.mark.parametrize(("budget", "expected"), [(1.5, "closed"), (3, "open")])
async def test_a_budget_cut_counts_only_past_twice_the_p95(budget, expected):
    wall = wall_with()
    for _ in range(10):
        await wall["d"].call(asyncio.sleep, 1)
    for _ in range(5):
        with wall.budget(seconds=budget):
            assert (await wall["d"].attempt(hang)).status == "timeout"
    assert state(wall) == expected


async def test_it_can_be_turned_off():
    wall = wall_with(breaker=False)
    await trip(wall, 50)
    assert await wall["d"].call(ok) == "ok"


async def test_a_reload_keeps_it_open():
    wall = wall_with()
    await trip(wall)
    wall.reload({"dependency": {"d": {"slots": 3}}})
    assert state(wall) == "open"
