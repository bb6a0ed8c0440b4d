"""How long a call without a slot waits, how it is refused, and what observe mode makes of it."""

import asyncio

import pytest

import seawall
from seawall._engine.api import Call, Dependency, Options, Plugin, run_call
from seawall._policy.faults import Failure, Fault
from tests.engine.helpers import Backend, assert_quiet, clock, fail, hang, ok, start, wall_with
from tests.engine.test_rates import call

pytestmark = pytest.mark.virtual

A, B = PEERS = ["http://a.test", "http://b.test"]


def on_peer(wall, url):
    return Dependency(wall._runtime.dep("d"), Options(peer=url))


async def failure_of(wall, **options):
    """As a front sees it, which passes on more than an `Outcome` has."""
    made = Call(wall._runtime.dep("d"), Options(**options), ok, (), {})
    await run_call(made)
    return made.failure


async def timed(awaitable):
    began = clock()
    return (await awaitable).status, round(clock() - began, 2)


@pytest.mark.parametrize(("usual", "waited"), [(2, 7.7), (8, 4.85)])
async def test_a_held_call_waits_while_it_could_still_finish_or_for_half_its_time(usual, waited):
    wall = wall_with(per_tenant={"slots": 1, "queue": 1})
    await call(wall, Backend(seconds=usual))
    await start(call(wall, hang, "acme"))
    assert await timed(call(wall, tenant="acme", seconds=10)) == ("busy", waited)


@pytest.mark.parametrize(
    ("settings", "ending"),
    [({"rate": "1/s"}, ("throttled", 0)), ({"per_tenant": {"rate": "1/s"}}, ("ok", 1))],
)
async def test_only_calls_under_the_same_rate_count_as_ahead(settings, ending):
    wall = wall_with(**settings)
    await start(call(wall, tenant="b"), *(call(wall, tenant=f"t{n // 2}") for n in range(18)))
    status, waited = await timed(call(wall, tenant="b", seconds=4))
    assert (status, round(waited)) == ending


async def test_a_tenants_own_waiters_count_as_ahead_of_it():
    wall = wall_with(per_tenant={"rate": "1/s"})
    await start(*(call(wall, tenant="a") for _ in range(9)))
    assert await timed(call(wall, tenant="a", seconds=4)) == ("throttled", 0)


async def test_calls_that_a_limit_holds_leave_the_queue_to_the_others():
    wall = wall_with(slots=1, queue=1, wait=5, per_tenant={"slots": 1, "queue": 3})
    await start(*(call(wall, Backend(seconds=1), "acme") for _ in range(4)))
    assert (await call(wall, tenant="bolt")).ok


async def test_a_call_that_came_for_a_slot_waits_on_if_the_rate_then_holds_it():
    wall = wall_with(slots=1, wait=2, rate="2/10s")
    outcomes = await asyncio.gather(*(call(wall, Backend(seconds=1)) for _ in range(3)))
    assert [out.status for out in outcomes] == ["ok"] * 3


@pytest.mark.parametrize(("rest", "status"), [(5, "ok"), (50, "throttled")])
async def test_under_a_rate_a_waiter_sits_out_a_rest_that_begins_if_it_has_the_time(rest, status):
    wall = wall_with(slots=1, wait=2, rate="100/s", retry=False)
    await start(call(wall, Backend(seawall.RateLimited(retry_after=rest), seconds=1)))
    ending, waited = await timed(call(wall, seconds=20))
    assert (ending, round(waited)) == (status, 6 if status == "ok" else 1)


@pytest.mark.parametrize("leaves_by", ["budget", "cancel", "hanging up at once"])
async def test_a_call_that_is_lost_in_the_queue_turns_it_to_the_newest(leaves_by):
    wall, order = wall_with(slots=1, wait=60), []

    async def waiter(number):
        with wall.budget(seconds=5):
            await wall["d"].call(ok)
        order.append(number)

    await call(wall, Backend(seconds=1))
    await start(call(wall, Backend(seconds=4)))
    (lost,) = await start(call(wall, seconds=3 if leaves_by == "budget" else None))
    await asyncio.sleep(0.9 if leaves_by == "hanging up at once" else 3)
    lost.cancel()
    await asyncio.gather(*map(waiter, range(3)))
    assert order == ([0, 1, 2] if leaves_by == "hanging up at once" else [2, 1, 0])


async def test_the_time_to_come_back_follows_a_lasting_change_and_not_one_odd_call():
    async def told_after(*holds):
        wall = wall_with(slots=1, queue=0)
        for seconds in holds:
            await call(wall, Backend(seconds=seconds))
        await start(call(wall, hang))
        return (await call(wall)).retry_after_ms / 1000

    assert await told_after(1, 1, 11) < 5 < 10 < await told_after(1, *[11] * 20)


@pytest.mark.parametrize("queue", [0, 1], ids=["at once", "after a wait"])
@pytest.mark.parametrize(
    ("priority", "why", "low_only"),
    [("low", "full", True), ("normal", "full", False), ("low", "open", False)],
)
async def test_a_refusal_says_when_it_is_only_for_low_priority(priority, why, low_only, queue):
    wall = wall_with(slots=1, queue=queue, breaker={"failures": 1})
    await (start(call(wall, hang)) if why == "full" else call(wall, fail))
    with wall.priority(priority):
        assert (await failure_of(wall)).low_only is low_only


async def test_a_tenant_that_loses_its_place_or_has_no_room_for_a_key_is_told_it_is_the_only_one():
    wall = wall_with(slots=1, queue=2, wait=9, keys={"max": 2})
    with wall.tenant("loud"):
        await wall["d"].options(key="first").call(ok)
        assert (await failure_of(wall, key="second")).tenant_only
        *_, last = await start(call(wall, hang), call(wall), failure_of(wall))
    await start(call(wall, tenant="quiet"))
    assert last.result().tenant_only


async def test_a_reload_changes_how_many_may_wait():
    wall = wall_with(slots=1, queue=0)
    await start(call(wall, Backend(seconds=1)))
    wall.reload({"dependency": {"d": {"slots": 1, "queue": 1, "wait": 5}}})
    assert (await call(wall)).ok


@pytest.mark.parametrize(("priority", "then"), [("low", "ok"), ("normal", "throttled")])
async def test_a_peer_that_sheds_low_priority_rests_only_if_it_refused_another(priority, then):
    wall, shed = wall_with(retry=False), Failure(Fault.THROTTLED, retry_after=9)
    shed.low_only = True
    await call(wall, Backend(shed), priority=priority)
    assert (await call(wall)).status == then


async def test_listeners_hear_of_a_probe_when_it_begins():
    wall, states = wall_with(breaker={"failures": 1, "cooldown": 1}), []
    await call(wall, fail)
    await asyncio.sleep(2)
    wall.listen(lambda event: states.append(event.state))
    await start(call(wall, hang))
    assert states == ["half_open"]


async def test_time_at_a_gate_is_not_part_of_the_timeout():
    class Slow(Plugin):
        async def before_attempt(self, attempt):
            await asyncio.sleep(attempt.remaining)

    wall, began = wall_with(timeout=2), clock()
    wall._runtime.dep("d").plug(Slow(), True)
    assert ((await call(wall, Backend(seconds=1))).ok, clock() - began) == (True, 3)


async def test_work_whose_peer_has_been_removed_goes_to_no_other():
    wall = wall_with(peers=PEERS)
    wall["d"].remove_peer(A)
    out = await on_peer(wall, A).attempt(ok)
    assert (out.status, out.executed) == ("failed", "no")


@pytest.mark.parametrize(
    ("queue", "wait", "refused"),
    [(0, 60, 5), (3, 60, 2), (9, 60, 0), (9, 0.1, 5)],
)
async def test_observe_mode_counts_the_calls_that_would_find_no_place_or_wait_too_long(
    queue, wait, refused
):
    wall = wall_with(mode="observe", peers=PEERS, slots=2, queue=queue, wait=wait)
    await call(wall, Backend(seconds=1))
    await start(*(call(wall, hang) for _ in range(9)))
    status = wall.status()["d"]
    assert status.observed.get("busy", 0) == refused
    assert sorted(peer.in_flight for peer in status.peers) == [4, 5]


async def test_observe_mode_sends_work_to_its_owner_though_that_is_full():
    wall = wall_with(mode="observe", peers=PEERS, slots=1)
    calls = (on_peer(wall, B).attempt(asyncio.sleep, 1) for _ in range(3))
    assert [out.peer for out in await asyncio.gather(*calls)] == [B] * 3
    assert_quiet(wall)


async def test_observe_mode_runs_a_keyed_call_that_has_no_time_left():
    wall = wall_with(mode="observe")
    with wall.budget(seconds=1):
        await asyncio.sleep(2)
        assert await wall["d"].options(key="k").call(ok) == "ok"
