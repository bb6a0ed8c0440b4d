"""The sliding window behind `rate`, `tokens` and `spend`. Its margins are about 1% of a period."""

import asyncio

import pytest

from seawall._config.limits import Rate
from seawall._policy.limits.window import Window
from tests.engine.helpers import Backend, wall_with
from tests.engine.test_rates import call

pytestmark = pytest.mark.virtual


def window_with(*uses):
    """100 in any 100 s, after these amounts at these times."""
    window = Window(Rate(100, 100))
    for amount, at in uses:
        window.add(amount, at)
    return window


def about(seconds):
    return pytest.approx(seconds, abs=seconds and 2.1)


@pytest.mark.parametrize(
    ("amount", "now", "wait"),
    [(10, 50, 0), (11, 50, 50), (40, 50, 50), (41, 50, 70), (100, 50, 90), (130, 50, 150)],
)
def test_a_caller_waits_until_just_enough_has_expired(amount, now, wait):
    assert window_with((30, 0), (30, 20), (30, 40)).wait(amount, now) == about(wait)


def test_no_use_is_forgotten_before_its_period_has_passed_and_the_record_stays_small():
    window = Window(Rate(10**6, 100))
    for tick in range(3000):
        window.add(1, tick / 10)
        window.expire(tick / 10 + 0.1)
        assert min(tick + 1, 1001) <= window.used <= 1011
    assert len(window.slices) < 150


def test_low_priority_gets_a_small_burst_and_then_an_even_pace():
    window, now, times = window_with(), 1000.0, []
    for _ in range(20):
        now += window.wait(1, now, low=True)
        window.add(1, now)
        times.append(now - 1000)
    assert times == pytest.approx([0] * 5 + list(range(1, 16)))
    assert window.wait(1, now) == 0


def test_a_large_call_of_low_priority_goes_at_once_on_an_idle_window():
    assert window_with().wait(40, 0, low=True) == 0


def test_low_priority_leaves_the_last_of_the_window_to_others():
    window = window_with((96, 0))
    assert window.wait(1, 99, low=True) > 0
    assert window.wait(4, 99) == 0


def test_use_far_past_the_limit_holds_low_priority_back_for_one_period_at_most():
    assert window_with((1000, 0)).wait(1, 102, low=True) == 0


def test_what_is_given_back_is_free_at_once_for_every_priority():
    window = window_with((1, 0), (90, 10))
    window.take_back(90, added_at=10, now=11)
    assert (window.wait(99, 11), window.wait(1, 11, low=True)) == (0, 0)
    assert window.wait(100, 11) == about(89)
    assert window.wait(100, 102) == 0


def test_a_call_that_outlasts_the_period_gives_back_nothing_of_what_others_used():
    window = window_with((50, 0), (80, 90))
    window.take_back(50, added_at=0, now=110)
    assert window.wait(21, 110) == about(80)


@pytest.mark.parametrize("rate", [["1/s", "1/min"], ["1/min", "5/min"], "0.5/30s"])
async def test_the_strictest_reading_of_the_rates_holds(rate):
    wall, backend = wall_with(rate=rate), Backend()
    await wall["d"].call(backend)
    assert "1/min" in (await call(wall, seconds=30)).reason
    await wall["d"].call(backend)
    assert backend.times[1] - backend.times[0] == about(60)


async def test_however_many_429s_there_are_they_lower_a_rate_only_a_little():
    wall, backend = wall_with(rate="1/s"), Backend()
    for _ in range(100):
        wall._runtime.dep("d").admission.rate.throttled()
    await asyncio.gather(wall["d"].call(backend), wall["d"].call(backend))
    assert 1.02 < backend.times[1] - backend.times[0] < 1.06


async def statuses(wall, tenants):
    return [(await call(wall, tenant=tenant, seconds=1)).status for tenant in tenants]


async def test_a_rate_for_one_named_tenant_binds_nobody_else():
    wall = wall_with(tenant={"a": {"rate": "1/min"}})
    assert await statuses(wall, "aabb") == ["ok", "throttled", "ok", "ok"]


async def test_a_tenants_count_outlasts_other_callers_and_a_reload_that_changes_its_rate():
    wall = wall_with(per_tenant={"rate": "1/min"})
    assert await statuses(wall, ["a", None, None, "b", "a"]) == ["ok"] * 4 + ["throttled"]
    wall.reload({"dependency": {"d": {"per_tenant": {"rate": "2/min"}}}})
    assert await statuses(wall, "aa") == ["ok", "throttled"]


def test_what_is_given_back_does_not_expire_a_second_time():
    window = window_with((40, 0), (60, 50))
    window.take_back(40, added_at=0, now=50)
    assert window.wait(41, 110) == about(40)
