"""When an input is held, and when its failures are forgotten."""

import asyncio

import pytest

from seawall._config.dependency import Quarantine as QuarantineSettings
from seawall._policy.balancing.peer import Peer
from seawall._policy.faults import Fault
from seawall._policy.quarantine import Quarantine, Strike
from tests.engine.helpers import Backend, fail, ok, wall_with
from tests.engine.test_loop_guard import from_model
from tests.engine.test_quarantine import Service, alternate

pytestmark = pytest.mark.virtual

A, B = Peer("http://a"), Peer("http://b")


async def test_a_held_input_is_told_how_long_is_left_and_then_starts_with_a_clean_record():
    wall, service = wall_with(quarantine={"hold": 100}), Service()
    await alternate(wall, service, 3)
    await asyncio.sleep(40)
    out = await wall["d"].attempt(service, "poison")
    assert out.retry_after_ms == pytest.approx(60_000, abs=200)
    await asyncio.sleep(60)
    assert not (await alternate(wall, service, 10)).ok
    assert service.runs["poison"] == 6


async def test_an_input_that_succeeds_now_and_then_is_never_held():
    wall, backend = wall_with(quarantine=True), Backend(*[ValueError, ValueError, None] * 3)
    for _ in range(9):
        await wall["d"].attempt(backend, "flaky")
        await wall["d"].call(ok)
    assert backend.calls == 9


@pytest.mark.parametrize(("others_are_served", "runs"), [(False, 2), (True, 3)])
async def test_a_retry_spends_the_last_chance_only_if_its_failure_would_prove_something(
    others_are_served, runs
):
    wall, service = wall_with(quarantine=True, idempotent=True), Service()
    poison = asyncio.create_task(wall["d"].attempt(service, "poison"))
    await asyncio.sleep(0.2)
    if others_are_served:
        await wall["d"].call(service, "good")
    assert (await poison).attempts == runs


class Record:
    """A quarantine of two peers, at which other inputs are served when the test says so."""

    def __init__(self):
        self.quarantine = Quarantine(QuarantineSettings())
        self.order = 0

    def fails(self, mark, peer):
        self.order += 1
        strike = Strike(0, peer, Fault.CRASHED, "", self.order)
        return self.quarantine.strike(None, mark, strike, peers=2)

    def serves_another(self, peer):
        self.order += 1
        self.quarantine.served(None, "good", peer, self.order)


def test_with_two_peers_an_input_must_fail_on_both_and_its_evidence_is_bounded():
    record = Record()
    for _ in range(50):
        assert not record.fails("poison", A)
        record.serves_another(A)
    assert len(record.fails("poison", B)) == 7
    assert not record.fails("poison", B)
    record.quarantine.clear(None, "poison")
    assert record.quarantine.held_for("poison", 0) is None


def test_an_outage_strikes_off_only_the_failures_on_the_peer_that_is_down():
    record = Record()
    record.fails("poison", A)
    record.serves_another(A)
    record.fails("poison", A)
    for mark in ("one", "two", "poison", "four", "poison"):
        assert not record.fails(mark, B)
    assert record.quarantine.failed_on(None, "poison", 0) == {A}
    assert record.quarantine.failed_on(None, "four", 0) == set()


async def test_a_success_ends_a_models_loop():
    wall = wall_with(loop_guard={"failures": 3}, breaker=False)
    for _ in range(3):
        await from_model(wall, fail, ValueError)
        await from_model(wall, fail, ValueError)
        assert await from_model(wall, ok) == "ok"


@pytest.mark.parametrize("hold", [20, 3600])
async def test_after_its_hold_a_looping_call_gets_one_more_try(hold):
    wall, statuses = wall_with(loop_guard={"failures": 2, "hold": hold}, breaker=False), []
    for pause in (0, 0, hold - 1, 2, 0):
        await asyncio.sleep(pause)
        statuses.append(await from_model(wall, fail, ValueError))
    assert statuses == ["failed", "failed", "quarantined", "failed", "quarantined"]


def test_holds_that_have_ended_make_room_and_only_one_that_is_cut_short_is_reported(monkeypatch):
    monkeypatch.setattr("seawall._policy.quarantine.MAX_HOLDS", 2)
    quarantine = Quarantine(QuarantineSettings())
    quarantine.hold(None, "released", now=0, seconds=100)
    quarantine.release("released")
    for mark, now in (("expired", 0), ("oldest", 200), ("newer", 201), ("newest", 202)):
        quarantine.hold(None, mark, now, seconds=100)
    assert (list(quarantine.holds), quarantine.crowded_out) == (["newer", "newest"], 1)


def test_the_late_success_of_an_old_call_does_not_undo_what_a_newer_one_showed():
    record = Record()
    record.fails("poison", A)
    record.serves_another(A)
    record.quarantine.served(None, "slow", A, order=0)
    record.fails("poison", A)
    assert record.fails("poison", B)
