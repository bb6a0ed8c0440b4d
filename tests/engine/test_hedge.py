"""A second attempt races the first, only where that is safe and a slot is free."""

import asyncio

import pytest

import seawall
from seawall._engine.api import Dependency, Options
from tests.engine.helpers import Backend, assert_quiet, clock, hang, settle, start, wall_with

pytestmark = pytest.mark.virtual

A, B = "http://127.0.0.1:1", "http://127.0.0.1:2"


def hedging(**settings):
    return wall_with(**{"idempotent": True, "peers": [A, B], "hedge": {"after": 2}} | settings)


def with_options(wall, **options):
    return Dependency(wall._runtime.dep("d"), Options(**options))


@pytest.mark.parametrize(("idempotent", "took"), [(True, 3), (False, 50)])
async def test_a_hedge_races_another_peer_and_the_loser_is_cancelled(idempotent, took):
    wall = wall_with(idempotent=idempotent, peers=[A, B], hedge={"after": 2})
    peers, before = [], clock()

    async def first_is_slow():
        peers.append(seawall.current().peer)
        await asyncio.sleep(50 if len(peers) == 1 else 1)

    await wall["d"].call(first_is_slow)
    assert (clock() - before, len(set(peers))) == (took, 1 + idempotent)
    await asyncio.sleep(0.01)
    assert wall.status()["d"].in_flight == 0


async def test_the_outcome_names_the_peer_that_won_the_race():
    async def peer():
        return await asyncio.sleep(3, seawall.current().peer)

    out = await wall_with(idempotent=True, peers=[A, B], hedge={"after": 2})["d"].attempt(peer)
    assert (out.attempts, out.peer) == (2, out.value)


async def test_hedges_are_paid_from_the_retry_budget():
    wall, backend = wall_with(idempotent=True, hedge={"after": 1}), Backend(seconds=5)
    with wall.budget(retries=2):
        await asyncio.gather(*(wall["d"].call(backend) for _ in range(10)))
    assert (backend.calls, wall.status()["d"].hedges) == (12, 2)


async def test_with_no_delay_given_a_call_is_hedged_once_it_is_slower_than_usual():
    wall, slow = hedging(hedge=True, peers=[A]), Backend(seconds=9)
    await asyncio.gather(*(wall["d"].call(asyncio.sleep, 1) for _ in range(40)))
    await wall["d"].call(slow)
    assert slow.times[1] - slow.times[0] == pytest.approx(1, abs=0.3)


async def test_a_hedge_goes_to_the_other_peer_though_that_is_busier_and_listeners_are_told():
    wall, events = hedging(), []
    await start(*(with_options(wall, peer=B).call(hang) for _ in range(9)))
    wall.listen(lambda event: events.append((event.kind, event.peer, event.tenant)))
    with wall.tenant("acme"):
        await wall["d"].call(asyncio.sleep, 3)
    assert ("hedge", B, "acme") in events


@pytest.mark.parametrize(("slots", "taken"), [(1, 1), (2, 2)], ids=["none", "its own peer's"])
async def test_a_hedge_takes_only_a_free_slot_of_another_peer(slots, taken):
    wall, backend = hedging(slots=slots, wait=60), Backend(seconds=9)
    await start(*(with_options(wall, peer=B).call(asyncio.sleep, 3) for _ in range(taken)))
    await wall["d"].call(backend)
    assert (backend.calls, wall.status()["d"].hedges) == (1, 0)
    assert_quiet(wall)


@pytest.mark.parametrize(
    ("settings", "options", "seconds"),
    [
        pytest.param({}, {}, 1, id="it answers in time"),
        pytest.param({"mode": "observe"}, {}, 9, id="observe mode"),
        pytest.param({"peers": [A]}, {"peer": A}, 9, id="a peer owns the work"),
        pytest.param({}, {"streaming": True}, 9, id="progress reaches the caller"),
    ],
)
async def test_what_is_not_hedged(settings, options, seconds):
    wall, backend = hedging(**settings), Backend(seconds=seconds)
    await with_options(wall, **options).call(backend)
    assert (backend.calls, wall.status()["d"].hedges) == (1, 0)


def test_a_blocking_call_runs_without_a_hedge():
    assert hedging()["d"].call_sync(len, "ab") == 2


async def test_two_wrappers_send_one_hedge():
    wall, backend = hedging(peers=[A]), Backend(seconds=9)
    await wall["d"].call(wall["d"].call, backend)
    assert backend.calls == 2


@pytest.mark.parametrize("seconds", [1, 3], ids=["before the hedge", "after it"])
async def test_a_cancel_stops_each_attempt_and_waits_for_its_clean_up(seconds):
    wall = hedging()

    async def slow_to_stop():
        try:
            await hang()
        finally:
            await asyncio.sleep(1)

    began = clock()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(wall["d"].call(slow_to_stop), seconds)
    assert clock() - began == seconds + 1
    assert_quiet(wall)


async def test_an_attempt_that_is_cancelled_before_it_begins_gives_back_its_slot():
    wall, backend, others = hedging(), Backend(), asyncio.all_tasks()
    caller = asyncio.create_task(wall["d"].call(backend))
    await asyncio.sleep(0)
    for task in asyncio.all_tasks() - others:  # As a loop that shuts down does.
        task.cancel()
    await settle()
    assert (caller.cancelled(), backend.calls) == (True, 0)
    assert_quiet(wall)
