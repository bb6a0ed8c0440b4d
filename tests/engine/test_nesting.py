import asyncio
import pickle
from contextlib import suppress
from typing import Annotated

import pytest
from pydantic import AfterValidator

import seawall
from seawall import Seawall
from seawall._engine.api import Dependency, Options
from tests.engine.helpers import Backend, assert_quiet, fail, hang, ok, start, wall_with
from tests.policy.balancing.pool import A, B, Pool

pytestmark = pytest.mark.virtual


async def test_a_running_call_lends_its_slot_to_one_nested_call_at_a_time():
    wall, backend = wall_with(slots=1, wait=60), Backend(seconds=1)

    async def outer():
        return await asyncio.gather(*(wall["d"].call(backend) for _ in range(4)))

    assert await wall["d"].call(outer) == ["ok"] * 4
    assert backend.peak == 1
    assert_quiet(wall)


async def test_the_loan_passes_through_another_dependency():
    wall = wall_with(slots=1, queue=0)
    assert await wall["d"].call(wall["other"].call, wall["d"].call, ok) == "ok"


async def test_a_borrower_that_outlives_its_lender_keeps_the_slot():
    wall = wall_with(slots=1, queue=0)

    async def outer():
        return await start(wall["d"].call(asyncio.sleep, 5))

    (inner,) = await wall["d"].call(outer)
    assert (await wall["d"].attempt(ok)).status == "busy"
    await inner
    assert_quiet(wall)


@pytest.mark.parametrize(("fn", "status"), [(ok, "ok"), (fail, "failed"), (hang, "timeout")])
async def test_two_wrappers_count_once(fn, status):
    wall = wall_with(slots=1, timeout=1, delegation=True)
    twice = wall.guard("d")(wall.guard("d")(fn))
    for _ in range(4):
        with wall.budget(depth=1, fanout=1):
            assert (await wall["d"].attempt(twice)).status == status
    snapshot = wall.status()["d"]
    assert (snapshot.outcomes[status], snapshot.breaker) == (4, "closed")
    await wall["d"].attempt(twice)
    assert wall.status()["d"].breaker == ("closed" if status == "ok" else "open")


@pytest.mark.parametrize("last", ["inner", "outer"])
async def test_two_wrappers_count_one_timeout_whichever_hears_of_it_last(last):
    """Two threads that wait for the same deadline wake in either order."""
    wall = wall_with(timeout=1, breaker={"failures": 2})

    async def stops_after(seconds, work):
        try:
            await work
        finally:
            await asyncio.sleep(seconds)

    async def outer():
        (inner,) = await start(wall["d"].attempt(stops_after, last == "inner", hang()))
        await stops_after(0.5, asyncio.shield(inner))

    await wall["d"].attempt(outer)
    await asyncio.sleep(2)
    status = wall.status()["d"]
    assert (status.outcomes["timeout"], status.breaker) == (1, "closed")
    await wall["d"].attempt(fail)
    assert wall.status()["d"].breaker == "open"


async def test_a_wrapped_probe_closes_the_breaker():
    wall = wall_with(breaker={"failures": 1})
    await wall["d"].attempt(fail)
    await asyncio.sleep(30)
    assert await wall["d"].call(wall.guard("d")(ok)) == "ok"
    assert wall.status()["d"].breaker == "closed"


async def test_a_probe_whose_nested_call_has_no_verdict_makes_way_for_another():
    wall = wall_with(breaker={"failures": 1})
    await wall["d"].attempt(fail)
    await asyncio.sleep(30)

    async def gives_up():
        with suppress(TimeoutError):
            await asyncio.wait_for(wall["d"].call(hang), 1)

    await wall["d"].call(gives_up)
    assert (await wall["d"].attempt(ok)).ok


async def test_a_nested_failure_is_blamed_on_the_inner_dependency_alone():
    wall = Seawall()
    for _ in range(20):
        out = await wall["outer"].attempt(wall["inner"].call, fail)
    assert isinstance(out.error, seawall.CircuitOpen)
    assert out.executed == "unknown"
    assert (wall.status()["outer"].breaker, wall.status()["inner"].breaker) == ("closed", "open")


async def test_an_inner_not_executed_does_not_repeat_the_outer_write():
    wall, writes = Seawall({"dependency": {"inner": {"retry": False}}}), []

    async def write_then_call():
        writes.append(1)
        await wall["inner"].call(fail, seawall.Transient(executed="no"))

    out = await wall["outer"].attempt(write_then_call)
    assert (len(writes), out.executed) == (1, "unknown")


@pytest.mark.parametrize("then", [lambda: fail(ValueError), hang])
async def test_a_lender_that_fails_in_another_way_than_its_borrower_counts_too(then):
    wall = wall_with(timeout=5, breaker={"failures": 2})

    async def outer():
        await wall["d"].attempt(fail)
        await then()

    await wall["d"].attempt(outer)
    assert wall.status()["d"].breaker == "open"


async def test_a_borrowed_slot_is_no_way_round_a_rest():
    pool = Pool(2)

    async def outer():
        pool.does[seawall.current().peer] = seawall.RateLimited(retry_after=60)
        return [(await pool.call()).status for _ in range(2)]

    assert await pool.wall["d"].call(outer) == ["throttled", "ok"]


async def test_a_nested_call_that_is_pinned_elsewhere_borrows_no_slot():
    pool = Pool(2)

    async def outer():
        other = B if seawall.current().peer == A else A
        return other, (await pool.call(pin=other)).value

    wanted, reached = await pool.wall["d"].call(outer)
    assert reached == wanted


async def test_the_outer_wrapper_may_forbid_repeats():
    wall, backend = wall_with(idempotent=True), Backend(ConnectionError)
    out = await wall["d"].options(idempotent=False).attempt(wall.guard("d")(backend.__call__))
    assert (out.status, backend.calls) == ("failed", 1)


async def test_a_refusal_from_another_process_keeps_its_status_and_its_wait():
    elsewhere, wall = wall_with(breaker={"failures": 1}), wall_with(breaker={"failures": 1})
    await elsewhere["d"].attempt(fail)
    refused = await elsewhere["d"].attempt(ok)
    out = await wall["d"].attempt(fail, pickle.loads(pickle.dumps(refused.error)))
    assert (out.status, out.retry_after_ms) == ("circuit_open", 30_000)
    assert wall.status()["d"].breaker == "closed"


async def test_a_nested_retry_leaves_the_lenders_peer_for_another():
    pool = Pool(2, idempotent=True, retry={"attempts": 2})

    async def outer():
        pool.does[seawall.current().peer] = ConnectionError()
        return (await pool.call()).status

    assert await pool.wall["d"].call(outer) == "ok"


async def test_a_nested_call_that_has_no_depth_left_gets_the_outer_no_fallback():
    wall = Seawall({"dependency": {"outer": {"idempotent": True}, "agent": {"delegation": True}}})

    async def delegate():
        return await wall["agent"].call(ok)

    with wall.budget(depth=0):
        out = await wall["outer"].options(fallback=ok).attempt(delegate)
    assert (out.status, out.fallback) == ("budget_exhausted", None)


@pytest.mark.parametrize("inner", ["wrapped", "own key", "called", "other dependency"])
async def test_only_a_second_wrapper_shares_the_key(inner):
    wall = wall_with()

    async def key():
        return seawall.current().key

    fn = {
        "wrapped": wall.guard("d")(key),
        "own key": wall.guard("d", key="own")(key),
        "called": lambda: wall["d"].call(key),
        "other dependency": wall.guard("other")(key),
    }[inner]
    assert (await wall["d"].options(key="k").call(fn) == "k") is (inner == "wrapped")


@pytest.mark.parametrize("name", ["d", "other"])
async def test_a_budget_inside_a_call_binds_the_calls_nested_in_it(name):
    wall = wall_with()

    async def outer():
        with wall.budget(seconds=1):
            return await wall[name].attempt(asyncio.sleep, 2)

    assert (await wall["d"].call(outer)).status == "timeout"


@pytest.mark.parametrize(("outer", "inner"), [(True, False), (None, None)])
async def test_a_nested_write_is_not_repeated_because_the_outer_call_may_be(outer, inner):
    wall, write = wall_with(skill={"read": {"idempotent": True}}), Backend(ConnectionError)
    nested = wall["d"].options(idempotent=inner).attempt
    await wall["d"].options(skill="read", idempotent=outer).call(nested, write)
    assert write.calls == 1


@pytest.mark.parametrize(
    ("name", "wraps", "executed"),
    [("d", True, "no"), ("d", False, "unknown"), ("other", True, "unknown")],
)
async def test_only_a_second_wrapper_passes_on_that_nothing_ran(name, wraps, executed):
    wall = Seawall({"defaults": {"retry": False}})
    inner = (wall.guard(name)(fail),) if wraps else (wall[name].call, fail)
    out = await wall["d"].attempt(*inner, seawall.RateLimited(retry_after=7, executed="no"))
    assert (out.status, out.executed, out.retry_after_ms) == ("throttled", executed, 7000)


async def test_a_spent_budget_in_another_process_gets_the_call_no_fallback():
    elsewhere, wall = wall_with(delegation=True), wall_with(idempotent=True, fallback=lambda _: 1)
    with elsewhere.budget(depth=0):
        spent = (await elsewhere["d"].attempt(ok)).error
    late = (await elsewhere["d"].attempt(hang)).error
    assert (await wall["d"].attempt(fail, spent)).error is spent
    assert (await wall["d"].attempt(fail, late)).fallback


async def test_an_interrupt_raised_from_a_nested_failure_gets_no_fallback():
    interrupt = type("GraphBubbleUp", (Exception,), {"__module__": "langgraph.errors"})
    wall = wall_with(idempotent=True, fallback=ok)

    async def asks_a_person():
        raise interrupt from (await wall["db"].attempt(fail)).error

    with pytest.raises(interrupt):
        await wall["d"].call(asks_a_person)


async def test_two_wrappers_apply_one_contract_once_and_two_contracts_both():
    doubled = Annotated[str, AfterValidator(lambda text: text * 2)]
    wall = wall_with(output={"max_bytes": 100})
    once = wall["d"].options(output=doubled)
    assert await once.call(once.call, ok) == "okok"
    assert await once.call(wall["d"].call, ok) == "okok"
    assert await once.call(wall["other"].call, ok) == "okok"


async def test_a_borrowed_slot_is_no_way_round_an_open_breaker():
    wall = wall_with(breaker={"failures": 1})

    async def outer():
        return [(await wall["d"].attempt(fn)).status for fn in (fail, ok)]

    assert await wall["d"].call(outer) == ["failed", "circuit_open"]


async def test_a_call_that_outlasts_an_outage_can_lend_its_slot_again():
    wall = wall_with(slots=2, queue=0, breaker={"failures": 1, "cooldown": 1})

    async def outer():
        await asyncio.sleep(5)
        return await wall["d"].attempt(ok)

    (nesting,) = await start(wall["d"].call(outer))
    await wall["d"].attempt(fail)
    await asyncio.sleep(2)
    await wall["d"].call(ok)
    await start(wall["d"].call(hang))
    assert (await nesting).ok


async def test_in_observe_mode_a_nested_call_borrows_too():
    wall = wall_with(mode="observe", slots=1, rate="1/min")

    async def in_flight():
        return wall.status()["d"].in_flight

    async def outer():
        return [await wall["d"].call(in_flight) for _ in range(3)]

    assert await wall["d"].call(outer) == [1, 1, 1]
    assert_quiet(wall)


@pytest.mark.parametrize(
    ("outer", "inner", "name", "served"),
    [
        pytest.param({}, {"front": True}, "d", True, id="a client in a guarded function"),
        pytest.param({"from_model": True}, {}, "d", True, id="a guarded function in a tool"),
        pytest.param({}, {}, "d", False, id="an agent that calls itself"),
        pytest.param({}, {"front": True}, "other", False, id="a client of another agent"),
    ],
)
async def test_which_nested_calls_are_one_delegation(outer, inner, name, served):
    wall = Seawall({"defaults": {"delegation": True}})
    nested = Dependency(wall._runtime.dep(name), Options(**inner))
    around = Dependency(wall._runtime.dep("d"), Options(**outer))
    with wall.budget(depth=1):
        assert (await around.call(nested.attempt, ok)).ok is served


async def test_a_fallback_that_is_a_delegation_pays_if_the_call_was_none():
    own = {"idempotent": True, "fallback": "agent"}
    wall = Seawall({"dependency": {"d": own, "agent": {"delegation": True}}})
    with wall.budget(fanout=1):
        served = [(await wall["d"].attempt(Backend(ValueError))).ok for _ in range(2)]
    assert served == [True, False]


async def test_two_wrappers_spend_one_step_of_depth():
    wall = Seawall({"defaults": {"delegation": True}})
    with wall.budget(depth=2):
        assert await wall["d"].call(wall.guard("d")(wall["other"].call), ok) == "ok"


async def test_a_nested_call_that_fails_after_its_lender_counts_too():
    wall = wall_with(timeout=9, breaker={"failures": 2})

    async def outer():
        await start(wall["d"].attempt(Backend(ConnectionError, seconds=1)))
        raise seawall.Transient

    await wall["d"].attempt(outer)
    await asyncio.sleep(2)
    assert wall.status()["d"].breaker == "open"
