"""What status and metrics are read from."""

import pytest

from seawall._policy.counters import BUCKETS, Counters, Histogram
from seawall._policy.faults import Failure, Fault
from seawall._policy.limits.limit import LOW
from seawall._policy.streaks import Streaks


def test_each_time_goes_to_the_first_bucket_that_holds_it():
    histogram = Histogram()
    for seconds in (7200, 0.5, 0.3, 0.0005):
        histogram.add(seconds)
    rows = zip((*BUCKETS, None), *histogram.read(), strict=True)
    assert [row for row in rows if row[1]] == [(0.001, 1, 0.0005), (0.5, 2, 0.8), (None, 1, 7200)]


def test_a_peer_is_silent_after_timeouts_with_no_success_between_or_since():
    streaks = Streaks()

    def times_out(successes):
        streaks.call_failed(Failure(Fault.TIMEOUT), successes, now=0)
        return streaks.is_silent(successes)

    assert [times_out(0), times_out(1), times_out(1)] == [False, False, True]
    assert not streaks.is_silent(2)


def test_failed_handshakes_are_remembered_until_one_succeeds():
    streaks = Streaks()
    for now in (3, 5):
        streaks.request_ended("handshake", Failure(Fault.TIMEOUT), 0, now)
    assert (streaks.failed_since(4), streaks.failed_since(6)) == (True, False)
    streaks.request_ended("handshake", None, 0, now=7)
    assert not streaks.failed_since(4)


DENIED = Failure(Fault.CALLER, "HTTP 401")


def test_credentials_count_as_refused_from_the_third_refusal_with_no_success_between():
    streaks = Streaks()
    refused = [streaks.call_failed(DENIED, successes, now=0) for successes in (0, 0, 1, 1, 1)]
    assert refused == [False, False, False, False, True]
    assert streaks.fails("listing")
    assert not streaks.call_failed(Failure(Fault.CALLER, "HTTP 404"), 1, now=0)


@pytest.mark.parametrize(("kind", "still_refused"), [("handshake", False), ("card", True)])
def test_a_public_card_does_not_show_that_the_credentials_work(kind, still_refused):
    streaks = Streaks()
    assert [streaks.request_ended("listing", DENIED, 0, 0) for _ in range(3)][-1]
    assert not streaks.request_ended(kind, None, 0, now=0)
    assert (streaks.fails("listing"), streaks.totals) == (still_refused, {"listing": 3})


@pytest.mark.parametrize(
    ("fault", "is_failing"), [(Fault.TIMEOUT, True), (Fault.THROTTLED, True), (Fault.CALLER, False)]
)
def test_a_listing_that_fails_by_its_callers_fault_says_nothing_of_the_peer(fault, is_failing):
    streaks = Streaks()
    assert streaks.request_ended("listing", Failure(fault), 0, now=1) is is_failing
    assert (streaks.fails("listing"), streaks.totals["listing"]) == (is_failing, is_failing)
    assert not streaks.failed_since(0)


def test_a_refused_key_is_everyones_once_two_tenants_meet_it_with_no_success_between():
    streaks = Streaks()
    calls = [("a", 0), ("a", 0), ("b", 1), ("a", 1)]
    assert [streaks.tenant_refused(*call) for call in calls] == [False, False, False, True]


def test_a_peer_that_answers_with_errors_is_not_silent():
    streaks = Streaks()
    for fault in (Fault.TIMEOUT, Fault.CALLER, Fault.GATEWAY, Fault.TIMEOUT):
        streaks.call_failed(Failure(fault), 0, now=0)
    assert (streaks.is_silent(0), streaks.faults) == (False, ("timeout", "gateway", "timeout"))


def test_a_histogram_that_nobody_reads_stays_small():
    histogram = Histogram()
    for _ in range(1000):
        histogram.add(1)
    assert (len(histogram.unsorted) < 100, sum(histogram.read()[0])) == (True, 1000)


@pytest.mark.parametrize(
    ("fault", "how", "has_tenant", "counts"),
    [
        (Fault.TRANSIENT, {}, True, ""),
        (Fault.THROTTLED, {"tenant_only": True}, True, ""),
        (Fault.BUSY, {"limit": "slots"}, True, "refused shed"),
        (Fault.BUSY, {"tenant_only": True}, True, "refused capped excused apart"),
        (Fault.BUDGET, {"tenant_only": True}, True, "refused capped"),
        (Fault.OPEN, {"limit": "scoped_breaker"}, True, "refused apart"),
        (Fault.OPEN, {"limit": "scoped_breaker", "tenant_only": True}, False, "refused apart"),
        (Fault.THROTTLED, {"low_only": True}, True, "excused apart"),
        (Fault.TIMEOUT, {"low_only": True}, True, ""),
    ],
)
def test_which_failures_are_refusals_and_which_spend_no_error_budget(
    fault, how, has_tenant, counts
):
    counters, failure = Counters(), Failure(fault)
    vars(failure).update(how)
    counters.failed(failure, LOW, has_tenant)
    names = ("refused", "shed", "capped", "excused", "apart")
    assert [name for name in names if getattr(counters, name)] == counts.split()
    assert counters.served() == ("refused" not in counts)
