import asyncio
from random import Random

import pytest

from seawall import RateLimited
from seawall._policy.faults import Fault
from seawall._util.clock import now
from tests.policy.balancing.pool import A, B, C, D, Pool
from tests.policy.balancing.test_overload_signs import Call

pytestmark = pytest.mark.virtual


async def test_an_added_peer_gets_its_share_and_a_removed_one_finishes_its_calls():
    pool = Pool(2)
    await pool.traffic(30)
    pool.wall["d"].add_peer(C)
    pool.urls.append(C)
    assert (await pool.traffic(30))[C] > 0.25
    running = asyncio.create_task(pool.call(A))
    await asyncio.sleep(0.1)
    pool.wall["d"].remove_peer(A)
    assert (await pool.traffic(30))[A] == 0
    assert running.result().ok


async def test_a_peer_removed_and_added_again_does_not_get_its_slots_twice():
    pool = Pool(2, slots=2, wait=0)
    first = [asyncio.create_task(pool.call()) for _ in range(4)]
    await asyncio.sleep(0.1)
    pool.wall["d"].remove_peer(A)
    pool.wall["d"].add_peer(A)
    assert (await pool.call()).status == "busy"
    assert pool.peer(A).in_flight == 2
    await asyncio.gather(*first)
    assert (await pool.call(A)).ok


async def test_adding_a_peer_serves_those_who_wait():
    pool = Pool(2, slots=1, wait=30)
    pool.usual = 20
    calls = [asyncio.create_task(pool.call()) for _ in range(3)]
    await asyncio.sleep(1)
    pool.wall["d"].add_peer(C)
    assert (await calls[2]).peer == C


async def test_a_removed_peers_failures_open_nothing():
    pool = Pool(2, timeout=2)
    pool.does[A] = 1e6
    calls = [asyncio.create_task(pool.call(A)) for _ in range(6)]
    await asyncio.sleep(1)
    pool.wall["d"].remove_peer(A)
    await asyncio.gather(*calls)
    assert not pool.events


async def test_the_score_follows_the_identity_and_not_the_url():
    pool = Pool(breaker=False)

    def identify(url, identity):
        pool.dep.admission.update(lambda r: r.identify(r.peers.by_url[url], identity, now()), now())

    pool.does[B] = Fault.TRANSIENT
    await pool.pinned(B, 4)
    identify(B, "flaky")
    assert (pool.peer(B).identity, pool.peer(B).concern) == ("flaky", "failing")
    pool.wall["d"].remove_peer(B)
    pool.wall["d"].add_peer(D)
    identify(D, "flaky")
    assert pool.peer(D).doubt
    assert pool.peer(D).failure_rate > 0.5
    identify(D, "another")
    assert (pool.peer(D).doubt, pool.peer(D).cost) == ("", 1)


async def test_when_all_peers_rest_the_caller_hears_the_earliest_expiry():
    pool = Pool()
    for url, seconds in ((A, 30), (B, 10), (C, 20)):
        pool.does[url] = RateLimited(retry_after=seconds, executed="no")
        await pool.call(url)
    outcome = await pool.call()
    assert (outcome.status, outcome.executed, outcome.attempts) == ("throttled", "no", 0)
    assert outcome.retry_after_ms == pytest.approx(10_000, abs=50)


async def test_a_hedge_wins_on_another_peer_and_the_loser_is_cancelled_and_avoided():
    pool, rng = Pool(hedge=True, idempotent=True, retry=True), Random(1)
    pool.usual = lambda: rng.uniform(0.8, 1.2)
    await pool.traffic(30)
    pool.does[B] = 1e6
    share = (await pool.traffic(200))[B]
    outcomes = await asyncio.gather(*pool.tasks)
    await asyncio.sleep(1)
    assert all(outcome.ok for outcome in outcomes)
    assert pool.wall.status()["d"].hedges > 0
    assert pool.wall.status()["d"].in_flight == 0
    assert share < 0.1
    assert (pool.peer(B).concern, pool.peer(B).ejections) == ("slow", 0)


async def test_a_call_that_is_not_idempotent_is_never_hedged():
    pool = Pool(hedge={"after": 0.1}, retry=True)
    await pool.call()
    assert len(pool.sent) == 1


async def test_hedges_are_paid_from_the_retry_budget():
    budget = {"burst": 3, "ratio": 0, "per_second": 0}
    pool = Pool(hedge={"after": 0.1}, idempotent=True, retry={"budget": budget})
    await asyncio.gather(*(pool.call() for _ in range(10)))
    assert len(pool.sent) == 13


async def test_an_ejected_peer_that_is_removed_and_added_again_starts_clean():
    pool = Pool()
    pool.does[A] = 100
    running = asyncio.create_task(pool.call(A))
    await asyncio.sleep(0.1)
    pool.does[A] = Fault.TRANSIENT
    await pool.pinned(A, 5)
    pool.wall["d"].remove_peer(A)
    pool.wall["d"].add_peer(A)
    peer = pool.peer(A)
    assert (peer.breaker, peer.doubt, peer.failure_rate, peer.in_flight) == ("closed", "", 0, 1)
    await running


async def test_the_last_peer_of_a_pool_is_on_no_probation_and_has_the_plain_breaker():
    pool = Pool(2, ejection={"gateway_failures": 2})
    await pool.pinned(B, 10)
    pool.does[A] = Fault.TRANSIENT
    await pool.pinned(A, 3)
    pool.wall["d"].remove_peer(B)
    assert (pool.peer(A).doubt, pool.peer(A).pool_latency) == ("", None)
    for does in (1, *[Fault.GATEWAY] * 4):
        pool.does[A] = does
        await pool.call()
    assert pool.breakers() == ["closed"]


async def test_verifying_the_same_card_again_keeps_the_score():
    pool = Pool(breaker=False)
    pool.does[B] = Fault.TRANSIENT
    for _ in range(3):
        await pool.call(B)
        pool.router.identify(pool.router.peers.by_url[B], "flaky", now())
    assert pool.peer(B).doubt


async def test_work_that_belongs_to_a_removed_peer_does_not_go_to_the_one_that_is_left():
    pool = Pool(2)
    owner = pool.router.peers.by_url[A]
    pool.wall["d"].remove_peer(A)
    holder, request = Call(), Call(pin=owner)
    assert pool.router.seat(holder, request, now())
    assert holder.peer is owner
