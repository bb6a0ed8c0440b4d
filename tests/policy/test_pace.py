"""What one pace learns from 429s and headers, and how long it makes calls wait."""

import math

import pytest

from seawall._policy.limits.pace import Pace
from seawall._policy.rate_headers import Quota

TRIP = 0.1


def send(pace, calls, since, until=None, *, low=False):
    """Evenly, or with no end all at once."""
    for n in range(calls):
        pace.sent(low, since + ((until or since) - since) * n / calls)


def refuse(pace, at, rest, *, is_guess=False, trip=TRIP):
    """One more call meets a 429. The first does so before there is a pace to count it."""
    if pace._rejections:
        pace.sent(False, at - trip)
        pace.rejected()
    pace.throttled(at - trip, rest, is_guess, at)


def learned(calls=100):
    """So many calls in 10 s. The rest ends at 10."""
    pace = Pace(0, calls)
    refuse(pace, 4, 6)
    return pace


def recurred():
    """100 calls in 10 s, twice over. The second rest ends at 21."""
    pace = learned()
    send(pace, 100, 10, 20)
    refuse(pace, 20, 1)
    return pace


def told(remaining, reset, limit=None, *, later=0):
    pace = Pace(0, 0)
    pace.told(Quota(remaining, reset, limit), 0, later, 0)
    return pace


@pytest.mark.parametrize(
    ("accepted", "at", "rest", "refusals", "quota", "period"),
    [
        pytest.param(20, 5, 5, 1, 2, 10, id="one 429, after many calls and with a long rest"),
        pytest.param(19, 5, 5, 1, None, 0, id="one 429 after few calls"),
        pytest.param(100, 6, 4, 1, None, 0, id="one 429 with a short rest"),
        pytest.param(1, 8, 2, 2, 0.1, 10, id="two 429s"),
        pytest.param(0, 4, 6, 2, None, 0, id="nothing was ever accepted"),
        pytest.param(5, 0, 0, 2, None, 0, id="no time has passed"),
        pytest.param(1200, 114, 6, 1, 10, 60, id="a period is a minute at most"),
        pytest.param(1200, 115, 6, 2, None, 0, id="too long since the start to tell"),
        pytest.param(1500, 200, 100, 1, 5, 200, id="or twice its rest"),
    ],
)
def test_which_first_429s_show_a_quota(accepted, at, rest, refusals, quota, period):
    pace = Pace(0, accepted)
    for _ in range(refusals):
        refuse(pace, at, rest)
    assert (pace.quota, pace.period) == (quota, period)


def test_the_quota_is_taken_to_be_back_halfway_through_a_rest_that_was_a_guess():
    pace = Pace(0, 100)
    refuse(pace, 4, 12, is_guess=True)
    assert (pace.quota, pace.period) == (10, 10)


def test_the_calls_between_two_rests_show_the_quota_however_long_ago_it_started():
    pace = Pace(0, 5000)
    refuse(pace, 200, 1)
    send(pace, 10, 201, 204)
    refuse(pace, 204, 2)
    assert (pace.quota, pace.period) == (2, 5)

    send(pace, 10, 206, 208)
    refuse(pace, 208, 30)
    assert pace.period == 30


def test_a_429_that_shows_no_quota_is_remembered_for_two_minutes():
    pace = Pace(0, 0)
    refuse(pace, 9, 1)
    assert [pace.is_idle(at) for at in (129, 130)] == [False, True]


def test_the_pace_starts_under_the_quota_and_grows_slowly_then_fast_and_is_forgotten():
    pace = learned()
    assert [pace.rate(at) for at in (5, 10, 50, 70, 130)] == pytest.approx([9, 9, 10, 10.5, 92])
    assert [pace.is_idle(at) for at in (150, 151)] == [False, True]


def test_a_short_period_is_probed_no_faster_than_one_of_four_seconds():
    pace = Pace(0, 10)
    refuse(pace, 0.5, 0.5)
    refuse(pace, 0.5, 0.5)
    assert (pace.period, pace.rate(17)) == (1, pytest.approx(10))


@pytest.mark.parametrize("rate", [5, 40])
def test_a_later_429_sets_the_quota_to_what_the_period_before_it_accepted(rate):
    pace = learned()
    send(pace, 20, 10, 30)
    send(pace, 12 * rate, 30, 42)
    refuse(pace, 42, 1)
    assert (pace.quota, pace.period) == (pytest.approx(rate, rel=0.02), 10)


def test_a_429_just_after_a_rest_takes_off_only_a_fifth():
    pace = learned()
    send(pace, 2, 10)
    refuse(pace, 11, 1)
    assert pace.quota == 8


def test_the_429_of_a_call_that_was_already_in_flight_is_part_of_the_same_spell():
    pace = learned()
    send(pace, 1, 10)
    pace.rejected()
    pace.throttled(4, 2, False, 10.5)
    assert (pace.quota, pace.period) == (8, 12.5)


@pytest.mark.parametrize(
    ("at", "rest", "period"),
    [
        pytest.param(30, 40, 60, id="a whole window"),
        pytest.param(30, 4, 10, id="a short rest"),
        pytest.param(100, 40, 40, id="a cycle of several windows"),
        pytest.param(55, 6, 10, id="as much as the quota allows"),
    ],
)
def test_a_whole_cycle_corrects_a_first_that_began_late_in_a_window(at, rest, period):
    pace = learned()
    send(pace, 100, 10, at)
    refuse(pace, at, rest)
    assert pace.period == period
    assert period < 60 or pace.quota == pytest.approx(100 / 60)


def test_low_priority_lets_retries_go_first_after_a_rest():
    assert learned().low_wait(0, 10) == pytest.approx(1)
    assert learned(calls=20).low_wait(0, 10) == pytest.approx(3 / 1.8)


def test_low_priority_goes_evenly_and_gets_what_the_others_leave():
    pace = learned()
    assert [pace.low_wait(ahead, 50) for ahead in (0, 5)] == pytest.approx([0, 0.5])
    send(pace, 1, 50, low=True)
    assert pace.low_wait(0, 50) == pytest.approx(0.1)
    send(pace, 29, 50)
    assert pace.low_wait(0, 50) == pytest.approx(3)
    send(pace, 300, 50)
    assert pace.low_wait(0, 50) == pytest.approx(10)  # The provider forgets them after a period.


def test_the_others_are_paced_only_once_429s_have_recurred():
    once, twice = learned(), recurred()
    for pace in (once, twice):
        send(pace, 45, 61)
    assert (once.usual_wait(61), twice.usual_wait(61)) == (0, 0)
    for pace in (once, twice):
        send(pace, 100, 61)
    assert (once.usual_wait(61), twice.usual_wait(61)) == (0, pytest.approx(0.1, rel=0.02))


@pytest.mark.parametrize(("served", "is_paced"), [(49, False), (50, True)])
def test_429s_have_recurred_if_half_a_periods_calls_were_served_between_them(served, is_paced):
    pace = learned()
    send(pace, served, 10, 19)
    refuse(pace, 19, 1)
    send(pace, 100, 30)
    assert bool(pace.usual_wait(30)) == is_paced


@pytest.mark.parametrize(("calls", "after", "wait"), [(100, 0, 0.1), (100, 10, 0), (7, 0, 0)])
def test_beside_low_priority_the_others_wait_for_their_turn_if_that_is_brief(calls, after, wait):
    pace = Pace(0, calls)
    refuse(pace, 4, 6)
    refuse(pace, 4, 6)
    send(pace, 1, 50 - after, low=True)
    send(pace, bool(after), 50)
    assert pace.usual_wait(50) == pytest.approx(wait)


def test_just_after_a_429_the_others_may_take_what_the_pace_leaves_of_the_quota():
    pace = learned()
    send(pace, 9, 10, low=True)
    assert pace.usual_wait(10) == 0
    send(pace, 1, 10)
    assert pace.usual_wait(10) == pytest.approx(1 / 9)


@pytest.mark.parametrize(("trip", "gap"), [(0.1, 0.1), (0, 0.002), (3, 0.25)])
def test_after_a_rest_calls_start_a_round_trip_apart_and_ever_faster(trip, gap):
    pace, waits = Pace(0, 0), []
    for _ in range(2):
        refuse(pace, 9, 1, trip=trip)
    for at in (9.5, 10, 10 + 12 * gap, 10 + 61 * gap):
        pace.sent(False, at)
        waits.append(pace.ramp_wait(at))
    assert waits == pytest.approx([0, gap, gap / math.e, 0])


def test_one_429_alone_starts_no_ramp():
    pace = learned()
    send(pace, 1, 10)
    assert pace.ramp_wait(10) == 0


@pytest.mark.parametrize("reset", [10, 0.2])
def test_headers_spread_what_is_left_until_the_reset_and_then_a_fresh_quota(reset):
    pace = told(48, reset, 100, later=3)
    rates = [pace.told_rate(periods * reset) for periods in (0, 0.5, 1, 1.9, 2)]
    assert rates == pytest.approx([40 / reset, 80 / reset, 100 / reset, 100 / reset, None])
    assert [pace.is_idle(periods * reset) for periods in (1.9, 2)] == [False, True]


def test_with_no_limit_in_the_headers_it_is_the_most_that_they_have_shown():
    pace = told(9, 10)
    pace.told(Quota(2, 4, None), 6, 0, 6)
    assert pace.told_rate(10) == 1


def test_the_headers_of_an_earlier_call_that_ends_later_are_ignored():
    pace = Pace(0, 0)
    pace.told(Quota(5, 10, None), 2, 0, 3)
    pace.told(Quota(9, 10, None), 1, 0, 3)
    assert pace.told_rate(3) == 0.5


def test_the_others_take_all_that_the_headers_allow_and_then_try_one_at_a_time():
    pace = told(3, 10, 5)
    send(pace, 2, 0)
    assert pace.usual_wait(0) == 0
    send(pace, 1, 0)
    assert pace.usual_wait(0) == 2
    send(pace, 1, 9)
    assert [pace.usual_wait(at) for at in (9, 10)] == [1, 0]


def test_low_priority_takes_a_twentieth_of_a_told_quota_at_once():
    pace = told(100, 10, 100)
    send(pace, 5, 0, low=True)
    assert pace.low_wait(0, 0) == 0
    send(pace, 1, 0, low=True)
    assert pace.low_wait(0, 0) == pytest.approx(0.1, rel=0.2)


def test_low_priority_leaves_the_last_twentieth_of_a_told_quota():
    assert told(6, 10, 100).low_wait(0, 0) == 0
    assert [told(5, 10, 100).low_wait(ahead, 0) for ahead in (0, 10)] == [10, 11]


@pytest.mark.parametrize(("remaining", "quota"), [(100, None), (15, 2)])
def test_one_429_shows_the_quota_if_the_headers_agree_that_it_is_used_up(remaining, quota):
    pace = told(remaining, 10, 100)
    send(pace, 10, 0, 4)
    refuse(pace, 4, 1)
    assert pace.quota == quota


def test_with_only_headers_to_go_by_low_priority_goes_as_soon_as_a_rest_ends():
    pace = told(100, 10, 100)
    refuse(pace, 1, 1)
    assert (pace.quota, pace.low_wait(0, 1)) == (None, 1)


def test_the_calls_between_two_rests_show_the_quota_whatever_the_headers_say():
    pace = told(100, 10, 100)
    refuse(pace, 200, 1)
    send(pace, 500, 201, 449)
    refuse(pace, 449, 2)
    assert pace.quota == 2


def test_neither_a_shorter_rest_nor_a_call_that_goes_regardless_ends_a_rest():
    pace = learned()
    refuse(pace, 5, 1)
    assert (pace.quota, pace.period, pace.low_wait(0, 5)) == (10, 10, 6)


def test_a_429_after_a_quiet_spell_spreads_its_few_calls_over_all_of_it():
    pace = learned()
    send(pace, 1, 10)
    refuse(pace, 30, 1)
    assert pace.quota == 1 / 20


def test_a_pace_that_is_forgotten_is_idle_though_its_429_was_recent():
    pace = Pace(0, 10)
    refuse(pace, 0.5, 0.5)
    refuse(pace, 0.5, 0.5)
    assert [pace.is_idle(at) for at in (57, 58)] == [False, True]
