"""With no `rate`, the pace is learned from 429s and headers."""

import asyncio
import math

import pytest

import seawall
from seawall._config.limits import parse_rates
from seawall._engine.api import Override, Pacing, RemoteAttempt, current_attempt
from tests.engine.helpers import Backend, assert_quiet, clock, fail, wall_with
from tests.engine.test_rates import call, count_questions, most_within

pytestmark = pytest.mark.virtual


class Provider:
    """Fixed windows, which begin when it is made."""

    def __init__(self, limit, period, *, tells=False):
        self.limit, self.period, self.tells = limit, period, tells
        self.began, self.window, self.count, self.refused, self.times = clock(), 0, 0, 0, []

    async def __call__(self):
        window, into = divmod(clock() - self.began, self.period)
        self.window, self.count = window, self.count * (window == self.window) + 1
        left, reset = self.limit - self.count, self.period - into
        self.times.append(clock())
        await asyncio.sleep(0.05)
        if self.tells:
            field = f"limit={self.limit}, remaining={max(0, left)}, reset={reset}"
            RemoteAttempt(current_attempt()).heard({"ratelimit": field})
        if left < 0:
            self.refused += 1
            raise seawall.RateLimited(retry_after=math.ceil(reset))


async def offer(wall, fn, rate, lasting, **how):
    tasks = []
    for _ in range(int(rate * lasting)):
        tasks.append(asyncio.create_task(call(wall, fn, **how)))
        await asyncio.sleep(1 / rate)
    return [out.ok for out in await asyncio.gather(*tasks)]


@pytest.mark.parametrize("tells", [False, True])
async def test_a_batch_learns_to_leave_room_for_interactive_calls(tells):
    wall, provider = wall_with(), Provider(40, 10, tells=tells)
    normal, low = await asyncio.gather(
        offer(wall, provider, 1, 200, seconds=3),
        offer(wall, provider, 10, 200, priority="low", seconds=5),
    )
    assert sum(normal[20:]) >= 175
    assert sum(normal) + sum(low) > 0.85 * 800
    assert provider.refused < (1 if tells else 20)
    assert_quiet(wall)


@pytest.mark.parametrize(("left", "gap"), [((0, 0), 60), ((0, 30), 2), ((30, 30), 1)])
async def test_the_headers_of_several_peers_are_added_up(left, gap):
    wall, backend = wall_with(peers=["http://a.test", "http://b.test"], timeout=100), Backend()

    async def says():
        await asyncio.sleep(0.01)
        field = f"remaining={remaining.pop(seawall.current().peer)}, reset=60"
        RemoteAttempt(current_attempt()).heard({"ratelimit": field})

    with wall.priority("low"):
        remaining = dict(zip((peer.url for peer in wall.status()["d"].peers), left, strict=True))
        await asyncio.gather(call(wall, says), call(wall, says))
        began = clock()
        await asyncio.gather(*(call(wall, backend) for _ in range(10)))
    waited = backend.times[-1] - backend.times[-2] if any(left) else backend.times[0] - began
    assert waited == pytest.approx(gap, rel=0.2)


async def test_many_runs_that_wait_for_a_pace_are_not_each_asked_for_every_call(monkeypatch):
    wall, provider = wall_with(idempotent=True), Provider(20, 2)
    await offer(wall, provider, 20, 5)
    asked = count_questions(monkeypatch, wall)
    assert all(await offer(wall, provider, 50, 10, seconds=60))
    assert len(asked) < 100 * 500  # Each 429 still has every waiter asked once.
    assert_quiet(wall)


async def test_observe_mode_learns_a_pace_though_its_calls_go_on_meeting_429s():
    wall = wall_with(mode="observe")
    await offer(wall, Provider(40, 10), 20, 45, priority="low", seconds=1)
    ((_, rate, _),) = wall._runtime.dep("d").extension(Pacing).rates(clock())
    assert 3 < rate < 6


async def test_a_start_late_in_the_providers_window_does_not_leave_too_high_a_pace():
    provider = Provider(30, 60)
    await asyncio.sleep(40)
    wall = wall_with()
    await offer(wall, provider, 3, 100, priority="low", seconds=5)
    ((_, rate, _),) = wall._runtime.dep("d").extension(Pacing).rates(clock())
    assert rate == pytest.approx(0.5, rel=0.2)


async def test_a_rest_does_not_end_in_a_herd():
    wall, provider = wall_with(idempotent=True, timeout=100), Provider(10, 2)
    outs = await asyncio.gather(*(call(wall, provider) for _ in range(20)))
    assert all(out.ok for out in outs)
    assert most_within(provider.times[20:], 0.04) <= 2


async def test_a_batch_of_usual_priority_is_served_once_the_quota_is_known():
    wall, provider = wall_with(idempotent=True, timeout=100), Provider(10, 2)
    await offer(wall, provider, 20, 5)
    before = provider.refused
    outs = await asyncio.gather(*(call(wall, provider) for _ in range(100)))
    assert all(out.ok for out in outs)
    assert provider.refused - before < 10


@pytest.mark.parametrize("priority", ["normal", "low"])
async def test_one_stray_429_does_not_slow_later_bursts(priority):
    wall, backend = wall_with(retry=False), Backend()
    await offer(wall, backend, 30, 1)
    await wall["d"].attempt(fail, seawall.RateLimited(retry_after=1))
    await asyncio.sleep(1)
    began = clock()
    outs = await asyncio.gather(*(call(wall, backend, priority=priority) for _ in range(30)))
    assert (all(out.ok for out in outs), clock() - began) == (True, 0)


async def test_one_stray_429_does_not_outweigh_headers_that_show_room():
    wall, provider = wall_with(retry=False), Provider(1000, 10, tells=True)
    await offer(wall, provider, 0.2, 100, priority="low")
    await call(wall, lambda: fail(seawall.RateLimited(retry_after=1)), priority="low")
    await asyncio.sleep(1)
    assert await offer(wall, provider, 10, 3, priority="low", seconds=5) == [True] * 30


async def test_one_spell_of_429s_does_not_hold_back_later_growth():
    wall, backend = wall_with(), Backend()
    await offer(wall, backend, 2, 30)
    await offer(wall, lambda: fail(seawall.RateLimited(retry_after=1)), 2, 2, seconds=0.5)
    await offer(wall, backend, 2, 5)
    began = clock()
    assert all(await offer(wall, backend, 20, 30))
    assert clock() - began < 31


async def test_a_wrong_pace_refuses_no_call_of_usual_priority_and_is_forgotten():
    wall, backend = wall_with(), Backend(seconds=0.1)
    await offer(wall, Provider(4, 4), 5, 10)
    await asyncio.sleep(4)
    admission = wall._runtime.dep("d").admission
    assert any(limit.waits_out_rests for limit in admission.limits)
    assert all(await offer(wall, backend, 50, 2, seconds=1))
    await asyncio.sleep(200)
    await call(wall)
    assert admission.limits == ()


async def test_one_tenants_quota_does_not_pace_another():
    wall, backend = wall_with(), Backend()
    await asyncio.gather(
        offer(wall, Provider(4, 4), 5, 20, tenant="a", priority="low", seconds=2),
        offer(wall, backend, 20, 20, tenant="b", priority="low", seconds=0.1),
    )
    assert backend.calls == 400


async def test_with_a_fallback_a_rest_is_not_waited_out():
    config = {"dependency": {"d": {"fallback": "spare", "retry": False}, "spare": {}}}
    wall, provider = seawall.Seawall(config), Provider(4, 10)

    async def work():
        return await provider() if seawall.current().dependency == "d" else "spare"

    await offer(wall, work, 5, 12)
    began = clock()
    assert ((await call(wall, work)).value, clock() - began) == ("spare", 0)


async def test_observe_mode_holds_nothing():
    wall, provider = wall_with(mode="observe"), Provider(10, 2, tells=True)
    began = clock()
    await offer(wall, provider, 20, 10, priority="low")
    assert len(provider.times) == 200
    assert clock() - began < 10.1


async def test_an_override_pins_a_rate():
    wall, backend = wall_with(rate="100/s"), Backend()
    wall._runtime.dep("d").override(Override(rate=parse_rates("2/s")))
    await asyncio.gather(*(call(wall, backend) for _ in range(6)))
    assert most_within(backend.times, 1) == 2


async def test_a_429_within_a_stated_rate_widens_its_margin():
    wall, backend = wall_with(rate="1/s", retry=False), Backend()
    await wall["d"].attempt(fail, seawall.RateLimited(retry_after=0))
    await asyncio.gather(*(call(wall, backend) for _ in range(2)))
    assert backend.times[1] - backend.times[0] == pytest.approx(1.025)
