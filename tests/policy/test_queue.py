"""Who is ahead of whom in the queue, who loses a place, and who is held at a tenant's cap."""

import math
from random import Random

import pytest

from seawall._policy.limits.fair_queue import FairQueue, Place
from seawall._policy.limits.limit import HIGH, LOW, NORMAL
from seawall._policy.limits.parking import Parking
from tests.engine.helpers import Backend, assert_quiet, hang, ok, start, wall_with
from tests.engine.test_rates import call

pytestmark = pytest.mark.virtual


def place(lane, priority=NORMAL):
    """The lane "w" has a weight of 3."""
    return Place(lane, priority, held=False, weight=3 if lane == "w" else 1)


def queue_of(lanes):
    queue = FairQueue()
    for number, lane in enumerate(lanes):
        queue.join(number, place(lane, {"h": HIGH, "l": LOW}.get(lane, NORMAL)))
    return queue


@pytest.mark.parametrize(
    ("waiting", "lane", "ahead"),
    [
        ("aaaa", "a", 4),
        ("aaaa", "b", 1),
        ("aaaaaabb", "b", 5),
        ("abbbbb", "b", 6),
        ("wwwwww", "a", 3),
        ("aaaaaawwwww", "w", 7),
        ("hhalll", "b", 3),
    ],
)
def test_how_many_would_be_served_before_a_newcomer(waiting, lane, ahead):
    queue = queue_of(waiting)
    queue.join("gave up", place("x"))
    queue.leave("gave up")
    assert queue.ahead_of(place(lane)) == ahead


def test_a_newcomer_takes_the_last_place_of_a_longest_lane_and_an_empty_queue_keeps_nothing():
    queue, rng, lanes = FairQueue(), Random(1), {lane: [] for lane in "abc"}
    for number in range(300):
        members = lanes[lane := rng.choice("abc")]
        if members and rng.random() < 0.5:
            queue.leave(members.pop(rng.randrange(len(members))))
        else:
            queue.join(number, place(lane))
            members.append(number)
        longest = max(map(len, lanes.values()))
        lasts = [own[-1] for own in lanes.values() if len(own) == longest > 1]
        assert queue.displaced_by(place("new")) in (lasts or [None])
    for waiter in list(queue.waiters):
        queue.leave(waiter)
    assert (queue._in_lane, queue._lengths[NORMAL][False].lanes) == ({}, {})


def test_under_overload_a_turn_goes_to_nobody_of_lower_priority_and_to_no_flood():
    assert list(queue_of("abffl").stand_ins(0)) == [1, 0]


def test_parked_lanes_come_back_on_time_and_ahead_of_the_rest():
    queue = queue_of("abcd")
    parking = Parking(queue)
    for lane, until in zip("abc", (9, 5, math.inf), strict=True):
        parking.park((NORMAL, lane), until, group="same")
    for _ in range(100):  # A lane that is woken early and often leaves no alarms behind.
        parking.park((NORMAL, "d"), 1000)
        parking.unpark((NORMAL, "d"))
    assert len(parking._alarms) < 10
    assert (parking.unpark_due(4), queue.first_in_turn()) == ((5, 1), 3)
    assert (parking.unpark_due(5), queue.first_in_turn()) == ((9, 0), 1)
    parking.wake_all()
    assert (parking.unpark_due(6), queue.first_in_turn()) == ((math.inf, None), 0)
    assert (parking.groups(), parking.first_in("same")) == ([], None)


@pytest.mark.parametrize(
    ("earlier", "running", "priority", "status"),
    [
        (None, None, "high", "ok"),
        (None, "high", "high", "busy"),
        ("high", None, "high", "ok"),
        ("low", None, None, "busy"),
    ],
)
async def test_a_call_waits_past_its_wait_only_for_a_slot_that_lower_priority_has(
    earlier, running, priority, status
):
    wall = wall_with(slots=1)
    await call(wall, priority=earlier)
    await start(call(wall, Backend(seconds=8), priority=running))
    assert (await call(wall, priority=priority)).status == status


async def test_a_tenants_cap_counts_neither_nested_calls_nor_those_with_no_tenant():
    wall = wall_with(per_tenant={"slots": 1})

    async def nests():
        return [(await wall["d"].attempt(ok)).status for _ in range(2)]

    assert (await call(wall, nests, "a")).value == ["ok", "ok"]
    assert_quiet(wall)
    await start(call(wall, hang))
    assert (await call(wall)).ok
