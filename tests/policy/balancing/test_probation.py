"""What puts a peer on probation, what counts as a probe, and what orders the peers meanwhile."""

import asyncio
from collections import Counter

import pytest

from seawall import RateLimited
from seawall._policy.balancing.baseline import PoolBaseline
from seawall._policy.faults import Fault
from tests.engine.helpers import clock
from tests.policy.balancing.pool import A, B, C, Pool
from tests.policy.balancing.test_ejection import FAIL, play

pytestmark = pytest.mark.virtual


async def warm(size=3, usual=1, **settings):
    """An idle pool that knows its usual latency."""
    pool = Pool(size, **settings)
    pool.usual = usual
    for url in pool.urls:
        await pool.pinned(url, 8)
    return pool


def chosen(pool, avoid=()):
    """The peer that the next call would go to."""
    return pool.router.chooser.choose(None, None, avoid, pool.router.ejector.held, clock()).url


async def give_up_on(pool, url, after):
    pool.does[url] = 1e6
    task = asyncio.create_task(pool.call(url))
    await asyncio.sleep(after)
    task.cancel()
    await asyncio.wait([task])


@pytest.mark.parametrize(
    ("script", "doubt"),
    [
        ([FAIL, FAIL, 1, FAIL, FAIL], ""),
        ([FAIL, FAIL, 9], "3 bad calls in a row; the last took 9 s, against a median of 1 s"),
        ([9, 9, FAIL], "3 bad calls in a row; the last failed"),
        ([FAIL] * 3 + [1, FAIL, 1], "3 bad calls in a row; the last failed"),
        ([FAIL] * 3 + [3, 3], ""),
        ([FAIL] * 3 + [1, 1, FAIL], ""),
        ([9] * 3 + [3, 3], "3 bad calls in a row; the last took 9 s, against a median of 1 s"),
        ([9] * 3 + [1.5, 1.5], ""),
    ],
)
async def test_what_begins_and_ends_it(script, doubt):
    pool = await warm(size=5)
    for does in script:
        await asyncio.sleep(0.1)
        await play(pool, B, does)
    assert pool.peer(B).doubt == doubt


async def test_when_the_others_fail_too_it_takes_a_longer_run():
    pool = await warm(breaker=False)
    for url in (A, C):
        await play(pool, url, *[FAIL, 1] * 8)
    await play(pool, B, *[FAIL] * 3)
    assert not pool.peer(B).doubt
    await play(pool, B, *[FAIL] * 5)
    assert pool.peer(B).doubt


@pytest.mark.parametrize(("after", "is_doubted"), [(1.5, False), (10, True)])
async def test_a_probe_that_is_given_up_on_has_failed_only_if_it_had_time(after, is_doubted):
    pool = await warm()
    await play(pool, B, *[FAIL] * 3)
    await asyncio.sleep(1)
    await play(pool, B, 1)
    await give_up_on(pool, B, after)
    await play(pool, B, 1)
    assert bool(pool.peer(B).doubt) is is_doubted


@pytest.mark.parametrize(("after", "least", "most"), [(0.1, 0.99, 1.01), (50, 1.05, 1.2)])
async def test_a_call_that_is_given_up_on_counts_as_a_little_slow_at_most(after, least, most):
    pool = await warm()
    await give_up_on(pool, B, after)
    assert least < pool.peer(B).latency < most


@pytest.mark.parametrize("usual", [0.1, 10])
async def test_the_wait_for_a_probe_is_shown_and_failures_from_before_do_not_add_to_it(usual):
    pool = await warm(usual=usual, breaker=False, routing={"doubt": {"probe_after": 2}})
    pool.does[B] = FAIL
    await asyncio.gather(*(pool.call(B) for _ in range(6)))
    await asyncio.sleep(usual)
    left = pool.peer(B).next_probe
    assert left == pytest.approx(max(2 * usual, 8) - usual)
    await asyncio.sleep(left - 0.01)
    assert chosen(pool) != B
    await asyncio.sleep(0.02)
    assert chosen(pool) == B
    await play(pool, B, usual)
    assert chosen(pool) == B


async def test_a_probe_waits_while_a_peer_works_off_older_calls():
    pool = await warm(size=5, routing={"doubt": {"probe_after": 1, "overdue": 9}})
    pool.does[B] = iter([5, 5, 5, 20, 50]).__next__
    calls = [asyncio.create_task(pool.call(B)) for _ in range(5)]
    await calls[3]
    await asyncio.sleep(3)
    assert chosen(pool) != B
    await asyncio.sleep(2)
    assert chosen(pool) == B


@pytest.mark.parametrize(
    ("illness", "concern", "rates"),
    [
        (3.5, "slow", (0, 0, 0)),
        (1e6, "slow", (0, 0.36, 0)),
        (FAIL, "failing", (0.36, 0, 0)),
        (lambda: RateLimited(retry_after=0), "throttled", (0, 0, 0.36)),
    ],
)
async def test_short_of_probation_each_kind_of_trouble_costs_a_peer_its_turn(
    illness, concern, rates
):
    pool = await warm(timeout=3.6, routing={"doubt": False})
    await play(pool, B, *[illness] * (2 if any(rates) else 6))
    peer = pool.peer(B)
    shown = peer.failure_rate, peer.timeout_rate, peer.throttle_rate
    assert (peer.concern, shown) == (concern, pytest.approx(rates, abs=0.01))
    assert B not in [chosen(pool) for _ in range(20)]


async def test_one_very_slow_call_weighs_as_much_as_all_before_it():
    pool = await warm()
    await play(pool, B, 27)
    assert pool.peer(B).latency == pytest.approx(3, rel=0.05)


async def test_a_peer_that_owes_an_answer_loses_to_a_busier_one_that_does_not():
    pool = await warm(size=2)
    pool.does[B] = 1e6
    tasks = [asyncio.create_task(pool.call(B))]
    await asyncio.sleep(3)
    tasks += [asyncio.create_task(pool.call(A)) for _ in range(3)]
    await asyncio.sleep(0.1)
    assert chosen(pool) == A


async def test_long_calls_that_a_later_one_has_overtaken_are_not_overdue():
    pool = await warm()
    pool.does[B] = 30
    long = [asyncio.create_task(pool.call(B)) for _ in range(3)]
    await asyncio.sleep(0.1)
    await play(pool, B, 1)
    await asyncio.sleep(20)
    chosen(pool)
    assert (pool.peer(B).doubt, pool.peer(B).in_flight) == ("", len(long))


async def test_a_retry_goes_to_another_peer_though_that_one_costs_more():
    pool = await warm(size=2, retry={"base": 0}, idempotent=True)
    pool.does = {A: Fault.GATEWAY, B: 0.9}
    busy = [asyncio.create_task(pool.call(B)) for _ in range(20)]
    await asyncio.sleep(0.1)
    out = await pool.call()
    assert (out.peer, out.attempts) == (B, 2)
    await asyncio.gather(*busy)


async def test_a_tripped_peer_that_the_cap_keeps_in_comes_after_one_that_is_only_doubted():
    pool = await warm(size=2, ejection={"max_share": 0})
    await play(pool, A, *[FAIL] * 6)
    pool.does[B] = 0.5
    busy = [asyncio.create_task(pool.call(B)) for _ in range(40)]
    await asyncio.sleep(0.01)
    pool.router.probations.begin(pool.router.peers.by_url[B], "a test", False, clock())
    assert (chosen(pool), pool.peer(A).spared) == (B, 1)
    await asyncio.gather(*busy)


async def test_a_cut_by_the_budget_is_judged_by_the_pools_latency_and_not_the_slow_peers_own():
    pool = await warm(size=6)
    await pool.pinned(A, 40)
    await play(pool, B, 30, 30, 30)
    assert pool.router.is_slow(pool.router.peers.by_url[B], 5)


async def test_a_large_pool_draws_its_pairs_evenly():
    pool = Pool(20)
    counts = Counter(chosen(pool) for _ in range(1000))
    assert (len(counts), max(counts.values()) < 80) == (20, True)


async def test_a_retry_is_not_spent_on_the_probe_of_a_doubted_peer():
    pool = await warm(breaker=False)
    await play(pool, B, *[FAIL] * 3)
    await asyncio.sleep(60)
    failed_on = [pool.router.peers.by_url[A]]
    assert (chosen(pool), chosen(pool, failed_on)) == (B, C)


def test_a_peer_is_measured_against_the_others_that_are_not_doubted():
    baseline = PoolBaseline()
    for _ in range(30):
        for peer, latency in (("a", 1), ("b", 9), ("c", 1), ("d", None)):
            baseline.add(peer, latency)
    assert baseline.of_others("a", doubted="bd") == (1, 0)
    assert baseline.of_others("c", doubted="") == (9, pytest.approx(5.8, abs=0.1))


def test_the_usual_latency_follows_a_fall_at_once_and_a_rise_slowly():
    baseline, usual = PoolBaseline(), []
    for latency, calls in ((2, 1500), (8, 200), (8, 6000), (0.01, 128)):
        for _ in range(calls):
            baseline.add("a", latency)
        usual.append((baseline.median, round(baseline.usual), round(baseline.queued_after, 1)))
    assert [row[:2] for row in usual] == [(2, 2), (8, 2), (8, 8), (0.01, 0)]
    assert (usual[0][2], usual[-1][2], baseline.slow_after(4)) == (4, 0.1, 0.1)


async def test_a_difference_within_the_pools_scatter_costs_nothing():
    pool = Pool(2)
    for url, scale in ((A, 1), (B, 1.1)) * 10:
        await play(pool, url, *(scale * latency for latency in (0.25, 4, 0.5, 2, 1)))
    assert [pool.peer(url).factors["slow"] for url in (A, B)] == [1, 1]
