"""The arithmetic of limits, where a whole call would not show a small error."""

from collections import OrderedDict
from dataclasses import make_dataclass

import pytest
from google.protobuf.wrappers_pb2 import StringValue

from seawall._policy.limits.bulkhead import time_to_a_slot
from seawall._policy.limits.kept_results import size_of
from seawall._policy.limits.key_table import KeyTable, UsedKey
from seawall._policy.limits.pool_quota import PoolQuota
from seawall._policy.limits.shedding import Shedding
from seawall._policy.limits.spend import TokenQuota
from seawall._policy.outcome import Executed, Status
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


def test_a_pools_quota_follows_its_peers_as_they_reset_and_leave():
    pool = PoolQuota()
    pool.told("a", Quota(9, 60, 20), 0)
    pool.told("a", Quota(0, 10, 20), 50)
    pool.told("b", Quota(30, 30), 50)
    assert pool.total("ab", 50) == Quota(30, 30, None)
    assert pool.total("a", 65) == Quota(20, 60, 20)
    assert pool.total("ab", 65) is None


def test_newest_first_lasts_for_a_few_times_what_the_lost_calls_did():
    shedding = Shedding()
    shedding.lost(10, now=0)
    shedding.lost(0.1, now=1)
    assert 30 < shedding.until < 60
    shedding.lost(0.1, now=100)
    assert shedding.until < 101


def test_while_callers_cancel_a_long_budget_shows_no_patience():
    shedding = Shedding()
    shedding.lost(10, now=0, cancelled=True)
    assert [shedding.can_wait(waited, 300, latency=1, now=1) for waited in (1, 30)] == [False, True]


@pytest.mark.parametrize(
    ("oldest", "ahead", "seconds"), [(1, 0, 9), (9.9, 0, 2.5), (1, 4, 19), (60, 0, 60), (60, 2, 90)]
)
def test_when_a_busy_caller_is_told_to_come_back(oldest, ahead, seconds):
    assert time_to_a_slot(10, oldest, ahead, slots=4) == seconds


@pytest.mark.parametrize(("tenant", "limit", "room_at"), [(None, 2, 12), ("a", 5, 11)])
def test_a_key_table_that_is_full_says_when_it_has_room_and_has_it_then(tenant, limit, room_at):
    table = KeyTable()
    for number in range(4):
        assert table.reserve(tenant, 99)
        table.add(UsedKey(tenant, str(number), None, 13 - number, Status.OK, Executed.YES, None))
    assert (table.next_expiry, table.room_at(tenant, limit)) == (10, room_at)
    table.expire(room_at - 0.5)
    assert not table.reserve(tenant, limit)
    table.expire(room_at)
    assert table.reserve(tenant, limit)
    table.expire(13)
    assert (table.next_expiry, table._own) == (None, {})
