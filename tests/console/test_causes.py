import asyncio

import pytest

import seawall
from seawall._console.report import report
from seawall._engine.oncall import watch
from seawall._engine.oncall.snapshot import MAX_TENANTS, Recorder
from tests.engine.helpers import fail, hang, start, wall_with

pytestmark = pytest.mark.virtual


class Watched:
    def __init__(self, **settings):
        self.wall = wall_with(**{"retry": False, **settings})
        self.recorder = Recorder(self.wall._core)

    async def load(self, seconds, fn, *args, rate=10, **options):
        for _ in range(seconds):
            for _ in range(rate):
                await start(self.wall["d"].options(**options).attempt(fn, *args))
                await asyncio.sleep(1 / rate)
            self.recorder.take()

    @property
    def part(self):
        return report([self.recorder.take()], watch.blank(), 0, [], None)["dependencies"]["d"]

    @property
    def verdict(self):
        return self.part["state"], self.part["cause"]


async def test_healthy_and_then_idle():
    d = Watched()
    await d.load(10, asyncio.sleep, 0.2)
    assert d.verdict == ("healthy", "")
    await d.load(1, asyncio.sleep, 0)
    for _ in range(70):
        await asyncio.sleep(1)
        d.recorder.take()
    assert d.verdict == ("idle", "")


async def test_failing_gives_since_when_and_the_next_probe():
    d = Watched()
    await d.load(11, fail)
    assert d.verdict == ("down", "failing")
    assert d.part["since"] == pytest.approx(10.6)
    assert d.part["next_probe"] == pytest.approx(19.4, abs=4)


async def test_once_calls_go_well_again_nobody_is_told_to_call_its_owner():
    d = Watched(breaker={"cooldown": 5})
    await d.load(4, fail)
    await d.load(15, asyncio.sleep, 0.1)
    assert d.verdict == ("degraded", "recovering")
    await d.load(60, asyncio.sleep, 0.1)
    assert d.verdict == ("healthy", "")


async def test_timeouts_are_slow():
    d = Watched(timeout=1)
    await d.load(5, hang)
    assert d.verdict == ("down", "slow")


async def test_throttled_says_send_less():
    d = Watched()
    await d.load(5, fail, seawall.RateLimited(retry_after=20))
    assert d.verdict == ("degraded", "throttled")
    assert "Send less" in d.part["remedy"]


async def test_poor_quality():
    d = Watched()
    await d.load(5, asyncio.sleep, 0.1)
    for _ in range(20):
        d.wall._core.partition("d").admission.router.peers[0].health.judged(0.1)
    assert d.verdict == ("degraded", "poor_quality")


async def test_busy_from_a_healthy_dependency_is_a_sizing_fault():
    d = Watched(slots=2, wait=0)
    await d.load(90, asyncio.sleep, 0.4)
    assert d.verdict == ("degraded", "full")
    assert "sizing fault" in d.part["evidence"]
    assert d.part["peak_rate"] == pytest.approx(10, abs=1)


@pytest.mark.parametrize("seconds", [4, 1e6])
async def test_busy_from_a_dependency_that_has_slowed_is_not(seconds):
    d = Watched(slots=4, wait=0)
    await d.load(70, asyncio.sleep, 0.2)
    await d.load(70, asyncio.sleep, seconds, skill="book")
    assert d.verdict == ("degraded", "slow")
    assert "More slots would only" in d.part["remedy"]
    assert d.part["oldest"]["skill"] == "book"


async def test_one_bad_peer_is_named_and_not_urgent():
    async def answer():
        await asyncio.sleep(5 if "//b" in seawall.current().peer else 0.1)

    d = Watched(peers=["http://a.test", "http://b.test", "http://c.test"])
    await d.load(60, answer)
    for _ in range(12):  # The router's own memory of it fades between tries.
        await d.load(5, answer)
        assert d.verdict == ("degraded", "slow")
    assert "1 of 3 peers; http://b.test" in d.part["evidence"]
    assert d.part["remedy"].startswith("Not urgent")


async def test_fast_and_slow_tools_in_one_partition_are_flagged():
    d = Watched()
    await d.load(5, asyncio.sleep, 0.002, skill="lookup")
    assert d.part["notes"] == []
    await d.load(10, asyncio.sleep, 4, skill="report", rate=2)
    assert "Fast and slow" in d.part["notes"][0]
    assert "(report)" in d.part["notes"][0]


async def test_quick_errors_beside_slow_answers_are_not():
    d = Watched(breaker=False)
    await d.load(3, fail)
    await d.load(10, asyncio.sleep, 2)
    assert d.part["notes"] == []


async def test_tenants_are_bounded():
    d = Watched(slots=1, wait=0)
    d.wall.listen(d.recorder.heard)
    for n in range(3 * MAX_TENANTS):
        with d.wall.tenant(f"t{n}"):
            await start(d.wall["d"].attempt(hang))
    assert len(d.part["tenants"]) == MAX_TENANTS
    assert d.part["tenants"]["t0"]["in_flight"] == 1
