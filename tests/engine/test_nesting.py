import asyncio

import pytest

import seawall
from seawall import Seawall
from tests.engine.helpers import Backend, assert_quiet, fail, hang, ok, start, wall_with

pytestmark = pytest.mark.virtual


async def test_a_running_call_lends_its_slot_to_one_nested_call_at_a_time():
    wall, backend = wall_with(slots=1, wait=60), Backend(seconds=1)

    async def outer():
        return await asyncio.gather(*(wall["d"].call(backend) for _ in range(4)))

    assert await wall["d"].call(outer) == ["ok"] * 4
    assert backend.peak == 1
    assert_quiet(wall)


async def test_the_loan_passes_through_another_dependency():
    wall = wall_with(slots=1, queue=0)
    assert await wall["d"].call(wall["other"].call, wall["d"].call, ok) == "ok"


async def test_a_borrower_that_outlives_its_lender_keeps_the_slot():
    wall = wall_with(slots=1, queue=0)

    async def outer():
        return await start(wall["d"].call(asyncio.sleep, 5))

    (inner,) = await wall["d"].call(outer)
    assert (await wall["d"].attempt(ok)).status == "busy"
    await inner
    assert_quiet(wall)


@pytest.mark.parametrize(("fn", "status"), [(ok, "ok"), (fail, "failed"), (hang, "timeout")])
async def test_two_wrappers_count_once(fn, status):
    wall = wall_with(slots=1, timeout=1, delegation=True)
    twice = wall.guard("d")(wall.guard("d")(fn))
    for _ in range(4):
        with wall.budget(depth=1, fanout=1):
            assert (await wall["d"].attempt(twice)).status == status
    snapshot = wall.status()["d"]
    assert (snapshot.outcomes[status], snapshot.breaker) == (4, "closed")
    await wall["d"].attempt(twice)
    assert wall.status()["d"].breaker == ("closed" if status == "ok" else "open")


async def test_a_wrapped_probe_closes_the_breaker():
    wall = wall_with(breaker={"failures": 1})
    await wall["d"].attempt(fail)
    await asyncio.sleep(30)
    assert await wall["d"].call(wall.guard("d")(ok)) == "ok"
    assert wall.status()["d"].breaker == "closed"


async def test_a_nested_failure_is_blamed_on_the_inner_dependency_alone():
    wall = Seawall()
    for _ in range(20):
        out = await wall["outer"].attempt(wall["inner"].call, fail)
    assert isinstance(out.error, seawall.CircuitOpen)
    assert out.executed == "unknown"
    assert (wall.status()["outer"].breaker, wall.status()["inner"].breaker) == ("closed", "open")


async def test_an_inner_not_executed_does_not_repeat_the_outer_write():
    wall, writes = Seawall({"dependency": {"inner": {"retry": False}}}), []

    async def write_then_call():
        writes.append(1)
        await wall["inner"].call(fail, seawall.Transient(executed="no"))

    out = await wall["outer"].attempt(write_then_call)
    assert (len(writes), out.executed) == (1, "unknown")
