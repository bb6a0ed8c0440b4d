"""What both stores must do alike."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from seawall._store import (
    ABSENT,
    MAX_BYTES,
    RECORDS,
    Draft,
    Limits,
    StoreFull,
    Tally,
    Tickets,
    key_of,
    open_store,
)
from tests.store.conftest import until

AWKWARD = {
    "text": "a b\n\x00'\"; DROP TABLE records; -- é 🌊 \ud800",
    "numbers": [2**70, -0.1, 1.0],
    "empty": [{}, [], "", None],
}


@pytest.fixture
def connect(url):
    with ExitStack() as stack:
        yield lambda **limits: stack.enter_context(
            closing(open_store(url, timeout=30, limits=Limits(**limits)))
        )


@pytest.fixture
def store(connect):
    return connect()


def add(store, kind="hold", data=None, **fields):
    draft = Draft(kind, data, **fields)
    assert store.add(draft)
    return draft.id


def ids(records):
    return [record.id for record in records]


def race(connect, work, count=4):
    stores = [connect() for _ in range(count)]
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, stores))


def test_an_empty_store_answers_every_question(store):
    assert store.records() == store.tallies() == store.trail() == []
    assert store.record("none") is store.get("ns", "key") is store.update("none") is None
    assert store.items("ns") == {}
    assert store.claim("hold", lease=1) == []
    assert not store.delete("ns", "key")
    assert store.lease([], ttl=1) == set()
    assert store.check() == []


def test_a_record_reads_back_unchanged_on_another_connection(store, connect):
    id = add(store, "hold", AWKWARD, state="held")
    record = connect().record(id)
    assert (record.kind, record.state, record.data) == ("hold", "held", AWKWARD)
    assert (record.resolved, record.due_in, record.claims) == (False, None, 0)
    assert record.created == record.updated == pytest.approx(time.time(), abs=60)
    assert "DROP" not in repr(record)


def test_a_record_delivered_again_does_not_undo_its_resolution(store):
    draft = Draft("hold", {"payload": "private"})
    store.add(draft)
    store.update(draft.id, state="dropped", resolved=True, data={})
    assert not store.add(draft)
    assert [(r.state, r.data) for r in store.records()] == [("dropped", {})]


def test_records_are_filtered_and_paged_newest_first(store):
    made = [add(store, kind) for kind in ["a", "ab", "a", "b", "a", "ab"] * 2]
    store.update(made[2], state="done", resolved=True)
    assert ids(store.records()) == made[::-1]
    assert ids(store.records(kind="a")) == made[::2][::-1]
    assert ids(store.records(state="done")) == ids(store.records(resolved=True)) == [made[2]]
    assert len(store.records(kind="a", state="open", resolved=False)) == 5
    seen, before = [], None
    while page := store.records(before=before, limit=5):
        seen, before = seen + ids(page), page[-1].seq
    assert seen == made[::-1]
    assert store.tallies() == [
        Tally("a", "done", True, 1),
        Tally("a", "open", False, 5),
        Tally("ab", "open", False, 4),
        Tally("b", "open", False, 2),
    ]


@pytest.mark.parametrize("typed", ["", "a b", "' OR 1=1", "\ud800", "*", "x" * 10_000])
def test_text_that_a_user_typed_finds_nothing(store, typed):
    add(store)
    assert store.record(typed) is store.update(typed, state="done") is None
    assert store.records(kind=typed) == store.records(state=typed) == []


def test_an_update_changes_only_what_it_names(store):
    id = add(store, data=[1], due_in=100)
    record = store.update(id, state="seen")
    assert (record.state, record.data) == ("seen", [1])
    assert 50 < record.due_in <= 100
    record = store.update(id, data=None, due_in=None)
    assert (record.state, record.data, record.due_in) == ("seen", None, None)
    assert store.record(id) == record


def test_of_updates_that_expect_one_version_one_wins(store, connect):
    record = store.record(add(store))
    results = race(connect, lambda s: s.update(record.id, expect=record.version, state="mine"))
    assert sum(result is not None for result in results) == 1


def test_each_due_record_is_claimed_by_one_claimant(store, connect):
    due = {add(store, "later", due_in=0) for _ in range(24)}
    add(store, "later", due_in=1000)
    add(store, "later")
    add(store, "later.other", due_in=0)
    store.update(add(store, "later", due_in=0), resolved=True)

    def drain(mine):
        taken = []
        while batch := mine.claim("later", lease=1000, limit=2):
            taken += ids(batch)
        return taken

    assert sorted(id for taken in race(connect, drain) for id in taken) == sorted(due)


def test_a_claim_that_ran_out_passes_on_and_fences_the_first_claimant(store):
    add(store, "later", due_in=0)
    [first] = store.claim("later", lease=0.02)
    [second] = until(lambda: store.claim("later", lease=1000))
    assert (first.claims, second.claims) == (1, 2)
    assert store.update(first.id, expect=first.version, resolved=True) is None
    assert store.update(second.id, expect=second.version, resolved=True).due_in is None


def test_at_the_bound_a_new_record_is_refused_and_none_is_dropped(connect):
    store = connect(unresolved=2)
    kept = [add(store), add(store)]
    with pytest.raises(StoreFull, match="2 unresolved records"):
        add(store)
    assert ids(store.records()) == kept[::-1]
    store.update(kept[0], resolved=True)
    add(store)


def test_retention_removes_only_resolved_records(connect):
    store = connect(resolved=2)
    waiting, *done = [add(store) for _ in range(5)]
    for id in done:
        time.sleep(0.002)
        store.update(id, resolved=True)
    assert ids(store.records()) == [done[3], done[2], waiting]
    connect(resolved_seconds=0).check()
    assert ids(store.records()) == [waiting]
    assert store.tallies() == [Tally("hold", "open", False, 1)]


def test_values_are_kept_apart_by_namespace_and_key(store):
    key = key_of("tenant", "a b\n\ud800{x}")
    version = store.put("one", key, AWKWARD, ttl=100)
    store.put("two", key, None, ttl=100)
    entry = store.get("one", key)
    assert (entry.value, entry.version) == (AWKWARD, version)
    assert 50 < entry.ttl <= 100
    assert store.delete("one", key)
    assert store.items("one") == {}
    assert {k: e.value for k, e in store.items("two").items()} == {key: None}


def test_an_expired_value_is_absent(store):
    version = store.put("ns", "key", 1, ttl=0.02)
    store.put("ns", "other", 1, ttl=float("inf"))
    until(lambda: store.get("ns", "key") is None)
    assert list(store.items("ns")) == ["other"]
    assert not store.delete("ns", "key")
    assert store.put("ns", "key", 2, ttl=100, expect=version) is None
    assert store.put("ns", "key", 2, ttl=100, expect=ABSENT)


def test_compare_and_set_loses_no_increment(store, connect):
    def count(mine):
        for _ in range(20):
            while True:
                entry = mine.get("ns", "n")
                value, version = (entry.value, entry.version) if entry else (0, ABSENT)
                if mine.put("ns", "n", value + 1, ttl=100, expect=version):
                    break

    race(connect, count)
    assert store.get("ns", "n").value == 80


def test_a_stale_version_deletes_nothing(store):
    old = store.put("ns", "key", 1, ttl=100)
    new = store.put("ns", "key", 1, ttl=100)
    assert not store.delete("ns", "key", expect=old)
    assert store.delete("ns", "key", expect=new)


def test_a_full_namespace_refuses_or_evicts(connect):
    store = connect(values=2)
    store.put("ns", "gone", 0, ttl=0)
    store.put("ns", "short", 1, ttl=100)
    store.put("ns", "long", 2, ttl=200)
    with pytest.raises(StoreFull, match="2 values in 'ns'"):
        store.put("ns", "new", 3, ttl=300)
    assert store.put("ns", "long", 4, ttl=200)
    assert store.put("ns", "new", 3, ttl=300, evict=True)
    assert list(store.items("ns")) == ["new", "long"]
    assert list(store.items("ns", limit=1)) == ["new"]


def test_a_revision_moves_with_each_write_to_its_name_alone(store):
    names = ["a", "b", RECORDS]

    def moved(action):
        before = store.revisions(names)
        action()
        after = store.revisions(names)
        return [name for name, old, new in zip(names, before, after, strict=True) if old != new]

    assert moved(lambda: store.put("a", "key", 1, ttl=100)) == ["a"]
    assert moved(lambda: store.put("a", "key", 2, ttl=100, expect=ABSENT)) == []
    assert moved(lambda: store.delete("a", "key")) == ["a"]
    assert moved(lambda: add(store, id="r")) == [RECORDS]
    assert moved(lambda: store.update("r", state="seen")) == [RECORDS]
    assert moved(store.check) == []


def test_slots_go_to_tickets_in_order_of_arrival(store):
    def lease(**tickets):
        return store.lease([Tickets("pool", 2, **tickets)], ttl=100)

    assert lease(waiting=["z", "y", "x"]) == lease(waiting=["x", "y", "z"]) == {"z", "y"}
    assert lease(waiting=["a"]) == set()
    assert lease(waiting=["a"], running=["y"], done=["z"]) == set()
    assert lease(waiting=["x"]) == {"x"}
    assert lease(waiting=["a"], done=["y"]) == {"a"}


def test_pools_are_separate(store):
    pools = [Tickets(key_of("a}", name), 1, [f"{name}1", f"{name}2"]) for name in "pq"]
    assert store.lease(pools, ttl=100) == {"p1", "q1"}


def test_a_ticket_that_is_not_renewed_gives_its_slot_back(store):
    store.lease([Tickets("pool", 2, ["dead", "alive"])], ttl=0.05)
    store.lease([Tickets("pool", 2, running=["alive"])], ttl=100)
    assert until(lambda: store.lease([Tickets("pool", 2, ["a", "b"])], ttl=100)) == {"a"}


def test_work_that_the_store_did_not_know_of_counts_first(store):
    assert store.lease([Tickets("pool", 2, ["new"], running=["a", "b", "c"])], ttl=100) == set()
    assert store.lease([Tickets("pool", 2, ["new"], done=["a", "b"])], ttl=100) == {"new"}


def test_the_audit_trail_keeps_the_newest(connect):
    store = connect(audit=3)
    for n in range(5):
        store.audit({"n": n, **AWKWARD})
    assert [entry.data for entry in store.trail()] == [{"n": n, **AWKWARD} for n in (4, 3, 2)]
    assert store.trail(limit=1)[0].at == pytest.approx(time.time(), abs=60)


def nested(depth):
    data = []
    for _ in range(depth):
        data = [data]
    return data


@pytest.mark.parametrize(
    ("namespace", "key", "value", "ttl", "cause"),
    [
        ("a b", "key", 1, 1, "a name"),
        (RECORDS, "key", 1, 1, "a name"),
        ("ns", "", 1, 1, "a key"),
        ("ns", "k" * 513, 1, 1, "a key"),
        ("ns", "key", object(), 1, "only JSON"),
        ("ns", "key", ["x" * MAX_BYTES], 1, "at most 2,097,152 bytes"),
        ("ns", "key", nested(300), 1, "nested at most 200"),
        ("ns", "key", 1, -1, "negative"),
        ("ns", "key", 1, float("nan"), "negative"),
    ],
    ids=range(9),
)
def test_bad_arguments_are_refused_by_name(store, namespace, key, value, ttl, cause):
    with pytest.raises(ValueError, match=cause):
        store.put(namespace, key, value, ttl=ttl)
    assert store.items("ns") == {}


def test_keys_are_the_same_in_every_release():
    assert key_of("a", None, "é") == '["a",null,"\\u00e9"]'
    assert key_of("a", "b") != key_of("a,b") != key_of('a","b')
    assert len(key_of("x" * 10_000)) == 64
