import asyncio
from contextlib import aclosing, suppress

import pytest

import seawall
from tests.engine.helpers import assert_quiet, clock, fail, ok, settle, start, wall_with

pytestmark = pytest.mark.virtual


def source(*steps, log=None):
    """A number sleeps, an exception type is raised, and text is yielded."""
    log = [] if log is None else log

    async def stream():
        log.append("start")
        try:
            for step in steps:
                if isinstance(step, str):
                    yield step
                else:
                    await (fail(step) if isinstance(step, type) else asyncio.sleep(step))
        finally:
            log.append("closed")

    return stream


async def drain(stream, into=None):
    into = [] if into is None else into
    async for item in stream:
        into.append(item)
    return into


async def test_a_stream_holds_its_slot_to_the_end():
    wall = wall_with(slots=1, queue=0)
    stream = wall.guard("d")(source("a", 1, "b"))()
    assert wall.status()["d"].in_flight == 0
    assert await anext(stream) == "a"
    assert (await wall["d"].attempt(ok)).status == "busy"
    assert await drain(stream) == ["b"]
    assert wall.status()["d"].outcomes["ok"] == 1
    assert_quiet(wall)


@pytest.mark.parametrize(
    ("steps", "items", "took"),
    [(("a", 1, "b", 9, "c"), 2, 3), ((9, "a"), 0, 2), (("a", 1.5) * 9, 7, 10)],
)
async def test_the_idle_timeout_bounds_each_gap_and_the_timeout_the_whole(steps, items, took):
    wall, seen, log, before = wall_with(idle_timeout=2, timeout=10), [], [], clock()
    with pytest.raises(seawall.DeadlineExceeded):
        await drain(wall["d"].stream(source(*steps, log=log)), seen)
    assert (len(seen), clock() - before, log[-1]) == (items, pytest.approx(took), "closed")
    assert_quiet(wall)


async def test_observe_mode_cuts_no_silent_stream():
    dependency = wall_with(mode="observe", idle_timeout=1, timeout=2)["d"]
    assert await drain(dependency.stream(source(9, "a", 9, "b"))) == ["a", "b"]


async def test_a_slow_reader_is_not_an_idle_stream():
    async for _ in wall_with(idle_timeout=1)["d"].stream(source("a", "b")):
        await asyncio.sleep(5)
    assert _ == "b"


@pytest.mark.parametrize(
    ("steps", "starts"), [((ConnectionError,), 3), (("a", ConnectionError), 1)]
)
async def test_nothing_is_repeated_after_the_first_item(steps, starts):
    wall, log = wall_with(idempotent=True), []
    with pytest.raises(ConnectionError):
        await drain(wall["d"].stream(source(*steps, log=log)))
    assert (log.count("start"), wall.status()["d"].outcomes["failed"]) == (starts, 1)


async def test_leaving_early_frees_the_slot():
    wall, log = wall_with(), []
    async with aclosing(wall.guard("d")(source("a", "b", log=log))()) as stream:
        await anext(stream)
    async for _ in wall["d"].stream(source("a", "b", log=log)):
        break
    await settle()
    assert log.count("closed") == 2
    assert_quiet(wall)


async def test_a_reader_that_never_returns_loses_the_slot_at_the_deadline():
    wall, log = wall_with(timeout=5), []
    stream = wall["d"].stream(source("a", "b", log=log))
    await anext(stream)
    await asyncio.sleep(6)
    assert log[-1] == "closed"
    assert_quiet(wall)
    with pytest.raises(seawall.DeadlineExceeded):
        await anext(stream)


async def test_a_cancel_propagates():
    wall = wall_with()
    (task,) = await start(drain(wall["d"].stream(source("a", 99))))
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert_quiet(wall)


async def test_the_attempt_is_current_inside_the_stream_and_not_in_its_reader():
    async def attempts():
        for _ in range(2):
            yield seawall.current().attempt

    async for number in wall_with()["d"].stream(attempts):
        assert number == 1
        with pytest.raises(RuntimeError):
            seawall.current()


@pytest.mark.parametrize(("fallback", "items"), [(source("x", "y"), ["x", "y"]), (ok, ["ok"])])
async def test_a_fallback_serves_a_stream(fallback, items):
    wall = wall_with(idempotent=True, fallback=fallback)
    assert await drain(wall["d"].stream(source(ValueError))) == items
    assert await drain(wall["d"].stream(source())) == []
    assert_quiet(wall)


async def test_each_item_meets_the_contract():
    wall, log = wall_with(output={"max_bytes": 10}), []
    with pytest.raises(seawall.InvalidOutput):
        await drain(wall["d"].stream(source("a", "b" * 99, "c", log=log)))
    assert log[-1] == "closed"
    assert_quiet(wall)


@pytest.mark.parametrize("items", [0, 1])
@pytest.mark.parametrize("ending", [lambda: asyncio.sleep(99), fail])
async def test_a_stream_that_is_no_generator_is_closed_when_it_fails(items, ending):
    class Response:
        left, closed = items, False

        def __aiter__(self):
            return self

        async def __anext__(self):
            self.left -= 1
            return "item" if self.left >= 0 else await ending()

        async def aclose(self):
            self.closed = True

    wall, response = wall_with(idle_timeout=1), Response()

    async def connect():
        return response

    with pytest.raises(OSError):  # noqa: PT011 - a timeout or a lost connection
        _ = [item async for item in wall["d"].stream(connect)]
    assert response.closed
    assert_quiet(wall)


async def test_the_error_tells_silence_from_a_stream_that_ran_too_long():
    dependency = wall_with(idle_timeout=2, timeout=5)["d"]
    with pytest.raises(seawall.DeadlineExceeded, match="silent for 2 s"):
        await drain(dependency.stream(source("a", 9)))
    with pytest.raises(seawall.DeadlineExceeded, match="timeout is 5 s"):
        await drain(dependency.stream(source(*("a", 1.5) * 9)))


async def test_the_idle_timeout_is_only_for_streams():
    assert (await wall_with(idle_timeout=1)["d"].attempt(asyncio.sleep, 5)).ok


async def test_observe_mode_cuts_no_slow_reader():
    stream = wall_with(mode="observe", timeout=1)["d"].stream(source("a", "b"))
    await anext(stream)
    await asyncio.sleep(5)
    assert await drain(stream) == ["b"]


@pytest.mark.parametrize("comes_back", [anext, lambda stream: stream.aclose()])
async def test_a_reader_that_comes_back_while_its_stream_is_being_closed(comes_back):
    wall, log = wall_with(timeout=5), []

    async def slow_to_close():
        try:
            yield "a"
        finally:
            await asyncio.sleep(2)
            log.append(wall.status()["d"].in_flight)

    stream = wall["d"].stream(slow_to_close)
    await anext(stream)
    await asyncio.sleep(6)
    (ending,) = await asyncio.gather(comes_back(stream), return_exceptions=True)
    assert isinstance(ending, seawall.DeadlineExceeded) if comes_back is anext else ending is None
    await asyncio.sleep(2)
    assert log == [1]
    assert_quiet(wall)


@pytest.mark.parametrize("items", [[], ["a"]])
async def test_a_stream_that_swallows_its_deadline_is_closed_and_gives_no_late_item(items):
    wall, seen, log = wall_with(timeout=1), [], []

    async def swallows():
        try:
            for item in items:
                yield item
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(9)
            yield "late"
        finally:
            log.append(wall.status()["d"].in_flight)

    with pytest.raises(seawall.DeadlineExceeded):
        await drain(wall["d"].stream(swallows), seen)
    assert (seen, log) == (items, [1])


async def test_a_fallbacks_stream_that_breaks_does_not_look_complete():
    wall = wall_with(idempotent=True, fallback=source("x", ConnectionError))
    with pytest.raises(ConnectionError):
        await drain(wall["d"].stream(source(ValueError)))


async def test_a_delegation_spends_depth_for_as_long_as_it_streams():
    wall = wall_with(delegation=True)

    async def delegates():
        for _ in range(2):
            yield (await wall["d"].attempt(ok)).status

    with wall.budget(depth=1):
        assert await drain(wall["d"].stream(delegates)) == ["budget_exhausted"] * 2


async def test_a_stream_needs_an_async_iterable_but_no_aclose():
    class Endless:
        def __aiter__(self):
            return self

        async def __anext__(self):
            return "item"

    wall = wall_with(breaker={"failures": 1})
    with pytest.raises(TypeError, match="needs an async iterable, not a str"):
        await anext(wall["d"].stream(ok))
    async with aclosing(wall["d"].stream(Endless)) as stream:
        assert await anext(stream) == "item"
    assert_quiet(wall)


async def test_a_call_that_returns_a_stream_is_refused_since_no_wall_would_hold_it():
    async def opens():
        return source("a")()

    with pytest.raises(TypeError, match="stream"):
        await wall_with()["d"].call(opens)
