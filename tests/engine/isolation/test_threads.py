"""Sync functions, blocking callers and several event loops, on real threads."""

import asyncio
import contextvars
import functools
import inspect
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import seawall
from seawall import Seawall
from tests.engine.helpers import Backend, assert_quiet, ok, until, wall_with

REQUEST = contextvars.ContextVar("request")


async def test_a_sync_function_runs_on_its_dependencys_thread_with_context():
    REQUEST.set("r1")

    def where():
        return threading.current_thread().name, REQUEST.get(), seawall.current().attempt

    assert await Seawall()["db"].call(where) == ("seawall-db", "r1", 1)


async def test_inline_isolation_stays_on_the_callers_thread():
    dependency = wall_with(isolation="inline")["d"]
    assert await dependency.call(threading.get_ident) == threading.get_ident()
    assert dependency.call_sync(threading.get_ident) == threading.get_ident()


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_timed_out_thread_keeps_its_slot(blocking):
    wall, gate = wall_with(slots=1, queue=0, timeout=0.05), threading.Event()
    out = wall["d"].attempt_sync(gate.wait) if blocking else await wall["d"].attempt(gate.wait)
    assert (out.status, out.executed) == ("timeout", "unknown")
    assert (wall.status()["d"].in_flight, wall.status()["d"].abandoned) == (1, 1)
    assert (await wall["d"].attempt(ok)).status == "busy"
    gate.set()
    await until(lambda: wall.status()["d"].in_flight == 0)
    assert_quiet(wall)


def test_threads_and_event_loops_share_the_slots():
    wall, lock = wall_with(slots=3, wait=60), threading.Lock()
    running, peaks = [0], []

    def enter(step):
        with lock:
            running[0] += step
            peaks.append(running[0])

    def blocking_work():
        enter(1)
        time.sleep(0.002)
        enter(-1)

    async def async_work():
        enter(1)
        await asyncio.sleep(0.002)
        enter(-1)

    async def a_loop():
        for _ in range(5):
            await asyncio.gather(*(wall["d"].call(fn) for fn in [async_work, blocking_work] * 3))

    with ThreadPoolExecutor(8) as pool:
        jobs = [pool.submit(asyncio.run, a_loop()) for _ in range(3)]
        jobs += [pool.submit(wall["d"].call_sync, blocking_work) for _ in range(60)]
    assert [job.result() for job in jobs] == [None] * 63
    assert max(peaks) == 3
    assert_quiet(wall)


def test_a_waiter_whose_loop_has_closed_takes_no_slot():
    wall, gate = wall_with(slots=1, wait=60), threading.Event()
    with ThreadPoolExecutor() as pool:
        holder = pool.submit(wall["d"].call_sync, gate.wait)
        asyncio.run(until(lambda: wall.status()["d"].in_flight))
        loop = asyncio.new_event_loop()
        waiter = loop.create_task(wall["d"].call(ok))
        waiter._log_destroy_pending = False
        loop.run_until_complete(until(lambda: wall.status()["d"].waiting))
        loop.close()
        gate.set()
        holder.result()
    assert_quiet(wall)


def test_blocking_callers_get_retries_fallbacks_and_nesting():
    wall = wall_with(slots=1, idempotent=True, retry={"base": "1ms"}, fallback=lambda: "cached")
    attempts = []

    @wall.guard("d")
    def flaky():
        attempts.append(seawall.current().attempt)
        raise ConnectionError

    assert (flaky(), attempts) == ("cached", [1, 2, 3])
    assert wall["d"].call_sync(wall["d"].call_sync, int, "7") == 7


@pytest.mark.parametrize("error", [ValueError("own"), StopIteration(), SystemExit(3)])
def test_the_functions_own_exception_passes_unchanged(error):
    def raises():
        raise error

    wall = Seawall()
    with pytest.raises(type(error)) as raised:
        wall["d"].call_sync(raises)
    assert (raised.value, raised.value.__context__) == (error, None)
    assert_quiet(wall)


class Method:
    async def run(self):
        await asyncio.sleep(9)


@pytest.mark.virtual
@pytest.mark.parametrize(
    "fn",
    [
        lambda: asyncio.sleep(9),
        functools.partial(asyncio.sleep, 9),
        Backend(seconds=9),
        Method().run,
    ],
)
async def test_every_kind_of_callable_is_guarded_for_its_whole_run(fn):
    assert (await wall_with(timeout=5)["d"].attempt(fn)).status == "timeout"


async def test_what_cannot_be_guarded_is_refused():
    wall = Seawall()

    async def stream():
        yield 1

    def generator():
        yield 1

    for fn in (stream, generator, lambda: stream(), lambda: generator()):
        with pytest.raises(TypeError, match="generator"):
            await wall["d"].call(fn)
    for fn in (ok, lambda: ok()):
        with pytest.raises(TypeError, match="async"):
            wall["d"].call_sync(fn)
    with pytest.raises(TypeError, match=r"not call\(fn\(x\)\)"):
        await wall["d"].call(ok())
    assert_quiet(wall)


def test_guard_keeps_the_signature_and_the_kind():
    wall = Seawall()

    async def search(q: str, fn: int = 3) -> list[str]:
        """Find things."""
        return [q] * fn

    guarded = wall.guard("d")(search)
    assert inspect.signature(guarded) == inspect.signature(search)
    assert (inspect.iscoroutinefunction(guarded), guarded.__doc__) == (True, "Find things.")
    assert asyncio.run(wall["d"].call(guarded, "a", fn=2)) == ["a", "a"]


def test_a_hung_thread_does_not_keep_the_process_alive():
    program = """
import seawall, time
print(seawall.Seawall()["d"].options(timeout=0.01).attempt_sync(time.sleep, 999).status)
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert run.stdout == b"timeout\n"


def test_a_forked_child_gets_threads_of_its_own():
    program = """
import os, seawall
dependency = seawall.Seawall()["d"].options(timeout=20)
dependency.call_sync(int)
if os.fork() == 0:
    print(dependency.call_sync(int, "7"))
else:
    os.wait()
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert run.stdout == b"7\n"


async def test_a_coroutine_that_a_lambda_returns_as_its_caller_leaves_is_closed():
    wall, coroutine = wall_with(), ok()
    task = asyncio.create_task(wall["d"].call(lambda: coroutine))
    await asyncio.sleep(0)
    while not wall._runtime.dep("d").threads._idle:
        time.sleep(0.005)  # The loop must not hear of the result yet.
    task.cancel()
    await asyncio.wait([task])
    assert inspect.getcoroutinestate(coroutine) == inspect.CORO_CLOSED


def test_a_call_that_can_have_no_thread_is_busy_and_keeps_no_slot(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    wall = wall_with()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        out = wall["d"].attempt_sync(len, "ab")
    assert (out.status, out.executed) == ("busy", "no")
    assert_quiet(wall)
