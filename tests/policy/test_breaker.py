"""What a breaker counts, and when a count starts over."""

import asyncio

import pytest

from seawall._policy.faults import Fault
from tests.engine.helpers import start
from tests.policy.balancing.pool import A, Pool

pytestmark = pytest.mark.virtual

#: One letter for each way in which a call ends.
ENDINGS = {".": 1, "s": 3, "f": Fault.TRANSIENT, "g": Fault.GATEWAY, "n": Fault.NOT_SENT}
SLOW = {"slow_after": 2, "window": 10}


async def play(pool, script):
    for letter in script:
        pool.does[A] = ENDINGS[letter]
        await pool.call(A)
    return pool.peer(A)


@pytest.mark.parametrize(
    ("breaker", "script", "cause"),
    [
        (SLOW, "s.s.s.s...", ""),
        (SLOW, "s.s.s.s.s.", "5 of the last 10 calls took over 2 s"),
        (SLOW, "ssss" + "." * 10 + "ssss", ""),
        (SLOW, "." * 30 + "sssss", "5 of the last 10 calls took over 2 s"),
        ({"window": 10}, "." * 30 + "f.f.f.f.f", "5 of the last 10 calls failed"),
        ({"window": 10}, "." * 6 + "ff.ff.f", "5 of the last 10 calls failed"),
        ({}, "nnnnfn", ""),
        ({}, "nnnn.n", ""),
    ],
)
async def test_what_trips_it(breaker, script, cause):
    assert (await play(Pool(1, breaker=breaker), script)).cause == cause


async def test_once_it_has_closed_the_failures_that_opened_it_count_no_more():
    pool = Pool(1)
    await play(pool, "fffff")
    await asyncio.sleep(30)
    peer = await play(pool, ".ffff")
    assert (peer.breaker, peer.cause) == ("closed", "")


async def test_a_slow_probe_opens_it_again():
    pool = Pool(1, breaker=SLOW)
    await play(pool, "fffff")
    await asyncio.sleep(30)
    assert (await play(pool, "s")).cause == "the probe was slow"


async def test_a_reload_that_sets_slow_after_applies_to_a_peer_that_has_been_healthy():
    pool = Pool(1)
    await play(pool, "." * 30)
    pool.wall.reload({"dependency": {"d": pool.keys | {"breaker": SLOW}}})
    assert (await play(pool, "sssss")).breaker == "open"


@pytest.mark.parametrize(
    ("rule", "script"),
    [
        ("gateway_failures", "gg"),
        ("local_failures", "nn"),
        ("failure_rate", ".f.f.f.f.f"),
        ("slow_rate", ".s.s.s.s.s"),
    ],
)
async def test_a_rule_that_is_not_enforced_starts_its_count_over(rule, script):
    ejection = {"gateway_failures": 2, "local_failures": 2, "enforce": {rule: 0}}
    pool = Pool(breaker=SLOW, ejection=ejection)
    assert [(await play(pool, script)).spared for _ in range(2)] == [1, 2]
    assert pool.peer(A).breaker == "closed"


async def test_cancelling_a_call_from_before_it_opened_admits_no_second_probe():
    pool = Pool(1, timeout=600)
    pool.does[A] = 1e6
    (old,) = await start(pool.call())
    await play(pool, "fffff")
    await asyncio.sleep(30)
    pool.does[A] = 1e6
    await start(pool.call())
    old.cancel()
    await asyncio.wait([old])
    assert (await pool.call()).status == "circuit_open"


@pytest.mark.parametrize(("budget", "state"), [(1.5, "closed"), (3, "open")])
async def test_with_no_history_a_budgets_cut_counts_only_past_slow_after(budget, state):
    pool = Pool(1, breaker=SLOW)
    pool.does[A] = 1e6
    for _ in range(5):
        with pool.wall.budget(seconds=budget):
            await pool.call()
    assert pool.peer(A).breaker == state
