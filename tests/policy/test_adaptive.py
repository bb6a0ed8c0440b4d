"""The adaptive limit against a model of a peer: each call waits for its share of the workers."""

from heapq import heappop, heappush
from itertools import count

import pytest

from seawall._policy.limits.adaptive import AdaptiveLimit, Load
from seawall._policy.limits.adaptive_round import Round


class Model:
    """Callers always want more. A call takes `takes` seconds of a worker, and is lost after 5."""

    def __init__(self, workers=10, guess=1.0, long=0):
        self.workers, self.takes, self.long, self.now = workers, 1.0, long, 0.0
        self.limit = AdaptiveLimit("s", guess, 5, 64, lambda *_: long, 0)
        self.limit.cut(Load(long + min(5 * workers, 64), workers, 5), backlog=0, now=0)
        self._running, self._serials = [], count()

    def run(self, seconds, *, wanted=1000, skill="s"):
        """Returns the limit at the end of each call."""
        ends, limit, limits = self.now + seconds, self.limit, []
        while self.now < ends and not limit.lifted:
            while len(self._running) < min(limit.whole - self.long, wanted):
                load = min(limit.whole - self.long, wanted) / self.workers
                took = self.takes * max(1, load) * (0.9 + next(self._serials) % 5 / 20)
                heappush(self._running, (self.now + min(took, 5), self.now, took > 5))
            if wanted > limit.whole:
                limit.held(self.now)
            self.now, started, lost = heappop(self._running)
            limit.ended(skill, started, self.now - started, lost, self.now)
            limits.append(limit.whole - self.long)
        return limits


def mean(values):
    return sum(values) / len(values)


@pytest.mark.parametrize(
    ("workers", "guess", "long"), [(10, 1, 0), (4, 1, 0), (10, 0.3, 0), (10, 1.6, 0), (10, 1, 20)]
)
def test_it_settles_on_a_short_queue_whatever_it_first_took_the_latency_to_be(workers, guess, long):
    model = Model(workers, guess, long)
    model.run(30)
    limits = model.run(60)
    assert 1.3 * workers < mean(limits) < 2.3 * workers
    assert min(limits) >= 0.7 * workers
    assert 0.9 < model.limit.usual < max(1.1, guess)
    assert model.limit.lifted == ""


def test_a_steady_peer_is_seldom_probed():
    model = Model()
    model.run(30)
    assert mean([limit <= 10 for limit in model.run(200)]) < 0.05


@pytest.mark.parametrize(("workers", "takes"), [(4, 1), (2, 1), (25, 1), (10, 3)])
def test_it_follows_a_change_of_capacity_or_of_latency(workers, takes):
    model = Model()
    model.run(30)
    model.workers, model.takes = workers, takes
    model.run(100 * takes)
    assert workers <= mean(model.run(20 * takes)) <= 2.4 * workers
    assert model.limit.lifted == ""


def test_it_is_lifted_soon_after_the_peer_keeps_up_with_all_its_slots():
    model = Model()
    model.run(30)
    model.workers = 100
    model.run(30)
    assert model.limit.lifted == "it keeps up with all its slots"


def test_it_does_not_grow_while_it_holds_nobody_back_and_is_then_forgotten():
    model = Model()
    model.run(30)
    model.run(10, wanted=5)
    assert not model.limit.is_stale(model.now)
    assert len(set(model.run(45, wanted=5))) == 1
    assert model.limit.is_stale(model.now)


def test_when_long_calls_have_all_its_slots_it_doubles_once_for_each_silence():
    model = Model()
    before = model.run(30)[-1]
    for seconds in (5, 11, 12):
        model.limit.held(model.now + seconds)
    assert model.limit.whole == pytest.approx(2 * before, abs=1)


def test_it_steers_by_another_skill_once_its_own_is_no_longer_called():
    model = Model()
    model.run(30)
    model.workers = 20
    model.run(100, skill="other")
    assert (model.limit.skill, mean(model.run(20, skill="other")) > 20) == ("other", True)


def test_a_skill_counts_as_slower_only_while_it_is():
    model = Model()
    model.run(30)
    model.limit.ended("report", 0, 30, False, model.now)
    model.limit.ended("lookup", 29, 1, False, model.now)
    assert model.limit.slower == {"report"}
    model.run(20)
    model.limit.ended("report", model.now - 1, 1, False, model.now)
    model.run(20, skill="report")
    assert model.limit.slower == set()


@pytest.mark.parametrize(("lasted", "least", "most"), [(1.5, 1.17, 1.18), (60, 1.9, 2)])
def test_the_queue_that_it_aims_for_follows_the_callers_budgets(lasted, least, most):
    limit = AdaptiveLimit("s", 1, 5, 64, lambda *_: 0, 0)
    limit.lost("s", 3600)
    limit.lost("other", 0)
    assert 5 < limit.lost_after < 6
    for _ in range(100):
        limit.lost("s", lasted)
    assert least <= limit.target <= most


def test_answers_from_behind_a_backlog_do_not_end_the_first_probe():
    limit = AdaptiveLimit("s", 1, 5, 64, lambda *_: 0, 0)
    limit.cut(Load(50, 10, 5), backlog=200, now=10)
    for tick in range(100):
        limit.ended("s", 9, 4.5, False, 13.5 + tick / 10)
    assert (limit.lifted, limit.whole, limit.draining_until) == ("", 8, 55)


def test_a_probe_whose_calls_go_on_being_lost_goes_deeper_and_a_backlog_is_no_excuse_for_ever():
    limit = AdaptiveLimit("s", 1, 5, 64, lambda *_: 0, 0)
    limit.cut(Load(100, 20, 5), backlog=10**6, now=0)
    limits = []
    for started in (1, 6, 17, 28, 39):
        limit.ended("s", started, 5, True, started + 5)
        limits.append(limit.whole)
    assert (limits, limit.draining_until) == ([16, 8, 4, 3, 3], 80)


@pytest.mark.parametrize(("latency", "whole"), [(5, 14), (60, 1), (0.01, 64)])
def test_observe_mode_estimates_a_limit_between_one_and_the_slots(latency, whole):
    limit = AdaptiveLimit("s", 1, 5, 64, lambda *_: 0, 0)
    limit.estimate(Load(46.5, 10, latency))
    assert limit.whole == pytest.approx(whole, abs=0.5)


def test_only_a_skill_that_stayed_quick_and_lost_nothing_is_spared():
    limit, seen = AdaptiveLimit("s", 1, 5, 64, lambda *_: 0, 0), Round(0)
    calls = [("s", 5, True), ("once", 0.1, False), ("lost", 0.1, False), ("lost", 0.1, True)]
    for call in calls + [("quick", 0.5, False), ("queued", 2, False)] * 2:
        seen.add(*call)
    limit.learn_from(seen)
    assert limit.spared == {"quick"}


def test_a_round_measures_its_calls_and_keeps_a_bounded_number_of_skills():
    seen = Round(0)
    for number in range(1000):
        seen.add(str(number), *[(2, False), (2, False), (6, False), (6, True)][number % 4])
    calls = seen.all
    assert (calls.mean, calls.lost_share, calls.lost_after) == (4, 0.25, 6)
    assert (calls.deviation, len(seen.skills) < 100) == (pytest.approx(2, rel=0.01), True)
