"""Breakers, rests, quarantine holds and task owners reach the other instances."""

import asyncio
import time

import seawall
import seawall.testing
from seawall import RateLimited, Transient
from seawall._engine.api import Override
from seawall._policy.blame_scope import BlameScope
from tests.services.fleet.conftest import soon

PEERS = ["http://127.0.0.1:1", "http://127.0.0.1:2"]  # names only: nothing connects to them
TRIPS = {"failures": 1, "cooldown": 600}


async def fine(*_):
    return seawall.current().peer


async def broken(*_):
    raise Transient


def breaker(wall):
    return wall.status()["api"].breaker


async def drained(wall):
    """Whatever the wall has queued is in the store."""
    return await wall._runtime.storage.call(lambda store: store.items("breakers"))


async def test_an_ordinary_call_sends_nothing_to_the_store(walls, redis_server):
    [wall] = walls(1, redis_server.url, fleet={"poll": 60})
    with redis_server.client() as admin:
        before = admin.info("stats")["total_commands_processed"]
        for _ in range(500):
            await wall["api"].call(fine)
        await drained(wall)
        assert admin.info("stats")["total_commands_processed"] - before < 100
    redis_server.freeze()
    assert (await wall["api"].attempt(fine)).ok
    assert not wall._runtime.storage.down  # It was not waited for.
    redis_server.thaw()


async def test_a_dependency_first_used_later_starts_open(walls, store_text):
    one, two = walls(2, store_text, breaker=TRIPS)
    for _ in range(5):
        await one["undefined"].attempt(broken)
    await one["api"].attempt(broken)
    await soon(lambda: breaker(two) == "open")
    out = await two["undefined"].attempt(fine)
    assert (out.status, out.reason) == ("circuit_open", "5 failures in a row (in another process)")


async def test_hosts_whose_clocks_disagree_keep_the_same_cooldown(walls, redis_server, monkeypatch):
    one, two = walls(2, redis_server.url, breaker=TRIPS)
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 86400)
    await one["api"].attempt(broken)
    await soon(lambda: breaker(two) == "open")
    assert 500 < two.status()["api"].peers[0].next_probe <= 600.1


async def test_a_call_that_loses_the_probe_goes_to_another_peer(walls, store_text):
    one, two = walls(2, store_text, fleet={"poll": 60}, peers=PEERS, breaker=TRIPS)
    for wall in (one, two):  # Each finds the first peer due for a probe.
        admission = wall._runtime.dep("api").admission
        sick = admission.router.peers.by_url[PEERS[0]]
        admission.update(lambda r, p=sick: r.open(p, "", time.monotonic(), 0), time.monotonic())
    done, reached = asyncio.Event(), []

    async def slow():
        reached.append(seawall.current().peer)
        await done.wait()

    calls = [asyncio.create_task(wall["api"].attempt(slow)) for wall in (one, two) * 4]
    await soon(lambda: len(reached) == 8)
    done.set()
    assert all(out.ok for out in await asyncio.gather(*calls))
    assert reached.count(PEERS[0]) == 1
    assert [p.in_flight for wall in (one, two) for p in wall.status()["api"].peers] == [0] * 4


async def test_a_probe_that_outlasts_the_cooldown_still_closes_the_breaker(walls, store_text):
    one, two = walls(2, store_text, breaker={"failures": 1, "cooldown": 0.05})
    await one["api"].attempt(broken)
    await soon(lambda: breaker(two) != "closed")
    probes = {}

    async def slow(wall):
        probes[wall] = asyncio.Event()
        await probes[wall].wait()

    async def probe(wall):
        while not (await wall["api"].attempt(slow, wall)).ok:
            await asyncio.sleep(0.01)

    tasks = [asyncio.create_task(probe(wall)) for wall in (one, two)]
    await soon(lambda: len(probes) == 2)
    await asyncio.sleep(0.05)  # Time for the first to hear of the second's probe.
    first, second = probes.values()
    first.set()
    await soon(lambda: breaker(one) == breaker(two) == "closed")
    second.set()
    await asyncio.gather(*tasks)


async def test_a_breaker_that_opened_during_an_outage_is_shared_after_it(walls, redis_server):
    one, two = walls(2, redis_server.url, breaker=TRIPS)
    events = []
    one._runtime.events.listen(events.append)
    redis_server.kill()
    await soon(lambda: one._runtime.storage.down)
    await one["api"].attempt(broken)
    assert (breaker(one), breaker(two)) == ("open", "closed")
    redis_server.start()
    await soon(lambda: breaker(two) == "open")
    assert [event.state for event in events if event.kind == "store"] == ["down", "up"]


async def test_observing_and_turning_a_breaker_off_stay_local(walls, store_text):
    [observer] = walls(1, store_text, breaker=TRIPS, mode="observe")
    await observer["api"].attempt(broken)
    assert await drained(observer) == {}
    [wall] = walls(1, store_text, breaker=TRIPS)
    await wall["api"].attempt(broken)
    await drained(wall)
    wall._runtime.dep("api").override(Override(breaker="closed"))
    assert [entry.value["state"] for entry in (await drained(wall)).values()] == ["open"]


def test_a_test_on_virtual_time_neither_waits_for_the_store_nor_marks_it(walls, store_text):
    [wall] = walls(1, store_text, breaker=TRIPS, fleet_slots=1)

    async def main():
        assert (await wall["api"].options(key="k").attempt(fine)).ok
        await wall["api"].attempt(broken)

    seawall.testing.run(main())
    assert asyncio.run(drained(wall)) == {}


async def test_a_rest_is_shared_and_the_later_expiry_wins(walls, store_text):
    one, two = walls(2, store_text)
    second_began, first_ended = asyncio.Event(), asyncio.Event()

    async def limited(seconds, began, go):
        began.set()
        await go.wait()
        raise RateLimited(retry_after=seconds)

    short = asyncio.create_task(two["api"].attempt(limited, 5, second_began, first_ended))
    await one["api"].attempt(limited, 60, asyncio.Event(), second_began)
    first_ended.set()
    await short
    [three] = walls(1, store_text)
    await soon(lambda: all(w.status()["api"].peers[0].resting > 10 for w in (one, two, three)))
    out = await three["api"].attempt(fine)
    assert (out.status, out.executed) == ("throttled", "no")


async def test_a_tenants_rest_stays_that_tenants(walls, store_text):
    one, two = walls(2, store_text)
    admission, now = one._runtime.dep("api").admission, time.monotonic()
    acme = BlameScope("acme")
    admission.update(lambda router: router.scopes.rest(router.peers[0], acme, 60, now), now)
    await soon(lambda: two._runtime.dep("api").admission.router.peers[0].throttles.rests)
    for tenant, status in [("acme", "throttled"), ("other", "ok")]:
        with two.tenant(tenant):
            assert (await two["api"].attempt(fine)).status == status


async def test_an_input_held_on_one_instance_is_held_on_the_other(walls, store_text):
    one, two = walls(2, store_text, quarantine=True, breaker=False)

    async def parse(text):
        if text == "poison":
            raise Transient

    for text in ["poison", "good"] * 3:
        await one["api"].attempt(parse, text)
    await soon(lambda: two._runtime.dep("api").quarantine.holds)
    assert (await two["api"].attempt(parse, "poison")).status == "quarantined"
    assert (await two["api"].attempt(parse, "good")).ok
