"""A budget inside another can only tighten it."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import seawall
from seawall._config.plan import BudgetLimits
from seawall._policy.budget import UNLIMITED
from seawall._policy.limits.limit import HIGH, LOW, NORMAL
from seawall._policy.limits.priorities import Priorities
from seawall._policy.purse import NOTHING, Cost, Purse, dollars, limit_of
from tests.engine.helpers import Backend, ok, start, wall_with

pytestmark = pytest.mark.virtual


async def attempt_within(wall, key, limits, fn):
    with ExitStack() as stack:
        for limit in limits:
            stack.enter_context(wall.budget(**{key: limit}))
        return await fn()


@pytest.mark.parametrize(
    ("depths", "reached"), [((2, 5), 2), ((5, 2), 2), ((8, 12), 8), ((None, 12), 8)]
)
async def test_the_lower_depth_holds(depths, reached):
    wall = wall_with(delegation=True)

    async def descend():
        out = await wall["d"].attempt(descend)
        return 1 + out.value if out.ok else 0

    assert await attempt_within(wall, "depth", depths, descend) == reached


async def test_an_agent_cannot_raise_the_depth_that_its_caller_has_spent_from():
    wall, levels = wall_with(delegation=True), []

    async def agent():
        levels.append(1)
        with wall.budget(depth=8 if len(levels) < 20 else 0):
            await wall["d"].attempt(agent)

    await wall["d"].call(agent)
    assert len(levels) == 8


@pytest.mark.parametrize("fanouts", [(2, 5), (5, 2)])
async def test_the_lower_fan_out_holds_for_this_node_and_for_its_children(fanouts):
    wall = wall_with(delegation=True)

    async def delegate(fn):
        return [out.value for _ in range(6) if (out := await wall["d"].attempt(fn)).ok]

    tree = await attempt_within(wall, "fanout", fanouts, lambda: delegate(lambda: delegate(ok)))
    assert tree == [["ok", "ok"], ["ok", "ok"]]


async def test_inner_budgets_spend_the_retries_of_the_one_around_them():
    wall, backend = wall_with(idempotent=True, breaker=False), Backend(*[ConnectionError] * 9)
    with wall.budget(retries=3):
        for _ in range(3):
            with wall.budget(retries=5):
                await wall["d"].attempt(backend)
    assert backend.calls == 3 + 3


async def test_a_quiet_spell_saves_up_no_more_retries_than_the_burst():
    wall = wall_with(idempotent=True, breaker=False, retry={"budget": {"burst": 2, "ratio": 0}})
    await wall["d"].call(Backend(ConnectionError))
    await asyncio.sleep(3600)
    backends = [Backend(ConnectionError) for _ in range(10)]
    outcomes = await asyncio.gather(*map(wall["d"].attempt, backends))
    assert sum(out.ok for out in outcomes) == 2


async def test_a_reserve_that_is_set_holds_for_the_budgets_inside():
    wall = wall_with()

    async def remaining():
        return seawall.current().remaining

    with wall.budget(seconds=60, reserve=2), wall.budget(depth=3):
        assert await wall["d"].call(remaining) == pytest.approx(58)


async def test_an_inner_budget_keeps_the_priority_and_the_runs_one_place_in_the_queue():
    wall, order = wall_with(slots=1, wait=60), []

    async def call(name):
        async def work():
            order.append(name)
            await asyncio.sleep(1)

        with wall.budget(depth=3):
            await wall["d"].call(work)

    with wall.budget(seconds=60):
        tasks = await start(*(call("flood") for _ in range(4)))
    tasks += await start(call("other"))
    with wall.priority("high"):
        tasks += await start(call("urgent"))
    await asyncio.gather(*tasks)
    assert order == ["flood", "urgent", "flood", "other", "flood", "flood"]


def test_a_purse_inside_another_has_what_both_leave():
    outer = Purse(Cost(1000, 1))
    inner = Purse(limit_of(5000, 0.5), outer)
    inner.hold(Cost(300, 0.25))
    inner.hold(Cost(300, 0.25))
    assert (inner.free(), outer.free()) == ((400, 0), (400, 0.5))
    inner.settle(Cost(300, 0.25), used=Cost(100, 0.125), needed=NOTHING)
    assert (inner.free(), inner.unspent()) == ((600, 0.125), (900, 0.375))
    inner.settle(Cost(300, 0.25), used=Cost(2000, 2), needed=NOTHING)
    assert inner.free() == outer.free() == NOTHING


def test_a_call_that_waits_for_an_inner_purse_hears_of_every_call_of_the_run():
    outer, heard = Purse(Cost(1000, 1)), []
    inner = Purse(Cost(10, 1), outer)

    def watcher():
        heard.append(outer.spent.tokens)

    inner.watch(watcher)
    for _ in range(2):
        outer.hold(Cost(9, 0))
        outer.settle(Cost(9, 0), Cost(5, 0), NOTHING)
        inner.unwatch(watcher)
    assert heard == [5]


def test_a_purse_knows_the_most_that_its_calls_wanted_at_once():
    purse = Purse(Cost(100, 100))
    purse.hold(Cost(60, 1))
    purse.wanted(Cost(70, 1))
    assert purse.needed == (130, 2)
    purse.settle(Cost(60, 1), used=Cost(10, 1), needed=Cost(60, 5))
    assert purse.needed == (130, 5)


def test_dollars_show_cents_or_three_figures():
    assert list(map(dollars, (0, 0.001234, 1234.5))) == ["$0.00", "$0.00123", "$1,234.50"]


def test_a_remote_caller_cannot_raise_its_priority_by_arriving_inside_one_that_the_program_chose():
    asks = SimpleNamespace(**dict(BudgetLimits()), priority=HIGH, spent=None)
    for outer in (UNLIMITED, UNLIMITED.with_priority(LOW)):
        inner = outer.narrowed(asks, now=0).narrowed(BudgetLimits(), now=0)
        assert Priorities().of(inner, "a") == NORMAL


async def test_an_inner_block_that_has_ended_leaves_its_tasks_the_outer_deadline():
    wall = wall_with()
    with wall.budget(seconds=60):
        with wall.budget(seconds=1):
            task = asyncio.create_task(wall["d"].attempt(asyncio.sleep, 5))
        assert (await task).ok


def test_holds_that_have_all_settled_leave_no_rounding_behind():
    purse = Purse(Cost(0, 1))
    for usd in (0.1, 0.2):
        purse.hold(Cost(0, usd))
    for usd in (0.1, 0.2):
        purse.settle(Cost(0, usd), NOTHING, NOTHING)
    assert purse.held == NOTHING
    assert Cost(0.1, 0.1).plus(Cost(0.2, 0.2)).fits(Cost(0.3, 0.3))
