"""The table of which peer owns what."""

from itertools import product

from seawall._engine import affinity
from seawall._engine.affinity import Affinity, Owner


async def test_no_choice_of_tenant_and_id_finds_anothers_entry():
    texts = ["a", "b", "ab", "a b", "1 a", "@1 ab", " ", "task a"]
    table, names = Affinity(), list(product([None, *texts], ["task", "context"], texts))
    for name in names:
        table.remember(*name, Owner("api", repr(name)))
    assert [(await table.owner(*name)).peer for name in names] == list(map(repr, names))


async def test_the_least_recently_used_entry_is_forgotten(monkeypatch):
    monkeypatch.setattr(affinity, "MAX_ENTRIES", 3)
    table, owner = Affinity(), Owner("api", "peer")
    for id_ in "abca":
        table.remember(None, "task", id_, owner)
    await table.owner(None, "task", "b")
    table.remember(None, "task", "d", owner)
    assert [id_ for id_ in "abcd" if await table.owner(None, "task", id_)] == list("abd")
