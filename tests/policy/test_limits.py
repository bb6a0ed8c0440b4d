"""The arithmetic of limits, where a whole call would not show a small error."""

from collections import OrderedDict
from dataclasses import make_dataclass

import pytest
from google.protobuf.wrappers_pb2 import StringValue

from seawall._policy.limits.kept_results import size_of
from seawall._policy.limits.pool_quota import PoolQuota
from seawall._policy.limits.shedding import Shedding
from seawall._policy.limits.spend import TokenQuota
from seawall._policy.rate_headers import Quota


@pytest.mark.parametrize(("now", "wait"), [(0, 4), (1, 3), (3, 1), (4, 0), (10, 0)])
def test_a_providers_tokens_come_back_evenly(now, wait):
    assert TokenQuota(100, 1100, reset=10, now=0).wait(500, now) == pytest.approx(wait)


def test_with_no_known_limit_they_come_back_at_the_reset():
    assert TokenQuota(0, None, reset=10, now=0).wait(0.5, 2) == 8


def test_a_pools_quota_is_unknown_until_every_peer_has_told_its_own():
    pool = PoolQuota()
    pool.told("a", Quota(10, 5, 20), 0)
    assert pool.total("ab", 0) is None
    pool.told("b", Quota(30, 5, 40), 0)
    assert pool.total("ab", 0) == Quota(40, 5, 60)


@pytest.mark.parametrize(
    ("waited", "left", "keeps_its_turn"), [(1, 30, True), (1, 10, False), (30, 3, False)]
)
def test_under_overload_a_waiter_needs_both_patience_and_time_left(waited, left, keeps_its_turn):
    shedding = Shedding()
    shedding.lost(10, now=0)
    assert shedding.can_wait(waited, left, latency=1, now=1) is keeps_its_turn


def test_a_part_that_a_result_holds_twice_counts_once_and_hides_nothing():
    shared = "a" * 10_000
    assert 30_000 < size_of([[shared, shared, "b" * 20_000]], enough=10**6) < 31_000


Box = make_dataclass("Box", ["item"], slots=True)


class Reply:
    def __init__(self, item):
        self.item = item


@pytest.mark.parametrize(
    ("wrap", "counts"),
    [
        (lambda text: OrderedDict(a=text), True),
        (lambda text: Box(Box(text)), True),
        (lambda text: StringValue(value=text), True),
        (Reply, True),
        (lambda text: Reply(Reply(text)), False),
        (lambda text: type("Kind", (), {"text": text}), False),
    ],
    ids=["mapping", "dataclass", "protobuf", "object", "an object's client", "class"],
)
def test_a_result_counts_with_its_data_and_not_with_what_the_program_shares(wrap, counts):
    assert (size_of([wrap("a" * 50_000)], enough=10**6) > 50_000) is counts
