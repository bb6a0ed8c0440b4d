import asyncio
from itertools import pairwise

import pytest

import seawall
from seawall import Seawall
from seawall.integrations.tools import run_tools
from tests.engine.helpers import Backend, clock, fail, ok, wall_with

pytestmark = pytest.mark.virtual

A, B = "http://127.0.0.1:1", "http://127.0.0.1:2"


@pytest.mark.parametrize(
    ("error", "idempotent", "calls", "executed"),
    [
        (ConnectionError(), True, 3, "unknown"),
        (TimeoutError(), True, 3, "unknown"),
        (seawall.Transient(), True, 3, "unknown"),
        (seawall.Transient(executed="no"), False, 3, "no"),
        (seawall.RateLimited(executed="no"), False, 3, "no"),
        (ConnectionError(), False, 1, "unknown"),
        (ConnectionRefusedError(), False, 1, "unknown"),
        (seawall.RateLimited(), False, 1, "unknown"),
        (ValueError(), True, 1, "unknown"),
        (seawall.Permanent(executed="no"), True, 1, "no"),
    ],
)
async def test_only_safe_work_is_repeated(error, idempotent, calls, executed):
    backend = Backend(*[error] * 9)
    out = await wall_with(idempotent=idempotent)["d"].attempt(backend)
    assert (backend.calls, out.executed, out.error) == (calls, executed, error)


async def test_a_key_does_not_make_a_call_idempotent():
    backend = Backend(ConnectionError)
    await wall_with()["d"].options(key="k").attempt(backend)
    assert backend.calls == 1


async def test_back_off_doubles_with_jitter_and_holds_no_slot():
    wall = wall_with(idempotent=True, slots=1, retry={"attempts": 4, "max": 3})
    backend = Backend(*[ConnectionError] * 3)
    task = asyncio.create_task(wall["d"].call(backend))
    await asyncio.sleep(0.1)
    assert wall.status()["d"].in_flight == 0
    assert await task == "ok"
    gaps = [later - earlier for earlier, later in pairwise(backend.times)]
    assert all(most / 2 <= gap < most for gap, most in zip(gaps, (1, 2, 3), strict=True))


async def test_no_retry_runs_past_the_deadline():
    wall, backend, before = wall_with(idempotent=True), Backend(ConnectionError), clock()
    with wall.budget(seconds=0.4), pytest.raises(ConnectionError):
        await wall["d"].call(backend)
    assert (backend.calls, clock()) == (1, before)


async def test_the_key_is_the_same_on_every_attempt():
    seen = []

    async def flaky():
        seen.append((seawall.current().attempt, seawall.current().key))
        raise ConnectionError

    await wall_with(idempotent=True)["d"].attempt(flaky)
    assert seen == [(number, seen[0][1]) for number in (1, 2, 3)]


async def test_the_bucket_keeps_retries_a_share_of_traffic():
    wall, backend = wall_with(idempotent=True, breaker=False), Backend(*[ConnectionError] * 9999)
    tasks = []
    for _ in range(500):
        tasks.append(asyncio.create_task(wall["d"].attempt(backend)))
        await asyncio.sleep(0.01)
    await asyncio.gather(*tasks)
    assert 550 < backend.calls < 620


async def test_the_bucket_lets_rare_calls_retry():
    wall = wall_with(idempotent=True, breaker=False)
    for _ in range(50):
        assert await wall["d"].call(Backend(ConnectionError, ConnectionError)) == "ok"
        await asyncio.sleep(60)


@pytest.mark.parametrize("rewraps", [False, True])
@pytest.mark.parametrize("names", ["abc", "aaa"])
@pytest.mark.parametrize(("retries", "calls"), [(None, 3), (1, 2), (0, 1)])
async def test_three_layers_do_not_multiply(retries, calls, names, rewraps):
    wall = Seawall({"defaults": {"idempotent": True}})
    backend = Backend(*[ConnectionError] * 99)

    async def layer(depth):
        inner = (backend,) if depth == 2 else (layer, depth + 1)
        if not rewraps:
            return await wall[names[depth]].call(*inner)
        await wall[names[depth]].attempt(*inner)
        raise seawall.Transient

    with wall.budget(retries=retries), pytest.raises((ConnectionError, seawall.Transient)):
        await layer(0)
    assert backend.calls == calls


async def test_an_earlier_unknown_is_never_reported_as_not_executed():
    backend = Backend(ConnectionError, *[seawall.Transient(executed="no")] * 2)
    assert (await wall_with(idempotent=True)["d"].attempt(backend)).executed == "unknown"


async def test_an_unsent_call_goes_straight_to_another_peer():
    wall, seen, before = wall_with(idempotent=True, peers=[A, B]), [], clock()

    async def first_refuses():
        seen.append(seawall.current().peer)
        if len(seen) == 1:
            raise ConnectionRefusedError

    await wall["d"].call(first_refuses)
    assert (sorted(seen), clock()) == ([A, B], before)


async def test_a_throttled_peer_rests_for_as_long_as_it_asks():
    wall = wall_with()
    out = await wall["d"].attempt(fail, seawall.RateLimited(retry_after=7))
    assert (out.status, out.retry_after_ms) == ("throttled", 7000)
    await asyncio.sleep(3)
    with pytest.raises(seawall.Throttled) as refused:
        await wall["d"].call(ok)
    assert refused.value.outcome.retry_after_ms == 4000
    await asyncio.sleep(4)
    assert await wall["d"].call(ok) == "ok"


async def test_a_rest_doubles_without_retry_after_and_is_capped_with_it():
    wall, throttles = wall_with(), []
    for error in [seawall.RateLimited()] * 7 + [seawall.RateLimited(retry_after=9999)]:
        throttles.append((await wall["d"].attempt(fail, error)).retry_after_ms // 1000)
        await asyncio.sleep(throttles[-1])
    assert throttles == [1, 2, 4, 8, 16, 30, 30, 60]
    assert wall.status()["d"].breaker == "closed"


async def test_a_retry_waits_out_the_rest():
    backend = Backend(seawall.RateLimited(retry_after=5, executed="no"))
    assert await wall_with()["d"].call(backend) == "ok"
    assert 5 <= backend.times[1] - backend.times[0] < 5.5


async def test_a_model_hears_of_a_long_rest_at_once():
    async def search():
        raise seawall.RateLimited(retry_after=30)

    wall = Seawall({"defaults": {"idempotent": True, "timeout": 5}})
    call = {"type": "tool_use", "id": "1", "name": "search", "input": {}}
    before = clock()
    (result,) = await run_tools(wall, [call], {"search": search})
    assert ("Try again in about 30 s" in result["content"], clock()) == (True, before)


async def test_own_codes_reclassify_an_error():
    class Coded(Exception):
        code = "UPSTREAM_TIMEOUT"

    wall = wall_with(idempotent=True, errors={"transient": ["UPSTREAM_TIMEOUT"]})
    assert await wall["d"].call(Backend(Coded)) == "ok"


@pytest.mark.parametrize("header", ["soon", "", float("inf")])
async def test_an_unreadable_retry_after_gives_the_default_rest(header):
    async def throttled():
        raise seawall.RateLimited(retry_after=header)

    out = await wall_with()["d"].attempt(throttled)
    assert (out.status, out.retry_after_ms) == ("throttled", 1000)


async def test_a_wall_that_closes_during_a_back_off_sends_no_retry():
    wall, backend = wall_with(idempotent=True), Backend(seawall.RateLimited(retry_after=5))
    call = asyncio.create_task(wall["d"].attempt(backend))
    await asyncio.sleep(1)
    wall.close()
    assert ((await call).status, backend.calls) == ("throttled", 1)


async def test_a_rest_may_be_longer_than_an_attempts_timeout():
    backend = Backend(seawall.RateLimited(retry_after=5))
    assert await wall_with(idempotent=True, timeout=1)["d"].call(backend) == "ok"


async def test_a_caller_that_cannot_outwait_a_rest_is_refused_at_once():
    wall = wall_with(retry=False, rate="100/s")
    await wall["d"].attempt(fail, seawall.RateLimited(retry_after=10))
    began = clock()
    with wall.budget(seconds=5):
        assert ((await wall["d"].attempt(ok)).status, clock()) == ("throttled", began)


async def test_listeners_are_told_of_a_retry_and_its_delay():
    wall, backend, events = wall_with(idempotent=True, peers=[A]), Backend(ConnectionError), []
    wall.listen(events.append)
    await wall["d"].call(backend)
    (event,) = events
    assert (event.kind, event.peer, event.status) == ("retry", A, "failed")
    assert event.seconds == pytest.approx(backend.times[1] - backend.times[0], abs=1e-3)


async def test_work_that_may_have_run_backs_off_even_if_another_peer_is_free():
    backend = Backend(ConnectionError)
    await wall_with(idempotent=True, peers=[A, B])["d"].call(backend)
    assert backend.times[1] - backend.times[0] >= 0.5


async def test_a_retry_waits_when_the_other_peer_rests_too():
    backend = Backend(*(seawall.RateLimited(retry_after=5) for _ in "ab"))
    wall = wall_with(idempotent=True, peers=[A, B])
    await wall["d"].options(idempotent=False).attempt(backend)
    assert await wall["d"].call(backend) == "ok"


async def test_a_retry_that_may_have_run_is_not_reported_as_not_executed():
    backend = Backend(seawall.Transient(executed="no"), ConnectionError)
    assert (await wall_with()["d"].attempt(backend)).executed == "unknown"


@pytest.mark.parametrize("inner", [(ok,), (fail, ValueError)], ids=["succeeds", "fails once"])
@pytest.mark.parametrize("depth", [1, 2])
async def test_a_nested_call_that_was_not_retried_leaves_the_outer_its_retries(inner, depth):
    wall = wall_with(idempotent=True)

    async def layer(depth):
        await (wall["middle"].attempt(layer, 1) if depth > 1 else wall["inner"].attempt(*inner))
        raise ConnectionError

    assert (await wall["d"].attempt(layer, depth)).attempts == 3
