import asyncio
from random import Random

import pytest

from seawall import ConfigError, Seawall
from seawall._policy.faults import Fault
from tests.policy.balancing.pool import A, B, C, D, E, Pool

pytestmark = pytest.mark.virtual

FAIL = Fault.TRANSIENT


async def play(pool, url, *script):
    for does in script:
        pool.does[url] = does
        await pool.call(url)


async def test_five_failures_in_a_row_eject_and_only_pinned_work_still_goes_there():
    pool = Pool()
    await play(pool, B, *[FAIL] * 4, 1, *[FAIL] * 4)
    assert pool.breakers() == ["closed"] * 3
    await play(pool, B, FAIL)
    assert pool.breakers() == ["closed", "open", "closed"]
    del pool.does[B]
    assert (await pool.traffic(20))[B] == 0
    assert (await pool.call(B)).ok
    assert pool.peer(B).breaker == "open"


async def test_gateway_and_local_failures_have_counts_of_their_own():
    pool = Pool(4, ejection={"gateway_failures": 2, "local_failures": 3})
    await play(pool, A, Fault.GATEWAY, FAIL, Fault.GATEWAY, Fault.NOT_SENT, Fault.NOT_SENT, FAIL)
    await play(pool, B, Fault.GATEWAY, Fault.GATEWAY)
    await play(pool, C, *[Fault.NOT_SENT] * 3)
    assert [pool.peer(url).cause for url in (A, B, C)] == [
        "",
        "2 gateway failures in a row",
        "3 calls in a row could not be sent",
    ]


@pytest.mark.parametrize(("min_peers", "state"), [(3, "open"), (4, "closed")])
async def test_the_failure_rate_needs_its_volume_and_its_peers(min_peers, state):
    pool = Pool(ejection={"failure_rate_min_peers": min_peers})
    await play(pool, B, *[1, FAIL] * 9, 1)
    assert pool.peer(B).breaker == "closed"
    await play(pool, B, FAIL)
    assert pool.peer(B).breaker == state


@pytest.mark.parametrize(
    ("size", "others", "every", "ejected"),
    [(5, 40, 4, True), (4, 40, 4, False), (5, 30, 4, False), (5, 40, 20, False)],
    ids=["an outlier", "too few peers", "too few calls", "within the margin"],
)
async def test_the_success_rate_rule(size, others, every, ejected):
    pool = Pool(size, ejection={"success_rate": {"window": 40}})
    for url in pool.urls[1:]:
        await pool.pinned(url, others)
    await play(pool, A, *([1] * (every - 1) + [FAIL]) * (40 // every))
    assert pool.peer(A).cause.startswith("75% of the last 40") is ejected
    assert pool.peer(A).ejections == ejected


async def test_the_ejection_time_grows_to_its_limit_and_decays():
    pool = Pool()
    pool.does[B] = FAIL
    await pool.pinned(B, 5)
    await pool.traffic(430, rate=1)
    del pool.does[B]
    await pool.traffic(130, rate=1)
    assert [round(e.seconds) for e in pool.told("breaker", "open")] == [30, 60, 90, 120, 120, 120]
    await pool.traffic(90, rate=1)
    await pool.stop()
    await play(pool, B, *[FAIL] * 5)
    assert pool.told("breaker", "open")[-1].seconds == 60


async def test_the_time_that_a_probe_hangs_counts_as_served():
    pool = Pool(timeout=40)
    pool.does[B] = FAIL
    await pool.pinned(B, 5)
    pool.does[B] = 1e6
    await pool.traffic(280, rate=1)
    assert [round(e.seconds) for e in pool.told("breaker", "open")] == [30, 30, 50, 80]


async def test_a_lone_peer_has_the_plain_breaker_whatever_ejection_says():
    ejection = {"gateway_failures": 1, "max_share": 0, "enforce": {"failures": 0}}
    pool = Pool(1, ejection=ejection)
    pool.does[A] = Fault.GATEWAY
    await pool.traffic(130)
    assert pool.events[0].reason == "5 failures in a row"
    assert [event.seconds for event in pool.told("breaker", "open")] == [30] * 5
    assert {event.kind for event in pool.events} == {"breaker"}


@pytest.mark.parametrize(
    ("size", "share", "out"), [(2, 0.5, 1), (2, 0.1, 1), (3, 0.5, 1), (6, 0.5, 3), (3, 0, 0)]
)
async def test_the_cap_holds_until_every_peer_has_tripped(size, share, out):
    pool = Pool(size, ejection={"max_share": share})
    for url in pool.urls[:-1]:
        await play(pool, url, *[FAIL] * 5)
    assert pool.breakers().count("open") == out
    assert len(pool.told("peer", "spared")) == size - 1 - out
    assert {(await pool.call()).peer for _ in range(5)} == {pool.urls[-1]}
    await play(pool, pool.urls[-1], *[FAIL] * 5)
    assert pool.breakers() == ["open"] * size
    assert (await pool.call()).status == (await pool.call(A)).status == "circuit_open"


async def test_a_peer_that_the_cap_kept_in_and_that_then_answers_has_not_tripped():
    pool = Pool()
    await play(pool, A, *[FAIL] * 5)
    await play(pool, B, *[FAIL] * 5, 1)
    await play(pool, C, *[FAIL] * 5)
    assert pool.breakers() == ["open", "closed", "closed"]
    assert (await pool.call()).peer == B


@pytest.mark.parametrize("size", [2, 3, 20])
@pytest.mark.parametrize("fault", [FAIL, Fault.NOT_SENT])
async def test_a_dead_pool_opens_after_five_calls_a_peer_and_comes_back_whole(size, fault):
    pool = Pool(size)
    await pool.traffic(20)
    await asyncio.sleep(2)
    pool.usual, calls = fault, 0
    while (await pool.call()).status != "circuit_open":
        calls += 1
    assert calls <= 5 * size + 5
    await pool.traffic(200)
    assert {event.seconds for event in pool.told("breaker", "open")} == {30}
    pool.usual = 1
    await pool.traffic(60)
    assert pool.breakers() == ["closed"] * size
    assert not any(pool.peer(url).doubt for url in pool.urls)


async def test_an_unenforced_detection_is_reported_and_other_rules_still_apply():
    pool = Pool(ejection={"enforce": {"failures": "0%"}})
    await play(pool, A, *[FAIL] * 10)
    assert (pool.peer(A).breaker, pool.peer(A).spared) == ("closed", 2)
    (report,) = pool.told("peer", "spared")
    assert report.reason == "5 failures in a row, but `enforce.failures` is 0%"
    await play(pool, B, *[Fault.GATEWAY] * 5)
    assert pool.peer(B).cause == "5 gateway failures in a row"


async def test_a_rule_is_enforced_for_its_share_of_detections():
    pool = Pool(200, ejection={"max_share": 1, "enforce": {"failures": 0.3}})
    for url in pool.urls:
        await play(pool, url, *[FAIL] * 5)
    assert 40 < pool.breakers().count("open") < 80


async def test_turning_the_breaker_off_lets_ejected_peers_back():
    pool = Pool()
    await play(pool, A, *[FAIL] * 5)
    del pool.does[A]
    pool.wall.reload({"dependency": {"d": pool.keys | {"breaker": False}}})
    assert (await pool.traffic(30))[A] > 0.2


@pytest.mark.parametrize("seed", range(8))
async def test_under_random_faults_and_membership_slots_hold_and_the_books_agree(seed):
    pool, rng = Pool(5, slots=2, timeout=5, breaker={"cooldown": 4, "failures": 3}), Random(seed)
    for _ in range(60):
        url = rng.choice([A, B, C, D, E])
        pool.does[url] = rng.choice([0.5, 1, 3, 1e6, FAIL, FAIL, Fault.NOT_SENT, Fault.THROTTLED])
        if url not in pool.router.peers.by_url:
            pool.wall["d"].add_peer(url)
        elif len(pool.router.peers) > 1 and rng.random() < 0.3:
            pool.wall["d"].remove_peer(url)
        await pool.traffic(2, rate=rng.choice([2, 10]))
        peers, ejector = pool.router.peers, pool.router.ejector
        assert all(len(peer.running) <= 2 for peer in peers)
        assert ejector._out == {peer for peer in peers if peer.breaker.state != "closed"}
        assert {*pool.router.probations.of, *ejector.held} <= set(peers)
    await asyncio.gather(*pool.tasks)
    pool.does.clear()
    await pool.traffic(300, rate=1)
    assert set(pool.breakers()) == {"closed"}
    assert not pool.router.probations.of


def reload(pool, **settings):
    pool.wall.reload({"dependency": {"d": pool.keys | settings}})


async def eject_and_restore(pool, url):
    """Returns for how long it was out."""
    await play(pool, url, *[FAIL] * 5)
    seconds = pool.told("breaker", "open")[-1].seconds
    await asyncio.sleep(seconds)
    await play(pool, url, 1)
    assert pool.told("breaker", "closed")[-1].peer == url
    return seconds


@pytest.mark.parametrize(
    ("settings", "times"),
    [
        ({"ejection": {"max_time": 50}}, [30, 50, 30, 50]),
        ({"breaker": {"cooldown": 300}}, [300] * 4),
    ],
)
async def test_a_reload_keeps_the_ejection_time_and_a_long_recovery_earns_no_credit(
    settings, times
):
    pool, seen = Pool(), []
    for pause in (0, 0, 3600, 0):
        await asyncio.sleep(pause)
        reload(pool, **settings)
        seen.append(await eject_and_restore(pool, A))
    assert seen == times


@pytest.mark.parametrize(("between", "state"), [({}, "open"), ({"breaker": False}, "closed")])
async def test_a_reload_remembers_a_peer_that_the_cap_kept_in(between, state):
    pool = Pool(2, ejection={"max_share": 0})
    await play(pool, A, *[FAIL] * 5)
    reload(pool, **between)
    reload(pool)
    await play(pool, B, *[FAIL] * 5)
    assert pool.breakers() == [state] * 2


@pytest.mark.parametrize(
    ("settings", "others", "spared"),
    [
        ({"ejection": {"success_rate": {"window": 8}, "enforce": {"success_rate": 0}}}, 0, 1),
        ({"ejection": {"success_rate": {"window": 8}}}, 1, 0),
        ({"ejection": {"success_rate": {"window": 8}}, "breaker": False}, 0, 0),
        ({"ejection": {"success_rate": False}}, 0, 0),
    ],
    ids=["not enforced", "within the pool's scatter", "no breaker", "turned off"],
)
async def test_when_the_success_rate_rule_ejects_nobody(settings, others, spared):
    pool = Pool(5, **settings)
    for url, failures in zip(pool.urls[1:], (0, 0, 3 * others, 3 * others), strict=True):
        await play(pool, url, *[FAIL] * failures, *[1] * (8 - failures))
    await play(pool, A, *[1] * 5, *[FAIL] * 4)
    assert (pool.peer(A).ejections, pool.peer(A).spared) == (0, spared)


async def test_a_rule_that_needs_more_peers_leaves_the_others_in_force():
    pool = Pool(ejection={"failure_rate_min_peers": 9}, routing={"doubt": {"in_a_row": 9}})
    await play(pool, A, *[FAIL] * 5)
    assert (pool.peer(A).breaker, pool.peer(A).doubt) == ("open", "5 failures in a row")


def test_a_misspelt_rule_is_named():
    with pytest.raises(ConfigError, match=r"ejection\.enforce\.failure: .*'failures'"):
        Seawall({"defaults": {"ejection": {"enforce": {"failure": 0}}}})


@pytest.mark.parametrize(("answer", "states"), [(1, ["closed", "open"]), (3, ["open", "open"])])
async def test_a_peer_that_the_cap_kept_in_is_not_ejected_on_a_good_answer(answer, states):
    pool = Pool(3, breaker={"window": 6, "slow_after": 2})
    await play(pool, B, *[FAIL] * 5)
    await play(pool, A, 1, 1, *[FAIL] * 4)
    reload(pool, ejection={"max_share": 1})
    await play(pool, A, answer)
    assert pool.breakers()[:2] == states
