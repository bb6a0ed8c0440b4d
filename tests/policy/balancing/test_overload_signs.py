"""Which lost calls show an overload. The peer here usually answers in 1 s, and has 64 slots."""

from types import SimpleNamespace

import pytest

from seawall._config.dependency import DependencySettings
from seawall._policy.balancing.overload import Overload
from seawall._policy.balancing.peer_set import PeerSet
from seawall._policy.faults import Fault
from seawall._policy.limits.limit import NORMAL


class Call(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__
    tenant = answered_at = queued_at = None
    skill, priority = "s", NORMAL


class Backend:
    """Ends calls as a test says, one each half second, while `running` others go on."""

    def __init__(self, running=20, **settings):
        self.peers, self.changes, self.now = PeerSet(), [], 100.0
        self.peers.replace([None])
        (self.peer,) = self.peers
        self.peer.history.usual = self.peer.history.quickest = 1
        self.overload = Overload(self.peers, self.changes.append)
        self.overload.configure(DependencySettings(**settings), 0)
        self.running, self.streams = running, 0
        self.answer(*[1] * 21)

    def _call(self, ran, **about):
        self.now += 0.5
        self.peer.running = {Call(): self.now for _ in range(self.running)}
        self.peer.running |= {Call(answered_at=self.now): self.now for _ in range(self.streams)}
        return Call(peer=self.peer, started=self.now - ran, **about)

    def answer(self, *latencies, **about):
        for latency in latencies:
            call = self._call(latency, **about)
            self.peer.attempts.ok += 1
            if self.peer in self.overload.watched:
                self.overload.served(call, latency, self.now)
            self.peer.health.latencies.append(latency)

    def lose(self, count=1, after=5, fault=Fault.TIMEOUT, **about):
        """Returns whether overload excuses the last of them."""
        calls = (self._call(after, **about) for _ in range(count))
        return [self.overload.ended(call, fault, after, self.now) for call in calls][-1]

    @property
    def states(self):
        return [change.state for change in self.changes]


@pytest.mark.parametrize(
    ("latency", "count", "after", "running", "is_cut"),
    [
        (3, 4, 5, 64, True),
        (3, 3, 5, 64, False),
        (3, 4, 5, 20, False),
        (3, 5, 5, 20, True),
        (3, 20, 5, 3, False),
        (2.4, 20, 5, 64, False),
        (1, 20, 5, 64, False),
        (0.5, 20, 1.2, 64, False),
        (1, 4, 1.2, 64, True),
        (1, 3, 1.2, 64, False),
    ],
    ids=[
        "late answers, then a run of losses",
        "too short a run",
        "with free slots",
        "with free slots, it takes one more",
        "too few calls for a queue",
        "answers with time to spare",
        "a hang",
        "budgets that never were enough",
        "every answer only just in time",
        "the same, and too short a run",
    ],
)
def test_losses_in_a_row(latency, count, after, running, is_cut):
    backend = Backend(running)
    backend.answer(*[latency] * 7)
    assert backend.lose(count, after) is is_cut
    assert (backend.states, backend.peer.limit < 64) == (["cut"] * is_cut, is_cut)


@pytest.mark.parametrize(
    ("answers", "running", "is_cut"),
    [
        ([3] * 5, 20, True),
        ([3] * 15, 20, False),
        ([3, 3, 3, 3, 1], 20, False),
        ([3, 3, 3, 3, 1], 64, True),
    ],
    ids=["a standing queue", "few losses", "some answers are quick", "but the slots are full"],
)
def test_losses_among_answers(answers, running, is_cut):
    backend = Backend(running)
    for _ in range(20):
        backend.answer(*answers)
        backend.lose()
    assert bool(backend.states) is is_cut


def test_heavy_losses_count_though_some_answers_are_quick():
    backend = Backend()
    for latency in [3, 3, 3, 1] * 3:
        backend.answer(latency)
        backend.lose()
    assert backend.states == ["cut"]


@pytest.mark.parametrize(("latency", "is_cut"), [(3, True), (2, False)])
def test_of_several_skills_the_one_that_loses_calls_is_judged_by_its_own_answers(latency, is_cut):
    backend = Backend()
    for _ in range(14):
        backend.lose()
        backend.answer(latency)
        backend.answer(0.1, 0.1, skill="ping")
    assert bool(backend.states) is is_cut
    assert backend.overload.sparing("ping") == [backend.peer] * is_cut
    assert backend.overload.sparing("s") == []
    backend.lose(skill="ping")
    assert backend.overload.sparing("ping") == []


@pytest.mark.parametrize(("other", "is_cut"), [("b", False), ("a", True)])
def test_one_tenants_losses_show_nothing_while_another_is_served(other, is_cut):
    backend = Backend(64)
    for _ in range(20):
        backend.answer(3, tenant=other)
        backend.lose(tenant="a")
    assert bool(backend.states) is is_cut


@pytest.mark.parametrize(
    ("how", "is_cut"),
    [
        ({"fault": Fault.CANCELLED}, True),
        ({"fault": Fault.CANCELLED, "after": 50}, False),
        ({"fault": Fault.TRANSIENT}, False),
        ({"answered_at": 1}, False),
    ],
    ids=["cancels", "cancels all at once", "errors", "streams that have begun"],
)
def test_which_endings_are_losses(how, is_cut):
    backend = Backend(64)
    backend.answer(*[0.8 * how.get("after", 5)] * 7)
    backend.lose(6, **how)
    assert bool(backend.states) is is_cut


def test_a_peer_that_loses_a_call_now_and_then_is_soon_no_longer_watched():
    backend = Backend()
    backend.lose()
    backend.answer(*[1] * 13)
    assert not backend.overload.watched


def overloaded():
    backend = Backend(64)
    backend.answer(*[4] * 7)
    backend.lose(4)
    return backend


def test_a_backlog_excuses_losses_only_for_a_while_and_a_hang_is_not_cut_again():
    backend = overloaded()
    assert backend.lose()
    backend.overload.held(backend.now + 40)
    backend.now += 81
    assert not backend.lose(8)


def test_after_a_false_alarm_it_takes_far_more_losses_or_more_calls_to_cut_again():
    backend = overloaded()
    backend.running = 20
    backend.answer(*[4] * 60)
    assert backend.changes[-1].reason == "fewer calls were answered no sooner"
    assert (backend.peer.limit, backend.peer.history.usual) == (64, 4)
    backend.answer(*[9] * 7)
    backend.lose(20, after=10)
    assert backend.states == ["cut", "lifted"]
    backend.running = 100
    backend.lose(after=10)
    assert backend.states == ["cut", "lifted", "cut"]


def test_a_reload_keeps_a_limit_under_the_new_slots_and_lifts_that_of_a_removed_peer():
    backend = overloaded()
    backend.overload.configure(DependencySettings(slots=50, adaptive=True), backend.now)
    assert (backend.states, backend.peer.limit < 50) == (["cut"], True)
    backend.peers.replace(["http://other"])
    backend.overload.configure(DependencySettings(), backend.now)
    assert not backend.lose(9)
    assert (backend.states, backend.overload.watched) == (["cut", "lifted"], {})


def test_a_pinned_limit_replaces_the_learned_one_and_is_never_above_the_slots():
    backend = overloaded()
    for pinned, limit in ((10, 10), (100, 64)):
        backend.overload.pinned = pinned
        backend.overload.configure(DependencySettings(), backend.now)
        assert (backend.states, backend.peer.limit) == (["cut", "lifted"], limit)


@pytest.mark.parametrize("streams", [0, 20])
def test_the_first_cut_is_to_a_little_under_what_the_peer_has_been_serving(streams):
    backend = Backend(40)
    backend.streams = streams
    backend.answer(*[4] * 7)
    backend.peer.attempts.ok = 1100
    # 10 calls a second of late, at 1 s each. Before that it was far busier.
    backend.peer.history.batches.extend([(backend.now - 9, 0, 1), (backend.now - 7.5, 1000, 1)])
    backend.lose(5)
    assert backend.peer.limit == streams + 8


@pytest.mark.parametrize(
    ("fault", "queued", "sheds"),
    [(Fault.CUT, True, True), (Fault.CUT, False, False), (Fault.TIMEOUT, True, False)],
)
def test_only_a_budget_that_ran_out_after_queueing_turns_the_queue_newest_first(
    fault, queued, sheds
):
    backend = Backend(slots=20)
    backend.lose(fault=fault, queued_at=backend.now - 9 if queued else None)
    assert (backend.now < backend.overload.shedding.until < backend.now + 100) is sheds
