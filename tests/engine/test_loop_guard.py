"""A call that a model keeps repeating is held, and only that call."""

import asyncio

import pytest

import seawall
from seawall._engine.handle import Dependency
from seawall._engine.options import Options
from tests.engine.helpers import fail, hang, ok, start, wall_with

pytestmark = pytest.mark.virtual

GUARD = {"failures": 3, "hold": 20}


async def from_model(wall, fn, *args):
    options = Options(from_model=True, skill="tool", input="the same")
    return (await Dependency(wall._runtime.dep("d"), options).attempt(fn, *args)).status


@pytest.mark.parametrize("nested", [False, True])
async def test_failures_in_a_row_are_held_and_announced_once(nested):
    wall, events = wall_with(loop_guard=GUARD, breaker=False), []
    wall.listen(lambda event: event.kind == "loop" and events.append(event.state))

    async def crash():
        await asyncio.sleep(1)
        await (wall["other"].call(fail, ValueError) if nested else fail(ValueError))

    assert [await from_model(wall, crash), events] == ["failed", []]
    together = await start(*(from_model(wall, crash) for _ in range(3)))
    assert await asyncio.gather(*together) == ["failed"] * 3
    assert (await from_model(wall, ok), events) == ("quarantined", ["held"])


@pytest.mark.parametrize("nested", [False, True])
async def test_a_success_starts_the_count_again(nested):
    wall = wall_with(loop_guard=GUARD, breaker=False)
    works = (wall["d"].call, ok) if nested else (ok,)
    for _ in range(4):
        assert await from_model(wall, fail, ValueError) == "failed"
        assert await from_model(wall, *works) == "ok"


async def test_failures_far_apart_are_no_loop():
    wall = wall_with(loop_guard=GUARD, breaker=False)
    for _ in range(3):
        await asyncio.sleep(700)
        assert await from_model(wall, fail, ValueError) == "failed"
    assert await from_model(wall, ok) == "ok"


async def test_a_rate_limit_is_no_fault_of_the_input():
    wall = wall_with(loop_guard=GUARD, retry=False)
    for _ in range(3):
        assert await from_model(wall, fail, seawall.RateLimited(retry_after=1)) == "throttled"
        await asyncio.sleep(2)
    assert await from_model(wall, ok) == "ok"


@pytest.mark.parametrize(("error", "breaker"), [(ValueError, "closed"), (ConnectionError, "open")])
async def test_a_repeated_crash_counts_once_against_the_peer_and_an_outage_each_time(
    error, breaker
):
    wall = wall_with(breaker={"failures": 2})
    for _ in range(2):
        await from_model(wall, fail, error)
    assert wall.status()["d"].breaker == breaker


@pytest.mark.parametrize("work", [(fail, seawall.Permanent), (hang,), (str, "x" * 99)])
async def test_refused_arguments_a_timeout_and_a_bad_result_are_loops_too(work):
    wall = wall_with(loop_guard=GUARD, breaker=False, output={"max_bytes": 9}, isolation="inline")
    for _ in range(3):
        await from_model(wall, *work)
    assert await from_model(wall, ok) == "quarantined"


async def test_a_call_that_no_model_made_is_neither_counted_nor_held():
    wall = wall_with(loop_guard=GUARD, breaker=False, quarantine=True)
    plain = wall["d"].options(skill="tool", input="the same")
    for _ in range(3):
        await plain.attempt(fail, seawall.Permanent)
    for _ in range(3):
        assert await from_model(wall, fail, seawall.Permanent) == "failed"
    assert (await plain.attempt(ok)).ok


async def test_a_cancel_of_what_a_tool_awaits_fails_the_tool_and_not_the_turn():
    future = asyncio.Future()
    future.cancel()
    assert await from_model(wall_with(), asyncio.wait_for, future, None) == "failed"
