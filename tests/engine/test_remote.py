"""What every remote front gets from `RemoteAttempt`, here with no transport under it."""

import asyncio

import pytest

from seawall._engine.api import RemoteAttempt, current_attempt
from seawall._policy.faults import Failure, Fault
from seawall._policy.limits.limit import LOW, NORMAL
from tests.engine.helpers import assert_quiet, clock, fail, hang, ok, start, wall_with
from tests.engine.test_rates import call

pytestmark = pytest.mark.virtual


@pytest.mark.parametrize(
    ("steps", "budget", "cut_after", "breaker"),
    [
        pytest.param([1, "?a", 30, "a"], None, 40, "open", id="the timeout stops meanwhile"),
        pytest.param(["?a", 30, "a", 1, "?b", 5, "b"], None, 45, "open", id="each time"),
        pytest.param([1, "?a"], None, 101, "closed", id="the caller never answers"),
        pytest.param(["?a", 30, "a", "?b"], None, 100, "closed", id="all pauses share one limit"),
        pytest.param(
            ["?a", 9, "?b", 9, "a", 20, "b"], None, 48, "open", id="until the last answer"
        ),
        pytest.param([1, "a"], None, 10, "open", id="an answer to nothing"),
        pytest.param(["?a"], 20, 19.7, "closed", id="the budget runs on"),
    ],
)
async def test_the_time_that_a_caller_takes_to_answer_the_peer(steps, budget, cut_after, breaker):
    """A number sleeps, "?a" asks the question "a", and "a" answers it."""
    wall, began = wall_with(timeout=10, input_timeout=100, breaker={"failures": 1}), clock()

    async def converse():
        remote = RemoteAttempt(current_attempt())
        for step in steps:
            if isinstance(step, int):
                await asyncio.sleep(step)
            else:
                (remote.asked if "?" in step else remote.answered)(step[-1])
        await hang()

    with wall.budget(seconds=budget):
        out = await wall["d"].attempt(converse)
    assert (out.status, clock() - began) == ("timeout", pytest.approx(cut_after))
    assert wall.status()["d"].breaker == breaker


async def test_in_observe_mode_an_answer_starts_no_deadline():
    async def converse():
        remote = RemoteAttempt(current_attempt())
        remote.asked("a")
        remote.answered("a")
        await asyncio.sleep(5)

    assert (await wall_with(mode="observe", timeout=1)["d"].attempt(converse)).ok


@pytest.mark.parametrize(
    ("mode", "budget", "ending"),
    [
        ("enforce", None, ("timeout", "no", 3)),
        ("enforce", 1, ("timeout", "no", 1)),
        ("observe", None, ("ok", "yes", 1)),
    ],
)
async def test_a_handshake_that_takes_all_the_time_has_run_nothing(mode, budget, ending):
    wall = wall_with(mode=mode, timeout=2)

    async def send():
        async with RemoteAttempt(current_attempt()).before_sending("no handshake"):
            await asyncio.sleep(9)

    with wall.budget(seconds=budget):
        out = await wall["d"].attempt(send)
    assert (out.status, out.executed, out.attempts) == ending
    assert budget is None or wall.status()["d"].peers[0].failure_rate == 0


@pytest.mark.parametrize(
    ("confirm", "grace", "held_for", "warned"),
    [
        pytest.param(lambda: asyncio.sleep(2), None, 2, False, id="confirmed"),
        pytest.param(hang, None, 5, True, id="never confirmed"),
        pytest.param(lambda: fail(Failure(Fault.TRANSIENT)), None, 0, True, id="refused"),
        pytest.param(hang, 3, 3, False, id="the protocol has no confirmation"),
    ],
)
async def test_a_cancel_holds_the_slot_and_is_logged_if_unconfirmed(
    confirm, grace, held_for, warned
):
    wall, events = wall_with(slots=1, wait=60, cancel_grace=5), []
    wall.listen(lambda event: events.append(event.state))

    async def gives_up():
        RemoteAttempt(current_attempt()).cancel(confirm(), grace=grace)

    async def now():
        return clock()

    began = clock()
    await wall["d"].call(gives_up)
    assert await wall["d"].call(now) - began == pytest.approx(held_for)
    await wall.aclose()
    assert ("unconfirmed" in events) is warned
    assert_quiet(wall)


async def test_with_no_grace_the_peer_is_still_asked_to_stop_before_the_wall_closes():
    wall, asked = wall_with(cancel_grace=0.01), []

    async def confirm():
        await asyncio.sleep(0.5)
        asked.append(wall.status()["d"].in_flight)

    async def gives_up():
        RemoteAttempt(current_attempt()).cancel(confirm())

    await wall["d"].call(gives_up)
    await wall.aclose()
    assert asked == [0]


async def fails_and_cancels():
    await asyncio.sleep(1)
    RemoteAttempt(current_attempt()).cancel(asyncio.sleep(2))
    raise ConnectionError


async def test_work_that_is_still_being_cancelled_keeps_its_resource_and_shows_as_abandoned():
    wall, began = wall_with(timeout=9), clock()
    same = wall["d"].options(resource="r")
    await same.attempt(fails_and_cancels)
    assert wall.status()["d"].abandoned == 1
    assert (await same.call(ok), clock() - began) == ("ok", 3)
    assert_quiet(wall)


async def test_waiters_hear_of_an_open_breaker_before_the_slot_is_free():
    wall, began = wall_with(slots=1, wait=60, breaker={"failures": 1}), clock()
    await start(wall["d"].attempt(fails_and_cancels))
    assert ((await wall["d"].attempt(ok)).status, clock() - began) == ("circuit_open", 1)


@pytest.mark.parametrize(("usual", "breaker"), [(1, "open"), (4, "closed")])
async def test_a_budget_that_ran_out_at_the_peer_counts_only_if_that_was_slow(usual, breaker):
    wall = wall_with(breaker={"failures": 1}, adaptive=False)
    await asyncio.gather(*(wall["d"].call(asyncio.sleep, usual) for _ in range(40)))

    async def send():
        await asyncio.sleep(5)
        raise RemoteAttempt(current_attempt()).failed(Failure(Fault.CUT, value="so far"))

    with wall.budget(seconds=6):
        out = await wall["d"].attempt(send)
    assert (out.status, out.value, wall.status()["d"].breaker) == ("timeout", "so far", breaker)


@pytest.mark.parametrize(
    ("tenant", "asked", "sent"), [("a", None, None), ("a", "normal", NORMAL), ("batch", None, LOW)]
)
async def test_the_peer_is_sent_any_priority_that_the_caller_or_its_tenant_has(tenant, asked, sent):
    async def priority():
        return RemoteAttempt(current_attempt()).budget()[-1]

    wall = wall_with(tenant={"batch": {"priority": "low"}})
    assert (await call(wall, priority, tenant, asked)).value == sent
