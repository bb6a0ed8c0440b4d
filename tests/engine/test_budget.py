import asyncio
from contextlib import suppress
from random import Random

import pytest

import seawall
from seawall import Seawall
from tests.engine.helpers import Backend, assert_quiet, clock, fail, hang, ok, start, wall_with

pytestmark = pytest.mark.virtual


async def remaining():
    return seawall.current().remaining


@pytest.mark.parametrize(("seconds", "hops"), [(6, [5.7, 5.4]), (1, [0.9, 0.81])])
async def test_each_hop_keeps_a_reserve(seconds, hops):
    wall = Seawall()

    async def outer():
        return [await remaining(), await wall["inner"].call(remaining)]

    with wall.budget(seconds=seconds):
        assert await wall["outer"].call(outer) == pytest.approx(hops)


async def test_a_nested_budget_only_tightens():
    wall = Seawall()
    with wall.budget(seconds=6), wall.budget(seconds=60):
        assert await wall["d"].call(remaining) == pytest.approx(5.7)


@pytest.mark.parametrize(("depth", "reached"), [(None, 8), (2, 2), (12, 12), (0, 0)])
async def test_a_cycle_of_delegations_ends(depth, reached):
    wall, levels = wall_with(delegation=True, slots=1), []

    @wall.guard("d")
    async def agent():
        levels.append(1)
        await agent()

    with wall.budget(depth=depth), pytest.raises(seawall.BudgetExhausted):
        await agent()
    assert len(levels) == reached
    assert wall.status()["d"].breaker == "closed"


async def test_fan_out_is_per_node_and_parallel_children_cannot_overspend():
    wall, leaf = Seawall({"defaults": {"delegation": True}}), Backend(seconds=1)

    async def node():
        await asyncio.gather(*(wall["leaf"].attempt(leaf) for _ in range(9)))

    with wall.budget(fanout=3):
        outcomes = await asyncio.gather(*(wall["node"].attempt(node) for _ in range(9)))
    assert [out.status for out in outcomes] == ["ok"] * 3 + ["budget_exhausted"] * 6
    assert leaf.calls == 9


async def test_tools_retries_and_fallbacks_spend_no_fan_out():
    agent = {"delegation": True, "idempotent": True}
    wall = Seawall({"dependency": {"a": agent | {"fallback": "b"}, "b": agent}})
    with wall.budget(fanout=2):
        await wall["tool"].call(ok)
        assert (await wall["a"].attempt(Backend(*[ConnectionError] * 3))).fallback
        assert (await wall["b"].attempt(ok)).ok
        assert (await wall["b"].attempt(ok)).status == "budget_exhausted"


async def test_the_timeout_cuts_and_waits_for_clean_up():
    wall, before = wall_with(timeout=2), clock()

    async def slow_to_stop():
        try:
            await hang()
        finally:
            await asyncio.sleep(1)

    with pytest.raises(TimeoutError) as raised:
        await wall["d"].call(slow_to_stop)
    assert isinstance(raised.value, seawall.DeadlineExceeded)
    assert (raised.value.outcome.executed, clock() - before) == ("unknown", 3)
    assert asyncio.current_task().cancelling() == 0


async def test_timeouts_can_be_set_per_skill_and_per_call():
    dependency = wall_with(timeout=1, skill={"report_*": {"timeout": 9}})["d"]
    assert await dependency.options(skill="report_pdf").call(remaining) == 9
    assert await dependency.options(skill="other").call(remaining) == 1
    assert await dependency.options(timeout="4 s").call(remaining) == 4


@pytest.mark.parametrize("ending", [None, ConnectionError])
async def test_swallowing_the_deadline_does_not_hide_it(ending):
    async def swallows():
        try:
            await hang()
        except asyncio.CancelledError:
            return ending and await fail(ending)

    assert (await wall_with(timeout=1)["d"].attempt(swallows)).status == "timeout"


async def test_a_cancel_turned_into_an_error_still_cancels():
    wall, calls = wall_with(idempotent=True), []

    async def converts():
        calls.append(1)
        try:
            await hang()
        except asyncio.CancelledError:
            raise ConnectionError from None

    (task,) = await start(wall["d"].attempt(converts))
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), len(calls)) == (True, 1)


async def test_a_cancel_in_the_same_tick_as_the_deadline_wins():
    wall = wall_with(timeout=1)
    with pytest.raises(TimeoutError) as raised:
        async with asyncio.timeout(1):
            await wall["d"].attempt(hang)
    assert not isinstance(raised.value, seawall.SeawallError)
    assert_quiet(wall)


async def test_a_failing_task_group_is_a_failure_and_no_cancel():
    async def group():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(Backend(ValueError, seconds=1)())
            tasks.create_task(hang())

    assert isinstance((await Seawall()["d"].attempt(group)).error, ExceptionGroup)


async def test_a_task_that_outlives_its_call_is_free_of_its_deadline():
    wall = wall_with(timeout=1)

    async def later():
        await asyncio.sleep(5)
        return await wall["other"].call(ok)

    async def spawns():
        return [asyncio.create_task(later())]

    (task,) = await wall["d"].call(spawns)
    assert await task == "ok"


async def test_many_deadlines_share_one_timer_which_then_goes():
    wall, loop = wall_with(slots=500), asyncio.get_running_loop()

    def timers():
        return [timer for timer in loop._scheduled if not timer.cancelled()]

    async def cut_after(seconds):
        before = clock()
        await wall["d"].options(timeout=seconds).attempt(asyncio.Event().wait)
        return clock() - before

    limits = [(number * 37 % 100 + 1) / 10 for number in range(100)]
    tasks = await start(*map(cut_after, limits))
    assert len(timers()) == 1
    assert await asyncio.gather(*tasks) == pytest.approx(limits, abs=1e-5)
    assert timers() == []


async def test_bad_limits_are_named():
    with pytest.raises(ValueError, match="depth"):
        Seawall().budget(depth=-1)


@pytest.mark.parametrize("scope", [Seawall().budget(seconds=1), Seawall().tenant("acme")])
def test_a_scope_refuses_to_be_a_decorator_that_would_do_nothing(scope):
    with pytest.raises(TypeError, match="not callable"):
        scope(ok)


async def test_endless_seconds_set_no_limit():
    wall = wall_with(timeout=7)
    with wall.budget(seconds=float("inf")):
        assert await wall["d"].call(remaining) == pytest.approx(7)


@pytest.mark.parametrize("own_budget", [None, 5])
async def test_a_block_that_has_ended_binds_its_tasks_in_all_but_time(own_budget):
    wall = wall_with(delegation=True)

    async def later():
        with wall.budget(seconds=own_budget):
            await asyncio.sleep(0.6)
            first = await wall["d"].attempt(asyncio.sleep, 1)
            return first.status, (await wall["d"].attempt(ok)).status

    with wall.budget(seconds=0.3, fanout=1):
        task = asyncio.create_task(later())
        await asyncio.sleep(0.1)
    assert await task == ("ok", "budget_exhausted")


async def test_an_inner_block_that_ends_leaves_the_outer_deadline():
    wall = wall_with()
    with wall.budget(seconds=1):
        with wall.budget(depth=3), wall.budget(seconds=5):
            pass
        assert (await wall["d"].attempt(asyncio.sleep, 2)).status == "timeout"


async def test_a_task_that_a_branch_started_outlives_the_gather():
    wall, started = wall_with(), []

    async def branch():
        started.append(asyncio.create_task(later()))

    async def later():
        await asyncio.sleep(2)
        return await wall["d"].call(ok)

    await wall.gather({"branch": branch}, budget={"seconds": 1})
    assert await started[0] == "ok"


@pytest.mark.parametrize("seed", range(4))
async def test_each_call_is_cut_on_time_while_others_come_and_go(seed):
    wall, rng = wall_with(slots=500, breaker=False), Random(seed)

    async def call():
        await asyncio.sleep(rng.uniform(0, 30))
        timeout, needs = rng.choice((0.3, 2, 9, 20)) * rng.uniform(1, 2), rng.uniform(0, 5)
        before = clock()
        await wall["d"].options(timeout=timeout).attempt(asyncio.sleep, needs)
        assert clock() - before == pytest.approx(min(timeout, needs), abs=0.002)

    await asyncio.gather(*(call() for _ in range(15 * (1 + seed**2))))


@pytest.mark.parametrize("seconds", [0.1, 5])
async def test_a_second_after_its_last_call_a_loop_has_no_timer(seconds):
    await wall_with()["d"].call(asyncio.sleep, seconds)
    await asyncio.sleep(1.1)
    assert all(timer.cancelled() for timer in asyncio.get_running_loop()._scheduled)


async def test_a_closed_wall_leaves_no_timer():
    async with wall_with() as wall:
        await wall["d"].call(ok)
    assert all(timer.cancelled() for timer in asyncio.get_running_loop()._scheduled)


async def test_the_calls_that_are_left_when_most_have_gone_are_cut_on_time():
    wall, began = wall_with(slots=500, breaker=False), clock()

    async def cut_after(seconds):
        await wall["d"].options(timeout=seconds).attempt(hang)
        return clock() - began

    limits = Random(1).sample(range(5, 500), 120)
    tasks = await start(*map(cut_after, limits))
    await asyncio.sleep(2)
    for task in tasks[30:]:
        task.cancel()
    assert await asyncio.gather(*tasks[:30]) == pytest.approx(limits[:30], abs=0.002)


@pytest.mark.parametrize("after", [0.5, 2])
async def test_closing_one_wall_leaves_the_deadlines_of_another(after):
    (task,) = await start(wall_with(timeout=5)["d"].attempt(hang))
    await asyncio.sleep(after)
    await Seawall().aclose()
    assert (await task).status == "timeout"


async def test_a_call_whose_budget_ends_as_it_gets_its_slot_is_not_started():
    wall, backend = wall_with(slots=1, wait=10), Backend()
    await start(wall["d"].call(asyncio.sleep, 5.6995))
    with wall.budget(seconds=6):
        out = await wall["d"].attempt(backend)
    assert (out.status, out.executed, backend.calls) == ("busy", "no", 0)
    assert_quiet(wall)


@pytest.mark.parametrize("way", ["call", "attempt"])
async def test_an_exit_is_no_failure_and_gets_no_fallback(way):
    class Exit(BaseException):
        pass

    wall = wall_with(idempotent=True, fallback=lambda _: "cached", breaker={"failures": 1})
    with pytest.raises(Exit):
        await getattr(wall["d"], way)(fail, Exit)
    assert wall.status()["d"].breaker == "closed"
    assert_quiet(wall)


async def test_a_cancel_at_the_deadline_wins_though_the_function_swallows_it():
    async def swallows():
        with suppress(asyncio.CancelledError):
            await hang()

    with pytest.raises(TimeoutError) as raised:
        async with asyncio.timeout(1):
            await wall_with(timeout=1)["d"].attempt(swallows)
    assert not isinstance(raised.value, seawall.SeawallError)


async def test_a_cancel_of_what_the_function_awaits_reaches_the_caller():
    wall, future = wall_with(idempotent=True, fallback=ok), asyncio.Future()
    future.cancel()
    with pytest.raises(asyncio.CancelledError):
        await wall["d"].attempt(asyncio.wait_for, future, None)
    assert_quiet(wall)


async def test_a_cancel_is_no_failure_of_the_peer():
    wall = wall_with()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(wall["d"].call(hang), 1)
    assert not any(wall.status()["d"].peers[0].outcomes.values())
