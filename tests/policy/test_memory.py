"""Shares of one limit, and the accounts that draw on them."""

import json
import random

import pytest

from seawall._policy.limits.kept_results import KeptResults, size_of
from seawall._policy.limits.key_table import Ending, UsedKey
from seawall._policy.limits.memory import FREE, Account, MemoryLimit, SharedLimit, footprint
from seawall._policy.outcome import Executed, Status

MIB = 2**20


def test_however_many_tenants_take_all_they_can_a_newcomer_finds_room():
    shares = SharedLimit(1000)
    for tenant, expected in (("a", 500), ("b", 250), ("c", 125)):
        while shares.take(tenant, 1):
            pass
        assert shares.room(tenant) == 0
        assert not shares.take(tenant, 1)
        assert shares.room("newcomer") == expected // 2


def test_one_request_at_a_time_may_outgrow_its_share_while_memory_is_free():
    memory = MemoryLimit(100 * MIB)
    first, second, other = (Account(memory, tenant) for tenant in "aab")
    assert first.resize(400 * MIB)
    assert memory.used == 50 * MIB
    assert not second.resize(MIB)
    assert second.resize(100_000)
    assert not other.resize(30 * MIB)
    assert other.resize(20 * MIB)
    first.close()
    assert second.resize(400 * MIB)
    second.close()
    assert other.resize(40 * MIB)
    assert not Account(memory, "c").resize(400 * MIB)


def test_small_requests_go_only_a_little_past_the_share():
    memory = MemoryLimit(100 * MIB)
    assert Account(memory, "a").resize(50 * MIB)
    while Account(memory, "a").resize(100_000):
        pass
    assert 60 * MIB < memory.used <= 66 * MIB


def test_every_byte_comes_back():
    rng, memory = random.Random(1), MemoryLimit(8 * MIB)
    accounts = [Account(memory, rng.choice(["a", "b", None])) for _ in range(8)]
    for _ in range(3000):
        account, size = rng.choice(accounts), rng.choice([0, FREE, 100_000, MIB, 20 * MIB])
        if rng.random() < 0.9:
            before, fits = account.size, account.resize(size)
            assert account.size == (size if fits else before)
        elif (part := account.split(size)) is not None:
            part.close()
        assert 0 <= memory.used <= 40 * MIB
    for account in accounts:
        account.close()
        account.resize(MIB)
    assert (memory.used, memory.room("a"), memory.room("b")) == (0, 4 * MIB, 4 * MIB)


def test_callers_with_no_tenant_may_use_all_of_it():
    shares = SharedLimit(1000)
    assert [shares.take(None, size) for size in (600, 401, 400)] == [True, False, True]


def test_a_second_request_does_not_get_the_overdraft_of_the_first():
    memory = MemoryLimit(100 * MIB)
    crowd, first, second = Account(memory, "a"), Account(memory, "a"), Account(memory, "a")
    assert crowd.resize(30 * MIB)
    assert first.resize(400 * MIB)
    assert first.resize(300 * MIB)
    crowd.close()
    assert not second.resize(400 * MIB)


def test_a_part_that_outlasts_its_request_stays_counted_or_is_refused():
    memory = MemoryLimit(100 * MIB)
    assert Account(memory, None).resize(60 * MIB)
    request = Account(memory, "a")
    assert request.add(5 * MIB)
    assert request.add(10 * MIB)
    assert request.split(40 * MIB) is None
    part = request.split(10 * MIB)
    assert request.size == pytest.approx(5 * MIB, abs=FREE)
    request.close()
    assert memory.used == pytest.approx(70 * MIB, abs=2 * FREE)
    part.close()
    assert memory.used == 60 * MIB - FREE


@pytest.mark.parametrize(
    "item", [{}, [], "", {"a": 1.5, "b": [None]}, '[{"quoted": ",,,"}]' * 9], ids=str
)
def test_the_footprint_of_json_is_no_less_than_it_takes_and_not_far_more(item):
    text = json.dumps([item] * 2000).encode()
    takes = 2 * len(text) + size_of([json.loads(text)], enough=10**9)
    assert takes <= footprint(text) < 6 * takes


def keep(kept, tenant, size):
    used = UsedKey(tenant, "k", None, 0, Status.OK, Executed.YES, Ending("value", None, None))
    return used, kept.keep(used, size)


def test_kept_results_take_a_quarter_of_the_memory_and_a_tenant_loses_only_its_own_oldest():
    memory = MemoryLimit(4000)
    kept = KeptResults(memory)
    calls = [("b", 200), ("a", 200), ("a", 200), ("a", 200), ("a", 401), ("a", 0)]
    keys, nothing_lost = zip(*(keep(kept, *call) for call in calls), strict=True)
    assert nothing_lost == (True, True, True, False, False, True)
    assert [key.ending is not None for key in keys] == [True, False, True, True, False, True]
    for key in keys:
        kept.release(key)
    assert (memory.used, kept._sizes, kept._held) == (0, {}, {})
    memory.limit = 8000
    assert keep(kept, "a", 1000)[1]


def test_a_result_that_requests_leave_no_room_for_costs_no_older_result():
    memory = MemoryLimit(4000)
    kept = KeptResults(memory)
    older, _ = keep(kept, None, 100)
    assert memory.take(None, 3800)
    assert not keep(kept, None, 300)[1]
    assert (older.ending is not None, memory.used) == (True, 3900)


def test_a_tiny_result_is_not_counted_and_a_huge_one_is_not_measured_to_its_end():
    kept = KeptResults(MemoryLimit(400_000))
    assert kept.measure("ok", None) == 0
    assert 100_000 < kept.measure([str(number) * 1000 for number in range(1000)]) < 110_000


def test_a_tenant_that_has_given_all_back_is_forgotten():
    shares = SharedLimit(1000)
    assert shares.take("a", 10)
    assert shares.take("b", 0)
    shares.give_back("a", 10)
    assert not shares._held
