"""Idempotency keys and serialised writes."""

import asyncio
import gc
import threading
import weakref
from functools import partial

import pytest

import seawall
from tests.engine.helpers import Backend, assert_quiet, hang, ok, start, until, wall_with

pytestmark = pytest.mark.virtual


async def test_calls_with_one_key_run_once_and_share_the_result_for_a_time():
    wall, backend = wall_with(slots=1, queue=0, keys={"keep": 60}), Backend(seconds=1)
    keyed = wall["d"].options(key="order-17")
    assert await asyncio.gather(*(keyed.call(backend, 5) for _ in range(9))) == ["ok"] * 9
    await asyncio.sleep(59)
    await keyed.call(backend, 5)
    assert backend.calls == 1
    await asyncio.sleep(2)
    await keyed.call(backend, 5)
    assert backend.calls == 2


async def test_duplicates_that_queue_together_still_run_once():
    wall, backend = wall_with(slots=2, wait=9), Backend(seconds=1)
    await start(*(wall["d"].call(asyncio.sleep, 1) for _ in range(2)))
    await asyncio.gather(*(wall["d"].options(key="k").call(backend) for _ in range(4)))
    assert backend.calls == 1
    assert_quiet(wall)


async def test_the_same_key_with_other_arguments_is_an_error():
    keyed, backend = wall_with()["d"].options(key="k"), Backend()
    await keyed.call(backend, {"amount": 5})
    with pytest.raises(seawall.KeyConflict):
        await keyed.call(backend, {"amount": 6})
    assert backend.calls == 1


async def test_a_refused_call_leaves_no_state():
    wall = wall_with(slots=1, queue=0)
    (holder,) = await start(wall["d"].call(asyncio.sleep, 1))
    assert (await wall["d"].options(key="k").attempt(Backend(), 1)).status == "busy"
    await holder
    assert (await wall["d"].options(key="k").attempt(Backend(), 2)).ok


@pytest.mark.parametrize(("idempotent", "calls"), [(False, 1), (True, 2)])
async def test_a_cancelled_first_call_is_run_again_only_if_that_is_safe(idempotent, calls):
    keyed, backend = wall_with(idempotent=idempotent)["d"].options(key="k"), Backend(seconds=1)
    first, second = await start(keyed.attempt(backend), keyed.attempt(backend))
    first.cancel()
    out = await second
    assert (backend.calls, out.executed) == (calls, "yes" if idempotent else "unknown")


async def test_a_write_of_unknown_fate_is_not_run_again():
    keyed, backend = wall_with(timeout=1)["d"].options(key="k"), Backend(seconds=9)
    assert [(await keyed.attempt(backend)).status for _ in range(2)] == ["timeout"] * 2
    assert backend.calls == 1


async def test_a_write_that_the_fallback_made_is_not_made_again():
    primary, stand_in = Backend(), Backend()
    wall = wall_with(slots=1, queue=0, fallback=stand_in)
    (holder,) = await start(wall["d"].call(asyncio.sleep, 1))
    await wall["d"].options(key="k").call(primary)
    await holder
    assert (await wall["d"].options(key="k").attempt(primary)).fallback
    assert (primary.calls, stand_in.calls) == (0, 1)


async def test_a_remembered_failure_does_not_keep_the_arguments_alive():
    class Order:
        def __repr__(self):
            return "order 17"

    keyed, backend, order = wall_with()["d"].options(key="k"), Backend(), Order()
    backend.script, gone = [ValueError], weakref.ref(order)
    await keyed.attempt(backend, order)
    del order
    gc.collect()
    assert gone() is None
    with pytest.raises(ValueError, match=r"^$"):
        await keyed.call(backend, Order())
    assert backend.calls == 1


async def test_tenants_do_not_share_results():
    wall, backend = wall_with(), Backend()
    for tenant in "ab":
        with wall.tenant(tenant):
            await wall["d"].options(key="k").call(backend)
    assert backend.calls == 2


async def test_two_wrappers_with_one_key_and_resource_do_not_wait_for_each_other():
    both = wall_with()["d"].options(key="k", resource="r")
    assert await both.call(both.call, ok) == "ok"


async def test_writes_to_one_resource_run_in_order_of_arrival():
    wall, log = wall_with(), []

    async def write(name, seconds):
        await asyncio.sleep(seconds)
        log.append(name)

    calls = [("r", "a", 3), ("r", "b", 2), ("r", "gone", 2), ("r", "c", 1), ("s", "other", 1)]
    tasks = await start(*(wall["d"].options(resource=r).call(write, *rest) for r, *rest in calls))
    tasks[2].cancel()
    await asyncio.wait(tasks)
    assert log == ["other", "a", "b", "c"]


async def test_the_line_for_a_resource_is_bounded():
    same = wall_with(queue=2)["d"].options(resource="r")
    await start(*(same.call(hang) for _ in range(3)))
    assert (await same.attempt(ok)).status == "busy"


async def test_a_timed_out_thread_still_holds_its_resource():
    wall, gate = wall_with(timeout=0.05), threading.Event()
    same = wall["d"].options(resource="r")
    assert (await same.attempt(gate.wait)).status == "timeout"
    assert (await same.attempt(ok)).status == "busy"
    gate.set()
    await until(lambda: not wall.status()["d"].in_flight)
    assert await same.options(timeout=9).call(ok) == "ok"


async def test_a_write_stays_single_in_observe_mode():
    keyed, backend = wall_with(mode="observe")["d"].options(key="k"), Backend(seconds=1)
    await asyncio.gather(keyed.call(backend), keyed.call(backend))
    assert backend.calls == 1


async def test_the_arguments_of_a_partial_are_compared():
    keyed, backend = wall_with()["d"].options(key="k"), Backend()
    await keyed.call(partial(backend, 5))
    await keyed.call(backend, 5)
    with pytest.raises(seawall.KeyConflict):
        await keyed.call(partial(backend, 6))
