import asyncio
import json
from contextlib import suppress
from functools import partial

import pytest

import seawall
from seawall import Seawall
from tests.engine.helpers import Backend, assert_quiet, clock, fail, hang, ok, settle, start

pytestmark = pytest.mark.virtual

PLAN = {"plan": {"trip": {"budget": {"seconds": 6}, "essential": ["flights"]}}}


def branches(wall, **functions):
    return {name: lambda n=name, f=fn: wall[n].call(f) for name, fn in functions.items()}


async def test_a_supplementary_gap_is_named_within_the_budget():
    wall, before = Seawall(PLAN), clock()
    secret = Backend(ValueError("secret text"))
    trip = await wall.gather(branches(wall, flights=ok, hotels=hang, fx=secret), plan="trip")
    assert clock() - before == pytest.approx(5.7)
    assert trip.values == {"flights": "ok"}
    assert {name: out.status for name, out in trip.missing.items()} == {
        "hotels": "timeout",
        "fx": "failed",
    }
    assert "hotels part is missing" in trip.for_model()["detail"]
    assert "secret" not in json.dumps(trip.for_model())


async def test_an_essential_failure_cancels_the_siblings_and_fails_the_whole():
    wall, hotels, before = Seawall(PLAN), Backend(seconds=5), clock()
    flights = Backend(ValueError, seconds=1)
    with pytest.raises(ValueError, match="essential"):
        await wall.gather(branches(wall, flights=flights, hotels=hotels), plan="trip")
    assert (clock() - before, hotels.running) == (1, 0)
    assert_quiet(wall)


async def test_an_unguarded_essential_branch_is_cut_too():
    with pytest.raises(seawall.DeadlineExceeded):
        await Seawall().gather({"a": hang}, essential=["a"], budget={"seconds": 1})


async def test_it_returns_on_time_though_a_branch_is_slow_to_clean_up():
    wall, before = Seawall(), clock()

    async def stubborn():
        try:
            await hang()
        finally:
            await asyncio.sleep(30)

    result = await wall.gather({"a": stubborn, "b": ok}, budget={"seconds": 2})
    assert clock() - before < 2
    assert list(result.missing) == ["a"]


async def test_a_fallback_anywhere_in_a_branch_shows():
    wall = Seawall({"dependency": {"deep": {"fallback": lambda: "old", "idempotent": True}}})

    async def degraded():
        return (await asyncio.gather(wall["deep"].call(Backend(ValueError))))[0]

    result = await wall.gather({"a": degraded, "b": ok})
    assert (result.values["a"], list(result.degraded)) == ("old", ["a"])
    assert "degraded" in result.for_model()["detail"]


async def test_a_branch_may_return_an_outcome():
    wall = Seawall()
    result = await wall.gather(
        {"a": lambda: wall["a"].attempt(ok), "b": lambda: wall["b"].attempt(fail)}
    )
    assert (result.values, list(result.missing)) == ({"a": "ok"}, ["b"])


async def test_cancelling_it_cancels_the_branches():
    wall = Seawall()
    (task,) = await start(wall.gather(branches(wall, a=hang, b=hang)))
    task.cancel()
    await asyncio.wait([task])
    await settle()
    assert task.cancelled()
    assert_quiet(wall)


async def test_misspelt_names_are_refused():
    wall = Seawall(PLAN)
    with pytest.raises(ValueError, match="did you mean 'trip'"):
        await wall.gather({"flights": ok}, plan="trips")
    with pytest.raises(ValueError, match="did you mean 'flight'"):
        await wall.gather({"flight": ok}, plan="trip")


async def test_a_refusal_inside_a_write_is_not_reported_as_nothing_ran():
    wall = Seawall({"dependency": {"mail": {"slots": 1, "queue": 0}}})
    await start(wall["mail"].call(hang))

    async def book_then_mail():
        await wall["mail"].call(ok)

    gap = (await wall.gather(branches(wall, book=book_then_mail))).missing["book"]
    assert (gap.dependency, gap.executed) == ("book", "unknown")


async def test_a_fallback_shows_when_the_branch_ends_with_another_outcome():
    wall = Seawall({"dependency": {"fx": {"idempotent": True, "fallback": ok}}})

    async def price():
        await wall["fx"].call(fail)
        return await wall["hotels"].attempt(ok)

    assert (await wall.gather({"price": price})).degraded["price"].source == "fx"


async def test_a_fallback_shows_in_each_branch_that_shares_it_by_key():
    wall = Seawall({"dependency": {"fx": {"idempotent": True, "fallback": ok}}})
    keyed = wall["fx"].options(key="k")
    gathered = await wall.gather({name: lambda: keyed.call(fail) for name in "ab"})
    assert list(gathered.degraded) == ["a", "b"]


async def test_the_timeout_of_an_observing_call_cuts_no_branch():
    wall = Seawall({"dependency": {"d": {"mode": "observe", "timeout": 1}}})
    gathered = await wall["d"].call(wall.gather, {"a": Backend(seconds=5)})
    assert gathered.values == {"a": "ok"}


async def test_an_essential_branch_is_first_in_line_for_the_fan_out():
    wall = Seawall({"defaults": {"delegation": True}})
    three = branches(wall, fx=ok, hotels=ok, flights=ok)
    gathered = await wall.gather(three, budget={"fanout": 1}, essential=["hotels"])
    assert list(gathered.values) == ["hotels"]


async def test_a_list_of_branches_or_a_bare_budget_is_told_the_right_form():
    with pytest.raises(TypeError, match="name each branch"):
        await Seawall().gather([asyncio.sleep])
    with pytest.raises(TypeError, match="give the budget as a dict"):
        await Seawall().gather({}, budget=5)


@pytest.mark.parametrize(
    ("fn", "status"), [(ok, "ok"), (Backend(ValueError), "degraded"), (fail, "partial")]
)
async def test_the_model_is_told_how_complete_the_answer_is(fn, status):
    wall = Seawall({"dependency": {"a": {"idempotent": True, "fallback": ok}}})
    told = (await wall.gather(branches(wall, **{"b" if fn is fail else "a": fn}))).for_model()
    assert (told["status"], "do not make up" in told["detail"]) == (status, status != "ok")


async def test_it_ends_before_the_timeout_of_the_call_that_it_is_in():
    wall = Seawall({"dependency": {"d": {"timeout": 3}}})
    gathered = await wall["d"].call(wall.gather, {"a": hang, "b": ok})
    assert (gathered.values, gathered.missing["a"].status) == ({"b": "ok"}, "timeout")


async def test_observe_mode_cuts_no_branch():
    wall = Seawall({"mode": "observe"})
    gathered = await wall.gather({"a": Backend(seconds=5)}, budget={"seconds": 1})
    assert gathered.values == {"a": "ok"}


async def test_a_call_that_its_budget_cuts_has_time_to_report_for_itself():
    wall = Seawall()

    async def branch():
        out = await wall["a"].attempt(hang)
        return await asyncio.sleep(0.01, out.status)

    assert (await wall.gather({"a": branch}, budget={"seconds": 6})).values == {"a": "timeout"}


async def test_a_branch_that_will_not_stop_can_make_no_call_after_the_budget():
    wall, later = Seawall(), []

    async def stubborn():
        with suppress(asyncio.CancelledError):
            await hang()
        await asyncio.sleep(1)
        later.append((await wall["a"].attempt(ok)).status)

    before = clock()
    await wall.gather({"a": stubborn}, budget={"seconds": 0.2})
    assert clock() - before < 0.2
    await asyncio.sleep(2)
    assert later == ["budget_exhausted"]


async def test_a_branch_that_fails_outside_any_wall_is_missing_with_its_error():
    async def cancelled():
        asyncio.current_task().cancel()
        await hang()

    wall, error = Seawall(), ValueError()
    gathered = await wall.gather({"a": lambda: fail(error), "b": cancelled, "c": lambda: "plain"})
    assert [out.status for out in gathered.outcomes.values()] == ["failed", "failed", "ok"]
    assert (gathered.missing["a"].error, gathered.values) == (error, {"c": "plain"})


async def test_an_interrupt_in_a_branch_passes_through():
    interrupt = type("GraphBubbleUp", (Exception,), {"__module__": "langgraph.errors"})
    wall = Seawall()
    with pytest.raises(interrupt):
        await wall.gather(branches(wall, a=Backend(interrupt), b=hang))
    assert_quiet(wall)


async def test_a_fallback_shows_in_the_fan_out_around_its_own():
    wall = Seawall({"dependency": {"fx": {"idempotent": True, "fallback": ok}}})
    inner = {"a": branches(wall, fx=fail), "b": branches(wall, hotels=ok)}
    gathered = await wall.gather({name: partial(wall.gather, inner[name]) for name in inner})
    assert (list(gathered.degraded), gathered.missing) == (["a"], {})


async def test_an_essential_branch_may_be_the_last_to_answer():
    gathered = await Seawall().gather({"a": Backend(seconds=1), "b": ok}, essential=["a"])
    assert list(gathered.values) == ["a", "b"]
