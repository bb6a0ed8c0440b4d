"""Idempotency keys and serialised writes."""

import asyncio
import gc
import threading
import weakref
from functools import partial

import pytest

import seawall
from tests.engine.helpers import Backend, assert_quiet, clock, hang, ok, start, until, wall_with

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


async def test_arguments_that_differ_only_in_form_are_other_arguments():
    keyed = wall_with()["d"].options(key="k")
    await keyed.call(Backend(), "a b")
    with pytest.raises(seawall.KeyConflict):
        await keyed.call(Backend(), "a  b")


async def test_a_duplicate_waits_no_longer_than_its_own_budget():
    wall, backend = wall_with(), Backend(seconds=9)
    keyed = wall["d"].options(key="k")
    (first,) = await start(keyed.call(backend))
    with wall.budget(seconds=1), pytest.raises(seawall.DeadlineExceeded):
        await keyed.call(backend)
    assert (first.done(), await first, backend.calls) == (False, "ok", 1)


async def test_the_duplicates_that_wait_are_bounded_and_one_that_leaves_makes_room(monkeypatch):
    monkeypatch.setattr("seawall._engine.keys.MAX_SHARERS", 2)
    keyed, backend = wall_with()["d"].options(key="k"), Backend(seconds=1)
    *_, leaves, over = await start(*(keyed.attempt(backend) for _ in range(4)))
    assert over.result().status == "timeout"
    leaves.cancel()
    await asyncio.wait([leaves])
    assert ((await keyed.attempt(backend)).ok, backend.calls) == (True, 1)


@pytest.mark.parametrize(("seconds", "second"), [(None, "failed"), (0.5, "ok")])
async def test_a_duplicate_shares_the_first_calls_failure_but_not_its_short_budget(seconds, second):
    wall, backend = wall_with(idempotent=True), Backend(*[] if seconds else [ValueError], seconds=1)
    keyed = wall["d"].options(key="k")

    async def first():
        with wall.budget(seconds=seconds):
            await keyed.attempt(backend)

    await start(first())
    assert (await keyed.attempt(backend)).status == second


async def test_a_call_that_asked_for_input_may_be_made_again_with_its_key():
    interrupt = type("GraphBubbleUp", (Exception,), {"__module__": "langgraph.errors"})
    keyed, backend = wall_with()["d"].options(key="k"), Backend(interrupt)
    with pytest.raises(interrupt):
        await keyed.call(backend)
    assert await keyed.call(backend) == "ok"


async def test_a_duplicate_gets_the_same_words_from_an_error_that_cannot_be_copied():
    class Declined(Exception):
        def __init__(self, card):
            super().__init__(f"card {card} was declined")

    keyed, backend = wall_with()["d"].options(key="k"), Backend(Declined(7))
    errors = [str((await keyed.attempt(backend)).error) for _ in range(2)]
    assert errors == ["card 7 was declined"] * 2


async def test_a_stream_is_neither_shared_nor_run_again():
    keyed, runs = wall_with()["d"].options(key="k"), []

    async def items():
        runs.append(1)
        yield "item"

    assert [item async for item in keyed.stream(items)] == ["item"]
    with pytest.raises(seawall.SeawallError, match="was a stream"):
        await anext(keyed.stream(items))
    assert runs == [1]


@pytest.mark.parametrize("option", [{"key": "k"}, {"resource": "r"}])
async def test_a_name_that_an_outer_call_uses_on_another_dependency_is_another_name(option):
    wall, backend = wall_with(), Backend(seconds=1)
    inner = wall["d"].options(**option)
    await start(inner.call(backend))
    await wall["other"].options(**option).call(inner.call, backend)
    assert backend.peak == 1


@pytest.mark.parametrize(("seconds", "waited"), [(None, 5), (2, 1.8)])
async def test_the_wait_for_a_resource_ends_with_the_timeout_or_the_budget(seconds, waited):
    wall, events, began = wall_with(timeout=5), [], clock()
    wall.listen(lambda event: events.append(event.status))
    same = wall["d"].options(resource="r")
    await start(same.options(timeout=99).call(hang))
    with wall.budget(seconds=seconds):
        out = await same.attempt(ok)
    assert (out.status, out.executed, clock() - began) == ("busy", "no", pytest.approx(waited))
    assert (wall.status()["d"].outcomes["busy"], "busy" in events) == (1, True)


async def test_a_line_for_a_resource_that_never_empties_keeps_its_places():
    same, backend = wall_with(queue=1)["d"].options(resource="r"), Backend(seconds=1)
    running = await start(same.call(backend))
    for _ in range(4):
        waiting = await start(same.call(backend))
        assert (await same.attempt(ok)).status == "busy"
        await running[0]
        running = waiting
    assert await running[0] == "ok"
