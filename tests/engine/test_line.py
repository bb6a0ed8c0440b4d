"""Who in the line is served next, and who wakes when a limit lets a call go."""

import asyncio
import math
import threading
from contextvars import Context
from functools import partial

import pytest

import seawall
from seawall._engine.api import Dependency, Options
from seawall._policy.blame_scope import BlameScope
from seawall._policy.limits.limit import Limit
from tests.engine.helpers import Backend, assert_quiet, clock, fail, hang, ok, start, wall_with
from tests.engine.test_rates import call

pytestmark = pytest.mark.virtual

A, B = PEERS = ["http://a.test", "http://b.test"]


class Gate(Limit):
    """Holds each tenant back until so many seconds after it was made."""

    shared = False

    def __init__(self, wall, **opens):
        self.began, self.opens, self.asked = clock(), opens, []
        wall._runtime.dep("d").admission.set_limit(self, True, self.began)

    def wait(self, ticket, now):
        self.asked.append(ticket.tenant)
        return max(0.0, self.began + self.opens.get(ticket.tenant, 0) - now)

    def refusal(self, ticket, ahead, patience, now):
        return None

    def acquire(self, ticket, now):
        return None


class ParkingGate(Gate):
    def parks_until(self, ticket, wait, now):
        return now + wait


class GroupingGate(Gate):
    def parks_until(self, ticket, wait, now):
        return math.inf

    def group_of(self, ticket):
        return self.opens[ticket.tenant]


GATES = [Gate, ParkingGate, GroupingGate]


async def started_after(wall, tenant=None, priority=None, seconds=None):
    """How long a call waits, or else how it is refused."""
    began, backend = clock(), Backend(seconds=50)
    out = await call(wall, backend, tenant, priority, seconds)
    return round(backend.times[0] - began, 2) if backend.times else out.status


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("order", ["abcd", "dcba", "bdac"])
async def test_each_waiter_goes_the_moment_that_its_limit_allows(gate, order):
    wall, opens = wall_with(), {"a": 2, "b": 3, "c": 3, "d": 7}
    gate(wall, **opens)
    waits = await asyncio.gather(*(started_after(wall, tenant) for tenant in order * 2))
    assert waits == [opens[tenant] for tenant in order * 2]
    assert_quiet(wall)


@pytest.mark.parametrize(("gate", "asked"), [(Gate, "abc"), (ParkingGate, ""), (GroupingGate, "a")])
async def test_a_limit_is_asked_again_only_about_waiters_that_it_cannot_park(gate, asked):
    wall = wall_with()
    gate = gate(wall, a=9, b=9, c=9)
    await start(*(call(wall, tenant=tenant) for tenant in "abcabc"))
    gate.asked.clear()
    await call(wall)
    assert "".join(filter(None, gate.asked)) == asked


@pytest.mark.parametrize("gate", GATES)
async def test_when_the_waiter_that_keeps_the_time_is_cancelled_another_does(gate):
    wall = wall_with()
    gate(wall, a=2, b=5)
    first, *others = await start(*(started_after(wall, tenant) for tenant in "aab"))
    first.cancel()
    assert await asyncio.gather(*others) == [2, 5]
    assert_quiet(wall)


@pytest.mark.parametrize("gate", GATES)
async def test_when_the_waiter_that_keeps_the_time_gives_up_another_does(gate):
    wall = wall_with()
    gate(wall, a=9)
    waits = await asyncio.gather(started_after(wall, "a", seconds=3), started_after(wall, "a"))
    assert waits == ["busy", 9]


@pytest.mark.parametrize("gate", [ParkingGate, GroupingGate])
async def test_a_parked_waiter_may_leave(gate):
    wall = wall_with()
    gate(wall, a=2, b=2)
    alone, other = await start(started_after(wall, "a"), started_after(wall, "b"))
    alone.cancel()
    assert await other == 2
    assert_quiet(wall)


async def test_a_waiter_that_another_limit_now_holds_does_not_speak_for_its_group():
    wall = wall_with()
    GroupingGate(wall, a=2, b=2)
    Gate(wall, a=9)
    assert await asyncio.gather(*(started_after(wall, tenant) for tenant in "ab")) == [9, 2]


@pytest.mark.parametrize("why", ["pinned", "resting"])
async def test_a_waiter_that_the_free_peer_does_not_suit_does_not_hold_up_its_group(why):
    wall = wall_with(peers=PEERS, slots=1)
    dep = wall._runtime.dep("d")
    on_a, router = Dependency(dep, Options(peer=A)), dep.admission.router
    await start(on_a.call(hang))
    GroupingGate(wall, a=2, b=2)
    if why == "resting":
        router.scopes.rest(router.peers.by_url[B], BlameScope("a"), 30, clock())
    with wall.tenant("a"):
        await start((on_a if why == "pinned" else wall["d"]).attempt(ok))
    assert await started_after(wall, "b") == 2


@pytest.mark.parametrize("is_held", [False, True], ids=["for a slot", "for a shared limit"])
async def test_a_group_stays_parked_behind_its_first_while_that_waits(is_held):
    wall = wall_with(slots=1 + is_held)
    await start(call(wall, hang))
    gate = GroupingGate(wall, a=2, b=2, c=2)
    Gate(wall, a=9 * is_held).shared = True
    await start(*(call(wall, tenant=tenant) for tenant in "abc"))
    gate.asked.clear()
    await asyncio.sleep(3)
    assert set(gate.asked) == {"a"}


async def test_one_ending_lets_go_all_the_waiters_that_it_makes_room_for():
    wall = wall_with()
    gate = Gate(wall, a=math.inf, b=math.inf)
    await start(call(wall, Backend(seconds=1)))
    waiters = await start(*(started_after(wall, tenant) for tenant in "ab"))
    gate.opens.clear()
    assert await asyncio.gather(*waiters) == [1, 1]


async def test_a_waiter_whose_event_loop_has_closed_does_not_keep_the_time():
    wall, tasks = wall_with(), []
    gate = Gate(wall, gone=1e12, here=0.01)

    def abandon_a_waiter():
        loop = asyncio.new_event_loop()
        tasks.extend(Context().run(loop.run_until_complete, start(call(wall, tenant="gone"))))
        loop.close()

    thread = threading.Thread(target=abandon_a_waiter)
    thread.start()
    thread.join()
    tasks[0]._log_destroy_pending = False
    gate.began = clock()
    assert await started_after(wall, "here") == 0.01
    assert_quiet(wall)


async def test_nobody_of_lower_priority_passes_a_waiter_that_a_shared_limit_holds():
    wall = wall_with()
    Gate(wall, big=5).shared = True
    callers = [("big", None), ("a", "low"), ("b", None), ("c", "high")]
    assert await asyncio.gather(*(started_after(wall, *who) for who in callers)) == [5, 5, 5, 0]


async def test_those_behind_go_at_once_when_the_waiter_that_held_them_up_leaves():
    wall = wall_with()
    Gate(wall, big=50).shared = True
    big, small = await start(started_after(wall, "big"), started_after(wall, "small"))
    await asyncio.sleep(2)
    big.cancel()
    assert await small == 2


@pytest.mark.parametrize("tenants", ["aa", "ab"], ids=["in its lane", "in another"])
async def test_a_nested_call_gets_its_loan_past_a_waiter_that_a_shared_limit_holds(tenants):
    wall, backend = wall_with(), Backend(seconds=1)

    class SlotsOnly(Gate):
        shared = True

        def wait(self, ticket, now):
            return 0.0 if ticket.loan else super().wait(ticket, now)

    async def outer():
        await asyncio.sleep(1)
        await asyncio.gather(*(wall["d"].call(backend) for _ in range(3)))

    (nesting,) = await start(call(wall, outer, tenants[0]))
    gate = SlotsOnly(wall, a=30, b=30)
    held = await start(*(call(wall, tenant=tenants[1]) for _ in range(2)))
    await nesting
    assert [at - gate.began for at in backend.times] == pytest.approx([1, 2, 3])
    await asyncio.gather(*held)
    assert_quiet(wall)


async def test_a_nested_call_gets_its_loan_past_its_tenants_waiter_at_the_cap():
    wall, backend = wall_with(per_tenant={"slots": 1, "queue": 5}), Backend(seconds=1)

    async def outer():
        await asyncio.sleep(1)
        await asyncio.gather(*(wall["d"].call(backend) for _ in range(3)))

    began = clock()
    await asyncio.gather(call(wall, outer, "a"), call(wall, backend, "a"))
    assert [at - began for at in backend.times] == pytest.approx([1, 2, 3, 4])
    assert_quiet(wall)


@pytest.mark.parametrize("tenants", ["aaa", "abc"], ids=["in its lane", "in others"])
async def test_a_pinned_waiter_reaches_its_ejected_owner_past_waiters_that_cannot(tenants):
    wall = wall_with(peers=PEERS, slots=1, wait=10)
    admission = wall._runtime.dep("d").admission
    admission.router.open(admission.router.peers.by_url[A], "it failed", clock())
    on_a = Dependency(wall._runtime.dep("d"), Options(peer=A))

    async def pinned():
        with wall.tenant(tenants[2]):
            return await on_a.attempt(ok)

    *others, last = await start(
        on_a.call(asyncio.sleep, 1),
        call(wall, Backend(seconds=5)),
        *(call(wall, tenant=tenant) for tenant in tenants[:2]),
        pinned(),
    )
    began = clock()
    assert ((await last).ok, clock() - began) == (True, 1)
    await asyncio.gather(*others)
    assert_quiet(wall)


async def test_a_refusal_says_how_many_run_and_to_come_back_when_a_slot_is_likely():
    wall = wall_with(peers=PEERS, slots=2, queue=4, wait=60, timeout=100)
    await call(wall, Backend(seconds=8))
    await start(*(call(wall, hang) for _ in range(8)))
    out = await call(wall)
    assert (out.reason, out.retry_after_ms) == (
        "4 calls are running and the queue of 4 is full",
        16_000,
    )


async def test_nobody_is_told_to_stay_away_for_longer_than_a_call_may_take():
    wall = wall_with(slots=1, queue=4, wait=60, timeout=10)
    await call(wall, Backend(seconds=8))
    await start(*(call(wall, hang) for _ in range(5)))
    out = await call(wall)
    assert (out.reason, out.retry_after_ms) == (
        "1 call is running and the queue of 4 is full",
        10_000,
    )


async def test_under_a_rate_a_call_does_not_wait_out_an_open_breaker():
    wall = wall_with(rate="100/s")
    for _ in range(5):
        await call(wall, fail)
    assert await started_after(wall) == "circuit_open"


async def test_under_only_a_tenants_rate_a_call_does_not_wait_out_a_rest():
    wall = wall_with(per_tenant={"rate": "100/s"}, retry=False)
    await call(wall, lambda: fail(seawall.RateLimited(retry_after=3)), "a")
    assert await started_after(wall, "a") == "throttled"


async def served_under_overload(tenants, seconds, **held):
    """The order of the waiters, numbered by arrival, once a call has been lost after 3 s."""
    wall, order = wall_with(slots=1, wait=10, timeout=100), []

    async def work(number):
        order.append(number)
        await asyncio.sleep(0.01)

    Gate(wall, **held)
    await start(call(wall, Backend(seconds=0.1)))
    wall._runtime.dep("d").admission.router.overload.shedding.lost(3, clock())
    calls = (call(wall, partial(work, n), t, None, seconds) for n, t in enumerate(tenants))
    await asyncio.gather(*calls)
    return order


@pytest.mark.parametrize(
    ("tenants", "seconds", "order"),
    [
        pytest.param("aaa", 4, [2, 1, 0], id="the newest of a lane"),
        pytest.param("aaa", 60, [0, 1, 2], id="unless they can wait"),
        pytest.param("abc", 4, [2, 1, 0], id="the newest of those who are alone"),
        pytest.param("abbbc", 4, [4, 3, 0, 2, 1], id="and a flood gets only its own turns"),
    ],
)
async def test_under_overload_the_newest_goes_first(tenants, seconds, order):
    assert await served_under_overload(tenants, seconds) == order


async def test_under_overload_the_newest_does_not_pass_its_limit():
    assert await served_under_overload("abc", 4, c=1) == [0, 1, 2]
