import asyncio
from collections import Counter

import pytest

import seawall
from seawall._policy.fingerprint import fingerprint
from tests.engine.helpers import hang, start, wall_with

pytestmark = pytest.mark.virtual

PEERS = [f"http://127.0.0.1:{port}" for port in (1, 2, 3)]


class Service:
    def __init__(self, error=ConnectionError):
        self.runs, self.down, self.error = Counter(), set(), error

    async def __call__(self, text):
        self.runs[text] += 1
        await asyncio.sleep(0.1)
        if text.startswith("poison") or seawall.current().peer in self.down:
            raise self.error


async def alternate(wall, service, times, text="poison"):
    for number in range(times):
        out = await wall["d"].attempt(service, text)
        assert (await wall["d"].attempt(service, f"good {number}")).ok
    return out


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("peers", [PEERS, []])
async def test_a_poison_input_runs_three_times_while_good_ones_flow(peers, idempotent):
    wall, service = wall_with(peers=peers, quarantine=True, idempotent=idempotent), Service()
    out = await alternate(wall, service, 100)
    assert (service.runs["poison"], out.status, out.executed) == (3, "quarantined", "no")
    await asyncio.sleep(3600)
    await wall["d"].attempt(service, "poison")
    assert service.runs["poison"] > 3


async def test_it_is_off_unless_configured():
    service = Service()
    await alternate(wall_with(breaker=False), service, 10)
    assert service.runs["poison"] == 10


@pytest.mark.parametrize("inputs", [1, 2, 10])
async def test_an_outage_condemns_nothing(inputs):
    wall, service = wall_with(peers=PEERS, quarantine=True, breaker=False), Service()
    await wall["d"].call(service, "warm")
    service.down = set(PEERS)
    for number in range(60):
        assert (await wall["d"].attempt(service, str(number % inputs))).status == "failed"
    service.down = set()
    await wall["d"].call(service, "warm")
    for number in range(inputs):
        assert (await wall["d"].attempt(service, str(number))).ok


async def test_one_dead_peer_condemns_nothing():
    wall, service = wall_with(peers=PEERS[:2], quarantine=True, breaker=False), Service()
    service.down = {PEERS[0]}
    outcomes = [await wall["d"].attempt(service, str(number % 2)) for number in range(200)]
    assert "quarantined" not in {out.status for out in outcomes}


async def test_one_input_repeated_does_not_open_the_breaker():
    wall, service = wall_with(quarantine=True), Service()
    for _ in range(50):
        await wall["d"].attempt(service, "poison")
    assert (await wall["d"].attempt(service, "good")).ok


async def test_failures_spread_beyond_the_window_do_not_add_up():
    wall, service = wall_with(quarantine=True), Service()
    for _ in range(6):
        assert (await alternate(wall, service, 1)).status == "failed"
        await asyncio.sleep(400)


async def test_a_hold_is_for_one_tenant_and_skill():
    wall, service = wall_with(quarantine=True), Service()
    with wall.tenant("a"):
        assert (await alternate(wall, service, 4)).status == "quarantined"
        assert (await wall["d"].options(skill="s").attempt(service, "poison")).status == "failed"
    with wall.tenant("b"):
        assert (await wall["d"].attempt(service, "poison")).status == "failed"


def test_fingerprints_ignore_form_but_not_content():
    one = {"q": "café  au\nlait ", "n": 3, "messageId": "1"}
    other = {"messageId": "2", "n": 3.0, "q": "cafe\N{COMBINING ACUTE ACCENT} au lait"}
    assert fingerprint(one) == fingerprint(other)
    assert fingerprint(one, exact=True) != fingerprint(other, exact=True)
    different = [one, one | {"n": 4}, ["a", "b"], ["ab"], [["a"], "b"], "3", 3, True, 1, None]
    assert len(set(map(fingerprint, different))) == len(different)


def test_a_fingerprint_survives_cycles_and_depth():
    cycle, deep = [], []
    cycle.append(cycle)
    for _ in range(5_000):
        deep = [deep]
    assert fingerprint(cycle) != fingerprint(deep)


class Plain:
    def __init__(self, number):
        self.number = number


class Comparable(Plain):
    __hash__ = None

    def __eq__(self, other):
        return self.number == other.number


def test_objects_that_live_at_one_address_in_turn_are_told_apart():
    assert len({fingerprint(Plain(number)) for number in range(50)}) == 50
    same = Plain(1)
    before, same.number = fingerprint(same), 2
    assert fingerprint(same) == before


def test_objects_that_define_equality_go_by_their_attributes():
    one, equal, other = Comparable(1), Comparable(1), Comparable(2)
    assert fingerprint(one) == fingerprint(equal) != fingerprint(other)


async def test_a_hold_spares_another_function_with_the_same_arguments():
    wall = wall_with(quarantine=True)

    async def parse(text):
        if text == "poison":
            raise ValueError

    async def echo(text):
        return text

    assert (await alternate(wall, parse, 4)).status == "quarantined"
    assert await wall["d"].call(echo, "poison") == "poison"


async def test_the_failures_that_showed_an_outage_are_not_held_against_their_inputs():
    wall, service = wall_with(quarantine={"failures": 2}, breaker=False), Service()
    for number in range(10):
        await wall["d"].attempt(service, f"poison {number}")
    await wall["d"].call(service, "good")
    assert (await alternate(wall, service, 2, "poison 0")).status == "failed"


@pytest.mark.parametrize(("given", "status"), [({}, "failed"), ({"text": "x"}, "quarantined")])
async def test_only_a_call_that_shows_an_input_can_be_held(given, status):
    wall = wall_with(quarantine=True)

    async def crashes(text=None):
        raise ValueError

    for number in range(4):
        out = await wall["d"].attempt(crashes, **given)
        await wall["d"].call(asyncio.sleep, 0, number)
    assert out.status == status


@pytest.mark.parametrize("named", [{"skill": "s"}, {"input": "the order"}])
async def test_with_a_skill_or_an_input_a_hold_is_for_any_function(named):
    wall, service = wall_with(quarantine=True), Service()
    dependency = wall["d"].options(**named)
    for number in range(3):
        await dependency.attempt(service, "poison")
        await wall["d"].call(service, f"good {number}")
    assert (await dependency.attempt(lambda text: service(text), "poison")).status == "quarantined"


async def test_an_input_that_failed_on_one_peer_goes_next_to_another_though_that_is_busier():
    wall, service = wall_with(peers=PEERS[:1], quarantine=True), Service()
    await start(*(wall["d"].call(hang) for _ in range(40)))
    wall["d"].add_peer(PEERS[1])
    tried = [(await wall["d"].attempt(service, "poison")).peer for _ in range(2)]
    assert tried == [PEERS[1], PEERS[0]]


async def test_listeners_are_told_whose_input_is_held_and_for_how_long():
    wall, events = wall_with(quarantine={"hold": 90}), []
    wall.listen(lambda event: event.kind == "quarantine" and events.append(event))
    with wall.tenant("acme"):
        out = await alternate(wall, Service(), 4)
    (event,) = events
    assert (event.state, event.tenant, event.seconds) == ("held", "acme", 90)
    assert event.ref[:12] in out.reason
