"""Blame falls on the smallest scope that explains the failures."""

import asyncio
from contextlib import nullcontext
from functools import partial

import pytest

from seawall import RateLimited
from seawall._policy.balancing import throttle
from seawall._policy.blame_scope import WHOLE, BlameScope
from seawall._policy.faults import Failure, Fault
from tests.engine.helpers import assert_quiet, clock, fail, hang, ok, start, wall_with
from tests.policy.balancing.pool import A, B, Pool

pytestmark = pytest.mark.virtual

MODELS = {"protocol": "openai", "peers": ["http://a"]}


async def call(wall, tenant, fn=ok, skill=None, seconds=None):
    with (
        wall.tenant(tenant) if tenant else nullcontext(),
        wall.budget(seconds=seconds) if seconds else nullcontext(),
    ):
        out = await wall["d"].options(skill=skill).attempt(fn)
    await asyncio.sleep(0.001)
    return out.status


async def calls(wall, tenants, fn=ok, skill=None):
    """One call for each letter."""
    return [await call(wall, tenant, fn, skill) for tenant in tenants]


def breaker(wall):
    return wall.status()["d"].breaker


async def limited():
    raise RateLimited(retry_after=10)


@pytest.mark.parametrize("peers", [[], ["http://a"]])
@pytest.mark.parametrize("between", [0, 1, 9])
async def test_one_tenants_errors_open_its_own_breaker(peers, between):
    wall, events = wall_with(peers=peers), []
    wall.listen(lambda e: e.kind == "breaker" and events.append((e.state, e.tenant)))
    await calls(wall, "b")
    for _ in range(5):
        assert await call(wall, "a", fail) == "failed"
        assert await calls(wall, "b" * between) == ["ok"] * between
    assert (await calls(wall, "ab"), breaker(wall)) == (["circuit_open", "ok"], "closed")
    await asyncio.sleep(30)
    assert await calls(wall, "aa", fail) == ["failed", "circuit_open"]
    await asyncio.sleep(30)
    assert await calls(wall, "aab") == ["ok"] * 3
    assert events == [(s, "a") for s in ("open", "half_open", "open", "half_open", "closed")]
    assert_quiet(wall)


async def test_a_tenant_that_makes_most_calls_and_fails_most_of_them_is_alone_in_it():
    wall = wall_with()
    for _ in range(10):
        await calls(wall, "aaa", fail)
        await calls(wall, "a")
        assert await calls(wall, "b") == ["ok"]
    assert await calls(wall, "ab") == ["circuit_open", "ok"]


@pytest.mark.parametrize("failing", ["abcde", "ababa", "aaabc", "aaaaabb"])
async def test_an_outage_opens_it_for_all(failing):
    wall = wall_with()
    await calls(wall, "abcde")
    assert set(await calls(wall, failing, fail)) == {"failed"}
    assert (await call(wall, "z"), breaker(wall)) == ("circuit_open", "open")
    await asyncio.sleep(30)
    assert await calls(wall, "bcaa") == ["ok"] * 4


async def test_a_brownout_for_all_opens_it_by_the_failure_rate():
    wall = wall_with()
    for tenant in "abcdeabcde":
        await call(wall, tenant, fail)
        await call(wall, tenant)
    assert breaker(wall) == "open"


async def test_a_lone_tenant_has_the_dependencys_breaker_until_another_calls():
    wall = wall_with()
    await calls(wall, "aaaaa", fail)
    assert (await call(wall, "a"), breaker(wall)) == ("circuit_open", "open")
    await asyncio.sleep(20)
    assert (await calls(wall, "bab"), breaker(wall)) == (["ok", "circuit_open", "ok"], "closed")
    await asyncio.sleep(10)
    assert await calls(wall, "aa") == ["ok", "ok"]


async def test_one_stray_failure_does_not_complete_a_hostile_tenants_run():
    wall = wall_with()
    await calls(wall, "b")
    await calls(wall, "aaaab", fail)
    assert await calls(wall, "bca") == ["ok", "ok", "circuit_open"]


async def test_a_tenant_cannot_keep_it_open_by_failing_every_probe():
    wall = wall_with()
    await calls(wall, "bcdef", fail)
    for _ in range(2):
        await asyncio.sleep(30)
        assert await calls(wall, "aa", fail) == ["failed", "circuit_open"]
    assert await calls(wall, "bca") == ["ok", "ok", "circuit_open"]


async def test_a_tenants_breaker_admits_one_probe_and_a_cancelled_one_makes_way():
    wall = wall_with()
    await calls(wall, "b")
    await calls(wall, "aaaaa", fail)
    await asyncio.sleep(30)
    (probe,) = await start(call(wall, "a", hang))
    assert await calls(wall, "ab") == ["circuit_open", "ok"]
    probe.cancel()
    await asyncio.wait([probe])
    assert await calls(wall, "aa") == ["ok", "ok"]


async def test_a_probe_may_nest_a_call():
    wall = wall_with()
    await calls(wall, "b")
    await calls(wall, "aaaaa", fail)
    await asyncio.sleep(30)

    async def outer():
        return await wall["d"].call(ok)

    assert await calls(wall, "aa", outer) == ["ok", "ok"]


async def test_one_tenants_slow_calls_open_its_own_breaker():
    wall = wall_with(breaker={"slow_after": 1})

    async def slow():
        await asyncio.sleep(2)

    for _ in range(8):
        await calls(wall, "aaa", slow)
        assert await calls(wall, "b") == ["ok"]
    assert await calls(wall, "ab") == ["circuit_open", "ok"]


async def test_a_tenant_ejects_no_replica_for_the_others():
    wall = wall_with(peers=["http://a", "http://b", "http://c"])
    await calls(wall, "b")
    assert (await calls(wall, "a" * 20, fail)).count("failed") == 15
    assert [peer.breaker for peer in wall.status()["d"].peers] == ["closed"] * 3
    assert await calls(wall, "bbb") == ["ok"] * 3


async def test_short_budgets_blame_nobody():
    wall = wall_with()

    async def work():
        await asyncio.sleep(1)

    await calls(wall, "abc", work)
    for tenant in "aaaaaabcbcbc":
        assert await call(wall, tenant, work, seconds=0.2) == "timeout"
    assert await calls(wall, "abc", work) == ["ok"] * 3


async def test_without_tenants_skills_share_one_breaker():
    wall = wall_with()
    await call(wall, None, skill="read")
    await calls(wall, [None] * 5, fail, "write")
    assert await call(wall, None, skill="read") == "circuit_open"


@pytest.mark.parametrize("tenants", [[None] * 5, "abcde", "aaaaa"])
async def test_one_models_outage_leaves_the_other_models_alone(tenants):
    wall = wall_with(**MODELS)
    await calls(wall, tenants, fail, "large")
    assert await call(wall, tenants[0], skill="small") == "ok"
    assert await call(wall, tenants[0], skill="large") == "circuit_open"
    assert await call(wall, "z", skill="large") == ("circuit_open" if "b" in tenants else "ok")


async def test_a_tenant_that_fails_on_many_models_is_still_one_tenant():
    wall = wall_with(**MODELS)
    await call(wall, "b", skill="0")
    for model in "01234":
        await call(wall, "a", fail, model)
    assert [await call(wall, tenant, skill="9") for tenant in "ab"] == ["circuit_open", "ok"]


async def test_a_429_rests_the_tenant_until_another_meets_one_too():
    wall = wall_with(retry=False)
    await call(wall, "a", limited)
    assert wall.status()["d"].peers[0].resting > 9
    assert await calls(wall, "ab") == ["throttled", "ok"]
    await call(wall, "b", limited)
    assert await calls(wall, "abc") == ["throttled", "throttled", "ok"]
    await calls(wall, "cd", limited)
    assert await calls(wall, "e") == ["throttled"]
    await asyncio.sleep(10)
    assert await calls(wall, "abcde") == ["ok"] * 5


async def test_a_429_rests_the_skill_until_another_meets_one_too():
    wall = wall_with(retry=False)
    await call(wall, None, limited, "search")
    assert [await call(wall, None, skill=s) for s in ("search", "read")] == ["throttled", "ok"]
    await call(wall, None, limited, "read")
    await call(wall, None, limited, "write")
    assert await call(wall, None, skill="list") == "throttled"


async def test_a_tenant_with_endless_skills_pushes_out_only_its_own_state(monkeypatch):
    monkeypatch.setattr(throttle, "MAX_SCOPES", 20)
    wall = wall_with(retry=False)
    await call(wall, "b", limited, "search")
    for number in range(100):
        await call(wall, "c")
        await call(wall, "a", limited, f"skill {number}")
    assert len(wall._runtime.dep("d").admission.router.lone.throttles.rests) == 20
    assert await call(wall, "b", skill="search") == "throttled"


async def test_what_a_tenant_that_has_left_did_is_forgotten():
    wall = wall_with(retry=False)
    await calls(wall, "b")
    await calls(wall, "aaaaa", fail)
    await call(wall, "c", limited)
    await asyncio.sleep(700)
    await calls(wall, "b" * 40)
    assert not wall._runtime.dep("d").admission.router.lone.throttles.unsettled


@pytest.mark.parametrize(("failing", "ref"), [("a", None), (None, "for calls with no tenant")])
async def test_the_event_says_when_a_breaker_is_for_calls_with_no_tenant(failing, ref):
    wall, refs = wall_with(), []
    wall.listen(lambda event: event.kind == "breaker" and refs.append(event.ref))
    await calls(wall, "b")
    await calls(wall, [failing] * 5, fail)
    assert refs == [ref]


def taking(seconds, then=ok):
    async def work():
        await asyncio.sleep(seconds)
        return await then()

    return work


async def test_a_tenant_cannot_keep_it_open_by_making_every_probe_slow():
    wall = wall_with(breaker={"slow_after": 1})
    await calls(wall, "bcdef", fail)
    for _ in range(2):
        await asyncio.sleep(30)
        await call(wall, "a", taking(2))
    assert await calls(wall, "bca") == ["ok", "ok", "circuit_open"]


async def test_the_late_end_of_a_tenants_slow_call_admits_no_second_probe():
    wall = wall_with(breaker={"slow_after": 1})
    await calls(wall, "b")
    (late,) = await start(call(wall, "a", taking(40)))
    await calls(wall, "aaaaa", fail)
    await calls(wall, "bcdef", fail)
    await asyncio.sleep(30)
    await start(call(wall, "b", hang))
    assert (await late, await call(wall, "c")) == ("ok", "circuit_open")


@pytest.mark.parametrize("then", [ok, fail])
async def test_a_call_from_before_a_tenants_breaker_opened_is_not_its_probe(then):
    wall = wall_with()
    await calls(wall, "b")
    (late,) = await start(call(wall, "a", taking(20, then)))
    await calls(wall, "aaaaa", fail)
    await late
    assert await call(wall, "a") == "circuit_open"
    await asyncio.sleep(11)
    assert await call(wall, "a") == "ok"


async def test_cancelling_a_call_from_before_a_tenants_breaker_opened_admits_no_second_probe():
    wall = wall_with()
    await calls(wall, "b")
    (old,) = await start(call(wall, "a", hang))
    await calls(wall, "aaaaa", fail)
    await asyncio.sleep(30)
    await start(call(wall, "a", hang))
    old.cancel()
    await asyncio.wait([old])
    assert await call(wall, "a") == "circuit_open"


@pytest.mark.parametrize("between", ["", "b"])
async def test_failures_from_before_a_tenants_breaker_closed_do_not_open_it_again(between):
    wall = wall_with()
    await calls(wall, "b")
    late = await start(*(call(wall, "a", taking(40 + n, fail)) for n in range(5)))
    await calls(wall, "aaaaa", fail)
    await asyncio.sleep(30)
    assert await calls(wall, "aa", taking(1)) == ["ok", "ok"]
    for task in late:
        assert await task == "failed"
        await calls(wall, between)
    assert await call(wall, "a") == "ok"
    assert await calls(wall, "aaaaaa", fail) == ["failed"] * 5 + ["circuit_open"]


async def test_a_tenants_breaker_is_forgotten_once_it_has_closed_and_its_old_calls_have_ended():
    wall = wall_with()
    await calls(wall, "b")
    (old,) = await start(call(wall, "a", taking(40)))
    await calls(wall, "aaaaa", fail)
    await asyncio.sleep(30)
    await calls(wall, "aa")
    await old
    await calls(wall, "a" + "b" * 40)
    assert not wall._runtime.dep("d").admission.router.lone.throttles.unsettled


async def test_one_stray_failure_on_another_model_does_not_cut_a_tenant_off_from_it():
    wall = wall_with(**MODELS)
    for model in ("large", "large", "small", "large", "large"):
        await call(wall, "b", skill=model)
        await call(wall, "a", fail, model)
    assert [await call(wall, "a", skill=s) for s in ("large", "small")] == ["circuit_open", "ok"]


@pytest.mark.parametrize("probe", [fail, taking(2)], ids=["fails", "is slow"])
async def test_a_probe_that_is_bad_for_its_tenant_leaves_the_models_probe_to_another(probe):
    wall = wall_with(breaker={"slow_after": 1}, **MODELS)
    await call(wall, "b", skill="small")
    await calls(wall, "aaaaa", fail, "large")
    await calls(wall, "bcdef", fail, "large")
    assert await call(wall, "z", skill="large") == "circuit_open"
    await asyncio.sleep(30)
    assert await call(wall, "a", probe, "large") != "circuit_open"
    assert await calls(wall, "za", skill="large") == ["ok", "circuit_open"]


async def test_a_peer_that_cannot_be_reached_is_nobodys_own_affair():
    wall = wall_with(peers=["http://a"], retry=False)
    await calls(wall, "b")
    await calls(wall, "aaaaa", lambda: fail(Failure(Fault.NOT_SENT)))
    assert (await call(wall, "b"), breaker(wall)) == ("circuit_open", "open")


async def test_turning_the_breaker_off_lets_a_tenant_back_in():
    wall = wall_with()
    await calls(wall, "b")
    await calls(wall, "aaaaa", fail)
    wall.reload({"dependency": {"d": {"breaker": False}}})
    assert await calls(wall, "a" * 9, fail) == ["failed"] * 9


async def test_a_tenant_is_told_that_the_breaker_is_its_own_and_when_to_come_back():
    wall = wall_with()
    await calls(wall, "b")
    await calls(wall, "aaaaa", fail)
    await asyncio.sleep(10)
    with wall.tenant("a"):
        out = await wall["d"].attempt(ok)
        assert out.reason == "5 failures in a row, for this tenant alone"
        assert out.retry_after_ms == pytest.approx(20_000, abs=10)
        await asyncio.sleep(20)
        await start(wall["d"].call(hang))
        assert (await wall["d"].attempt(ok)).retry_after_ms == 1000


@pytest.mark.parametrize(("between", "third"), [(0, "throttled"), (11, "ok")])
async def test_a_429_widens_the_rest_only_of_one_that_is_still_running(between, third):
    wall = wall_with(retry=False)
    await call(wall, "a", limited)
    await asyncio.sleep(between)
    await call(wall, "b", limited)
    assert await call(wall, "c") == third


async def test_a_success_that_began_before_a_429_does_not_show_that_it_was_one_tenants():
    wall = wall_with(retry=False)
    (earlier,) = await start(call(wall, "c", taking(1)))
    await call(wall, "a", limited)
    await earlier
    await call(wall, "b", limited)
    assert await call(wall, "c") == "throttled"


async def test_a_lone_tenants_429_does_not_narrow_a_rest_that_is_everyones():
    wall = wall_with(retry=False)
    (late,) = await start(call(wall, "a", taking(1, limited)))
    unavailable = Failure(Fault.GATEWAY, retry_after=10)
    unavailable.rests = True
    await call(wall, "a", lambda: fail(unavailable))
    await late
    assert await call(wall, "b") == "throttled"


@pytest.mark.parametrize(
    ("scope", "rested"),
    [
        (WHOLE, ["large", "small"]),
        (BlameScope(None, "large"), ["large"]),
        (BlameScope("a", "large"), []),
    ],
)
async def test_another_process_rests_only_the_scope_that_met_its_429(scope, rested):
    wall = wall_with(**MODELS)
    router = wall._runtime.dep("d").admission.router
    rest, _ = router.scopes.rest_from_fleet(router.lone, scope, clock())
    rest.extend(10, 10, clock())
    assert [s for s in ("large", "small") if await call(wall, None, skill=s) != "ok"] == rested


async def test_a_rest_is_announced_when_it_begins_and_when_it_grows():
    wall, events = wall_with(retry=False), []
    wall.listen(lambda e: e.kind == "rest" and events.append((e.state, e.tenant, e.seconds)))
    await calls(wall, "b")
    rests = [(1, 10), (2, 3), (3, 20)]
    work = [taking(at, partial(fail, RateLimited(retry_after=rest))) for at, rest in rests]
    await asyncio.gather(*(call(wall, "a", fn) for fn in work))
    assert events == [("resting", "a", pytest.approx(10)), ("extended", "a", pytest.approx(20))]


async def test_a_success_on_another_peer_does_not_show_that_a_429_was_one_tenants():
    pool = Pool(2)
    pool.does[A] = RateLimited(retry_after=10)
    for tenant, url in [("a", A), ("c", B), ("b", A)]:
        with pool.wall.tenant(tenant):
            await pool.call(url)
        await asyncio.sleep(0.1)
    with pool.wall.tenant("c"):
        assert [(await pool.call(url)).executed for url in (A, B)] == ["no", "yes"]
    assert len(pool.sent) == 4


async def test_a_lone_tenant_that_calls_another_skill_keeps_the_dependencys_breaker():
    wall = wall_with()
    await calls(wall, "aaaaa", fail, "write")
    assert (await call(wall, "a", skill="read"), breaker(wall)) == ("circuit_open", "open")


async def test_a_tenant_that_is_still_running_its_first_call_is_someone_else():
    wall = wall_with()
    await start(call(wall, "b", hang))
    await calls(wall, "aaaaa", fail)
    assert breaker(wall) == "closed"


async def test_a_success_after_a_tenants_failed_probe_closes_the_breaker_for_all():
    wall = wall_with()
    await calls(wall, "bcdef", fail)
    for fn in (fail, ok):
        await asyncio.sleep(30)
        await call(wall, "a", fn)
    assert (breaker(wall), await call(wall, "a")) == ("closed", "ok")


@pytest.mark.parametrize(
    ("failures", "failing", "state"),
    [(2, "ab", "open"), (3, "aab", "open"), (1, "a", "closed"), (8, "aaaaaabc", "open")],
)
async def test_how_many_failures_of_others_make_it_an_outage(failures, failing, state):
    wall = wall_with(breaker={"failures": failures})
    await calls(wall, "abc")
    await calls(wall, failing, fail)
    assert breaker(wall) == state


async def test_a_local_functions_unsent_calls_may_be_one_tenants_affair():
    wall = wall_with(retry=False)
    await calls(wall, "b")
    await calls(wall, "aaaaa", lambda: fail(Failure(Fault.NOT_SENT)))
    assert await calls(wall, "ba") == ["ok", "circuit_open"]


async def test_a_borrowed_slot_is_no_way_round_a_tenants_own_breaker():
    wall = wall_with()

    async def outer():
        for _ in range(5):
            await calls(wall, "a", fail)
            await calls(wall, "b")
        assert await calls(wall, "ab") == ["circuit_open", "ok"]

    assert await call(wall, "a", outer) == "ok"
