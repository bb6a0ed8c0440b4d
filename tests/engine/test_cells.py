import asyncio
from collections import Counter

import pytest

import seawall
from seawall._config.reader import parse_config
from seawall._policy.cells import cells_of
from tests.engine.helpers import wall_with

TENANTS = [f"tenant-{number}" for number in range(100)]


def cells(names):
    return {name: {"peers": f"http://{name}.test"} for name in names}


def placement(tenants=TENANTS, **settings):
    parsed = parse_config({"dependency": {"d": settings}}).dependency["d"]
    return {tenant: cells_of(parsed, tenant) for tenant in tenants}


def test_the_hash_never_changes():
    placed = placement(TENANTS[:16], cell=cells("abcd"))
    assert "".join(own[0] for own in placed.values()) == "ddcaadbacdbbbdbc"


def test_adding_a_cell_moves_its_share_and_no_more():
    many = [f"t{number}" for number in range(5_000)]
    before, after = placement(many, cell=cells("abcd")), placement(many, cell=cells("abcde"))
    moved = [after[tenant][0] for tenant in many if before[tenant] != after[tenant]]
    assert set(moved) == {"e"}
    assert len(moved) / len(many) == pytest.approx(1 / 5, abs=0.02)


def test_draining_moves_only_that_cells_tenants():
    draining = cells("abcd")
    draining["a"]["draining"] = True
    before, after = placement(cell=cells("abcd")), placement(cell=draining)
    assert all((before[t] == after[t]) == (before[t] != ["a"]) for t in TENANTS)


def test_pins_and_shuffle_sharding():
    placed = placement(cell=cells("abcde"), cells_per_tenant=2, tenant={"tenant-0": {"cells": "e"}})
    assert placed.pop("tenant-0") == ["e"]
    assert len({frozenset(own) for own in placed.values()}) == 10


async def ask(wall, tenant, fn):
    with wall.tenant(tenant):
        return await wall["d"].attempt(fn)


@pytest.mark.virtual
@pytest.mark.parametrize("walls", [True, False])
async def test_a_flood_harms_no_other_tenant(walls):
    capped = {"cell": cells("abcd"), "slots": 40, "per_tenant": {"slots": 4}}
    wall = wall_with(queue=0, **(capped if walls else {"slots": 160}))
    callers = ["tenant-0"] * 500 + TENANTS[1:]
    outcomes = await asyncio.gather(*(ask(wall, t, one_second) for t in callers))
    assert all(out.ok for out in outcomes[500:]) is walls


async def one_second():
    await asyncio.sleep(1)


@pytest.mark.virtual
async def test_a_crashed_cell_affects_no_other_and_nothing_spills():
    wall = wall_with(cell=cells("abcd"), idempotent=True)
    home, reached = placement(cell=cells("abcd")), Counter()

    async def work():
        call = seawall.current()
        reached[call.peer == f"http://{home[call.tenant][0]}.test"] += 1
        if call.peer == "http://a.test":
            raise ConnectionError

    for tenant in TENANTS:
        assert (await ask(wall, tenant, work)).ok == (home[tenant] != ["a"])
    assert list(reached) == [True]
    assert [wall.status()[name].breaker for name in ("d", "d/a", "d/b")] == [
        "closed",
        "open",
        "closed",
    ]
