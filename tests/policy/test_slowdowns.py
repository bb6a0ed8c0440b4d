"""Where one peer's slowdowns begin and end."""

import math
from heapq import heappop, heappush

import pytest

from seawall._policy import slowdowns
from seawall._policy.slowdowns import MEMORY, Slowdowns, latest_latency

USUAL, SLOW = 0.1, 0.5


class Peer:
    """Is sent evenly spaced calls, and tells its record of each as it ends."""

    def __init__(self, rate=4):
        self.record, self.rate, self.now, self._running = Slowdowns(), rate, 0.01, []

    def awaited(self, after):
        return [began for _, began, _ in self._running if began > after]

    def start(self, takes, calls=1, *, fails=False):
        for _ in range(calls):
            heappush(self._running, (self.now + takes, self.now, fails))
        return self

    def wait(self, seconds):
        self.now += seconds
        while self._running and self._running[0][0] <= self.now:
            ended, began, fails = heappop(self._running)
            if fails:
                self.record.failed(ended - began, ended)
            else:
                self.record.succeeded([ended - began], ended)
            self.record.settle(self.awaited, ended)
        return self

    def run(self, seconds, takes=USUAL, *, fails=False):
        for _ in range(round(seconds * self.rate)):
            self.start(takes, fails=fails).wait(1 / self.rate)
        return self

    def read(self):
        return self.record.read(self.awaited, self.now)

    def current(self):
        """For each slowdown, whether it goes on."""
        return [one.is_current for one in self.read()]


def well(rate=4, takes=USUAL):
    """A peer whose usual speed is known."""
    return Peer(rate).run(40 / rate, takes)


def test_the_usual_speed_is_known_after_twenty_calls():
    peer = Peer(rate=1).run(19)
    assert (peer.record.usual, peer.run(1).record.usual) == (0, pytest.approx(USUAL))


def test_the_usual_speed_is_not_judged_by_the_first_calls_of_a_burst_to_end():
    peer = Peer().start(10, calls=30).run(9)
    assert peer.record.usual == 0
    assert peer.run(2).record.usual > 0


def test_the_traffic_before_a_slowdown_includes_calls_that_ran_past_the_warm_up():
    peer = Peer().start(6, calls=5).run(5).wait(1).run(4, SLOW)
    assert peer.read()[0].before.rate == pytest.approx(5, rel=0.05)


@pytest.mark.parametrize("since", [1, 30], ids=["recent", "settled"])
def test_a_slowdown_says_when_it_was_and_how_slow_and_how_busy(since):
    peer = well()
    peer.rate = 10
    peer.run(2, SLOW).run(4, 0.8).run(3 + since)
    (one,) = peer.read()
    assert (one.began, one.until, one.is_current) == (
        pytest.approx(10.01),
        pytest.approx(16.71),
        False,
    )
    assert (one.usual, one.at_first, one.takes) == pytest.approx((USUAL, SLOW, 0.7))
    assert (one.before.rate, one.onset.rate) == pytest.approx((4, 6), rel=0.1)
    assert (one.slow_calls, one.during.rate) == (60, pytest.approx(8.6, rel=0.03))


def test_a_slowdown_may_begin_late_in_a_second_of_mostly_quick_calls():
    (one,) = well().run(0.75).run(4, SLOW).read()
    assert one.began == pytest.approx(10.76)


def test_reading_changes_nothing():
    peer = well().run(25, SLOW).start(math.inf).run(2, SLOW)
    calls = peer.read()[0].slow_calls
    assert peer.read()[0].slow_calls == calls


@pytest.mark.parametrize(
    ("usual", "takes", "is_slow"),
    [(0.1, 0.29, False), (0.1, 0.31, True), (0.001, 0.01, False), (0.001, 0.012, True)],
)
def test_a_call_is_slow_past_three_medians_if_that_is_noticeable(usual, takes, is_slow):
    assert bool(well(takes=usual).run(3, takes).wait(1).read()) == is_slow


@pytest.mark.parametrize(("takes", "is_slow"), [(1.4, False), (1.6, True)])
def test_a_peer_that_often_has_long_calls_is_slow_only_well_past_those(takes, is_slow):
    peer = Peer().start(1, calls=4).run(10)
    assert bool(peer.run(3, takes).wait(2).read()) == is_slow


@pytest.mark.parametrize(("takes", "enough"), [(1.1, 8), (1.3, 4)])
def test_eight_slow_calls_make_a_slowdown_or_four_that_are_far_too_slow(takes, enough):
    found = [well().start(takes, calls).wait(2).current() for calls in (enough - 1, enough)]
    assert found == [[], [True]]


@pytest.mark.parametrize(("takes", "found"), [(0.01, []), (SLOW, [True])])
def test_failures_are_a_slowdown_only_if_they_are_slow(takes, found):
    assert well().run(5, takes, fails=True).current() == found


def test_quick_failures_neither_end_a_slowdown_nor_become_the_usual_speed():
    assert well().run(5, SLOW).run(10, 0.01, fails=True).current() == [True]
    assert well().run(60, 0.01, fails=True).record.usual == pytest.approx(USUAL)


def test_a_hang_is_seen_before_any_call_ends_and_for_as_long_as_it_lasts():
    peer = well().start(math.inf, calls=8)
    assert (peer.wait(0.2).current(), peer.wait(0.2).current()) == ([], [True])
    peer.wait(16).start(USUAL).wait(600)
    assert [(one.is_current, one.until) for one in peer.read()] == [(True, peer.now)]


def test_a_call_that_has_hung_since_long_before_does_not_prolong_a_slowdown():
    assert well().start(math.inf).run(10).run(20, SLOW).wait(60).current() == [False]


def test_a_call_that_was_counted_while_it_ran_is_not_counted_again_when_it_ends():
    (one,) = well().start(30, calls=8).run(60).read()
    assert one.slow_calls == 8


def test_the_newest_calls_do_not_end_a_slowdown_while_only_their_quick_ones_are_known():
    peer = well().run(5, SLOW).start(USUAL, calls=30)
    assert (peer.wait(1.2).current(), peer.wait(0.2).current()) == ([True], [False])


@pytest.mark.parametrize(("rate", "clean"), [(1, 21), (40, 4)])
def test_twenty_clean_calls_or_three_clean_seconds_part_two_slowdowns(rate, clean):
    def slowdowns_with(pause):
        return len(well(rate).run(2).run(9, SLOW).run(pause).run(9, SLOW).wait(1).read())

    assert (slowdowns_with(clean - 2), slowdowns_with(clean)) == (1, 2)


@pytest.mark.parametrize(("rate", "silence"), [(4, 20), (0.1, 100)])
def test_a_slowdown_ends_after_twenty_seconds_and_ten_usual_gaps_with_no_call(rate, silence):
    peer = well(rate).start(SLOW, calls=8)
    assert peer.wait(0.9 * silence).current() == [True]
    assert peer.wait(0.2 * silence).current() == [False]
    assert peer.start(SLOW, calls=8).wait(1).current() == [False, True]


def test_a_few_quick_calls_far_apart_neither_end_a_slowdown_nor_are_silence():
    peer = well().run(5, SLOW)
    for _ in range(3):
        assert peer.start(USUAL).wait(15).current() == [True]


def test_a_slowdown_is_forgotten_an_hour_after_it_ends():
    for peer in (well().run(5, SLOW), well().run(5, SLOW).run(30)):
        assert peer.wait(MEMORY + 10 - peer.now).current() == [False]
        assert peer.wait(10).current() == []


def test_a_slowdown_does_not_become_the_usual_speed_until_it_has_lasted_an_hour():
    peer = well(rate=0.1).run(MEMORY - 100, SLOW)
    assert (peer.current(), peer.record.usual) == ([True], pytest.approx(USUAL))
    assert (peer.run(400, SLOW).current(), peer.record.usual) == ([], pytest.approx(SLOW, rel=0.1))


def test_a_change_that_is_no_slowdown_becomes_the_usual_speed():
    assert well().run(40, 0.2).record.usual == pytest.approx(0.2, rel=0.1)


def test_what_was_usual_hours_ago_counts_for_less():
    peer = well(rate=1 / 60).run(4 * MEMORY).run(1.5 * MEMORY, 0.2)
    assert peer.record.usual == pytest.approx(0.2, rel=0.1)


def test_the_seconds_kept_open_for_very_long_calls_are_bounded(monkeypatch):
    monkeypatch.setattr(slowdowns, "_MAX_SECONDS", 20)
    assert 20 <= len(well(rate=1, takes=10).run(100, 10).record._seconds) <= 26


def test_a_slow_call_in_a_batch_is_not_stood_for_by_a_quick_one():
    peer = well()
    peer.record.succeeded([0.29] + [0.31] * 9, peer.wait(0.5).now)
    assert [one.slow_calls for one in peer.read()] == [9]


def test_a_batch_of_like_calls_counts_as_all_of_them_and_teaches_the_speed_of_each():
    peer = well().run(5, SLOW).wait(2)
    peer.record.succeeded([USUAL] * 30, peer.now)
    assert peer.wait(2).current() == [False]
    for _ in range(60):
        peer.record.succeeded([0.05] + [0.2] * 29, peer.start(USUAL).wait(1).now)
    assert peer.record.usual == pytest.approx(0.2, rel=0.1)


def test_calls_that_take_no_time_have_a_usual_speed_too():
    assert 0 < well(takes=0).record.usual < 0.001


def test_the_usual_traffic_follows_a_change():
    peer = well(rate=1)
    peer.rate = 8
    (one,) = peer.run(160).run(3, SLOW).read()
    assert one.before.rate == pytest.approx(6.6, rel=0.05)


def test_a_slowdown_is_over_once_it_has_half_recovered():
    peer = well().run(5, SLOW).wait(1)
    assert peer.start(USUAL, calls=9).wait(2).current() == [True]
    assert peer.start(USUAL, calls=2).wait(2).current() == [False]


def test_a_slowdown_teaches_nothing_from_before_its_alarm_either():
    peer = well(rate=1).run(20, SLOW).run(60)
    assert peer.run(10, SLOW).current() == [False, True]


@pytest.mark.parametrize(
    ("latencies", "is_slow", "latest"),
    [
        pytest.param([], False, None, id="no calls"),
        pytest.param([3, 1, 2], False, 2, id="the median"),
        pytest.param([1] * 30 + [2] * 8, False, 2, id="of the last fifteen"),
        pytest.param([1] * 9 + [8, 9], False, 9, id="two slow calls are a change"),
        pytest.param([9] * 9 + [1, 1], False, 1, id="and so are two quick ones"),
        pytest.param([1] * 9 + [9], False, 1, id="one is not"),
        pytest.param([1] * 9 + [9], True, 9, id="unless the peer gets few calls"),
    ],
)
def test_the_latest_latency(latencies, is_slow, latest):
    assert latest_latency(latencies, is_slow=is_slow) == latest
