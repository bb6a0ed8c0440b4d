import asyncio

import pytest

import seawall
from seawall import Seawall
from seawall._engine.api import Dependency, Options
from seawall._policy.faults import Failure, Fault
from tests.engine.helpers import Backend, fail, hang, wall_with

pytestmark = pytest.mark.virtual

A, B = "http://127.0.0.1:1", "http://127.0.0.1:2"


async def cached(*_):
    return "cached"


async def test_another_dependency_serves_through_its_own_walls():
    first = {"peers": A, "fallback": "basic", "slots": 1, "queue": 0}
    wall = Seawall({"dependency": {"d": first, "basic": {"peers": B, "slots": 1, "queue": 0}}})

    async def ask():
        await asyncio.sleep(1)
        return seawall.current().peer

    own, stand_in, refused = await asyncio.gather(*(wall["d"].attempt(ask) for _ in range(3)))
    assert (own.value, own.fallback) == (A, None)
    assert (stand_in.value, stand_in.fallback) == (B, seawall.Fallback("d", "basic", "busy"))
    assert "degraded" in stand_in.for_model()["detail"]
    assert (refused.status, refused.dependency) == ("busy", "d")


async def test_the_function_guarded_by_the_fallback_dependency_runs():
    wall = Seawall({"dependency": {"d": {"fallback": "basic", "idempotent": True}, "basic": {}}})
    wall.guard("basic")(cached)
    assert await wall.guard("d")(fail)(ValueError) == "cached"


@pytest.mark.parametrize("fallback", [cached, lambda *_: "cached"])
async def test_a_function_serves_and_is_tagged_with_the_reason(fallback):
    out = await wall_with(timeout=1, idempotent=True)["d"].options(fallback=fallback).attempt(hang)
    assert (out.value, out.fallback.reason) == ("cached", "timeout")


@pytest.mark.parametrize(
    ("error", "idempotent", "served"),
    [
        (ConnectionError(), False, False),
        (seawall.Transient(executed="no"), False, True),
        (ValueError(), True, True),
        (seawall.Permanent(), True, False),
    ],
)
async def test_it_serves_only_when_safe(error, idempotent, served):
    out = await wall_with(fallback=cached, idempotent=idempotent)["d"].attempt(fail, error)
    assert out.ok is served


async def test_an_answer_built_on_a_degraded_one_is_tagged():
    wall = wall_with(fallback=cached, idempotent=True)
    out = await wall["outer"].attempt(wall["d"].call, fail, ValueError)
    assert (out.value, out.fallback.source) == ("cached", "d")


@pytest.mark.parametrize("through", [(), ("middle",), ("db",)])
async def test_it_serves_when_its_own_timeout_cuts_a_nested_call(through):
    wall = wall_with(timeout=3, idempotent=True, fallback=cached)
    hops = [wall[name].call for name in (*through, "db")]
    out = await wall["d"].attempt(*hops, hang)
    assert (out.value, out.fallback.reason) == ("cached", "timeout")


async def test_it_does_not_serve_when_a_budget_cuts_a_nested_call():
    wall = wall_with(timeout=3, idempotent=True, fallback=cached)

    async def with_own_budget():
        with wall.budget(seconds=1):
            await wall["db"].call(hang)

    assert (await wall["d"].attempt(with_own_budget)).status == "timeout"
    with wall.budget(seconds=1):
        assert (await wall["d"].attempt(wall["db"].call, hang)).status == "timeout"


async def test_it_serves_when_the_nested_call_that_failed_had_two_wrappers():
    wall = wall_with(idempotent=True, fallback=cached)
    assert await wall["d"].call(wall["db"].call, wall.guard("db")(fail)) == "cached"


async def test_a_function_may_classify_the_failure_of_a_nested_call():
    wall = wall_with(idempotent=True, fallback=cached)

    async def look_up():
        try:
            await wall["db"].call(fail, KeyError)
        except KeyError as error:
            raise seawall.Permanent from error

    assert isinstance((await wall["d"].attempt(look_up)).error, seawall.Permanent)


def test_a_fallback_that_cannot_run_is_reported():
    wall, events = wall_with(idempotent=True, fallback=cached), []
    wall.listen(events.append)
    assert wall["d"].attempt_sync(int, "x").status == "failed"
    assert [str(event) for event in events] == [
        "d: fallback skipped: a blocking call cannot use an async function"
    ]


async def test_a_fallback_that_fails_is_reported_without_its_text():
    async def broken():
        raise ValueError("MARKER")

    wall, events = wall_with(idempotent=True, retry=False, fallback=broken), []
    wall.listen(events.append)
    assert isinstance((await wall["d"].attempt(fail)).error, ConnectionError)
    assert list(map(str, events)) == ["d: fallback failed: d.fallback failed: ValueError"]


async def test_an_interrupt_from_the_fallback_passes_through():
    interrupt = type("GraphBubbleUp", (Exception,), {"__module__": "langgraph.errors"})

    async def asks_a_person():
        raise interrupt

    with pytest.raises(interrupt):
        await wall_with(idempotent=True, fallback=asks_a_person)["d"].attempt(fail)


async def test_a_fallback_peer_that_asks_for_input_is_heard():
    async def send():
        if seawall.current().peer == A:
            raise seawall.RateLimited(executed="no")
        raise Failure(Fault.INTERRUPTED, "input is needed", value="task")

    first = {"peers": [A], "retry": False, "fallback": "spare"}
    out = await Seawall({"dependency": {"d": first, "spare": {"peers": [B]}}})["d"].attempt(send)
    assert (out.status, out.value, out.peer) == ("interrupted", "task", B)


def with_spare(spare=(), **settings):
    own = {"idempotent": True, "retry": False, "fallback": "spare"} | settings
    return Seawall({"dependency": {"d": own, "spare": dict(spare)}})


@pytest.mark.parametrize(("seconds", "left"), [(None, 20), (10, 8.7)])
async def test_it_has_its_own_timeout_within_the_callers_budget(seconds, left):
    wall = with_spare({"timeout": 20})

    async def work():
        current = seawall.current()
        return await hang() if current.dependency == "d" else current.remaining

    with wall.budget(seconds=seconds):
        out = await wall["d"].options(timeout=1).attempt(work)
    assert (out.value, out.attempts) == (pytest.approx(left), 2)
    assert wall.status()["d"].fallbacks == 1


async def test_it_sends_the_same_key():
    keys = []

    async def work():
        keys.append(seawall.current().key)
        raise ValueError

    await with_spare()["d"].attempt(work)
    assert keys == [keys[0]] * 2


async def test_a_write_is_not_repeated_because_its_fallback_is_idempotent():
    wall = with_spare({"idempotent": True}, idempotent=False)
    backend = Backend(seawall.Transient(executed="no"), ConnectionError)
    out = await wall["d"].attempt(backend)
    assert (out.status, out.executed, backend.calls) == ("failed", "unknown", 2)


@pytest.mark.parametrize(
    ("spare", "skills", "answer"),
    [
        pytest.param({}, ["search", "book"], "book", id="the one with its skill"),
        pytest.param({}, ["search"], "search", id="the only one"),
        pytest.param({}, ["search", "pay"], None, id="never a guess"),
        pytest.param({"peers": [B]}, ["book"], "ok", id="with peers the same function"),
    ],
)
async def test_which_function_stands_in(spare, skills, answer):
    wall, events = with_spare(spare), []
    wall.listen(lambda event: events.append(event.state))
    for skill in skills:

        async def tell(skill=skill):
            return skill

        tell.__qualname__ = skill
        wall.guard("spare", skill=skill)(tell)
    out = await wall["d"].options(skill="book").attempt(Backend(ValueError))
    assert (out.value, "skipped" in events) == (answer, answer is None)


async def test_the_tag_names_the_last_of_a_chain():
    wall = with_spare({"fallback": cached})
    out = await wall["d"].attempt(fail, ValueError)
    assert out.fallback == seawall.Fallback("d", "spare.fallback", "failed")


async def test_the_tag_reaches_every_call_around_it():
    wall = wall_with(fallback=cached, idempotent=True)
    out = await wall["top"].attempt(wall["middle"].call, wall["d"].call, fail, ValueError)
    assert out.fallback.source == "d"


async def test_work_that_a_peer_owns_has_no_fallback():
    pinned = Dependency(with_spare(peers=[A])._runtime.dep("d"), Options(peer=A))
    assert (await pinned.attempt(Backend(ValueError))).status == "failed"


async def items(*_):
    yield "item"


@pytest.mark.parametrize("generator", [items, lambda *_: (yield)], ids=["async", "sync"])
async def test_a_generator_does_not_stand_in_for_one_result(generator):
    wall, events = wall_with(idempotent=True), []
    wall.listen(lambda event: events.append(event.state))
    out = await wall["d"].options(fallback=generator).attempt(fail, ValueError)
    assert (out.status, events) == ("failed", ["skipped"])


@pytest.mark.parametrize(("own", "answer"), [(None, None), (cached, "cached")])
async def test_two_wrappers_try_each_fallback_once(own, answer):
    broken = Backend(ValueError)
    wall = wall_with(idempotent=True, fallback=broken)
    out = await wall["d"].options(fallback=own).attempt(wall.guard("d")(fail), ValueError)
    assert (out.value, broken.calls) == (answer, 1)


@pytest.mark.parametrize(("delegates", "served"), [(False, True), (True, False)])
async def test_it_serves_when_its_timeout_left_a_nested_call_no_time(delegates, served):
    agent = {"delegation": delegates}
    wall = Seawall({"dependency": {"d": {"timeout": 3, "idempotent": True}, "agent": agent}})

    async def work():
        await asyncio.sleep(0 if delegates else 2.9999)
        await wall["agent"].call(cached)

    with wall.budget(depth=0):
        assert (await wall["d"].options(fallback=cached).attempt(work)).ok is served


async def test_a_function_that_stands_in_for_a_client_meets_the_contract():
    options = Options(front=True, idempotent=True, fallback=cached)
    client = Dependency(wall_with()._runtime.dep("d"), options).options(output={"max_bytes": 3})
    assert (await client.attempt(fail, ValueError)).status == "failed"
