"""Observe mode, status, events, logs, closing and importing."""

import asyncio
import dataclasses
import json
import logging
import pickle
import subprocess
import sys
import threading
import time
import traceback

import pytest

import seawall
from seawall import Seawall
from tests.engine.helpers import Backend, clock, fail, hang, ok, start, wall_with

pytestmark = pytest.mark.virtual

AT_MODULE_LEVEL = wall_with(timeout="1h", breaker={"failures": 1, "cooldown": "1h"})


async def test_observe_mode_only_counts():
    settings = {"slots": 1, "queue": 0, "timeout": 1, "breaker": {"failures": 3}}
    wall = Seawall({"mode": "observe", "dependency": {"d": settings}})
    backend = Backend(seconds=5)
    assert await asyncio.gather(*(wall["d"].call(backend) for _ in range(3))) == ["ok"] * 3
    assert await wall["d"].call(ok) == "ok"
    with wall.budget(seconds=0):
        assert await wall["other"].call(ok) == "ok"
    assert backend.peak == 3
    assert wall.status()["d"].observed == {"busy": 2, "timeout": 3, "circuit_open": 1}
    assert wall.status()["other"].observed["budget_exhausted"] == 1


async def test_status_is_a_frozen_snapshot():
    wall = wall_with()
    before = wall.status()
    await start(wall["d"].call(hang))
    assert (before["d"].in_flight, wall.status()["d"].in_flight) == (0, 1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        before["d"].in_flight = 9


async def test_one_log_line_and_event_for_each_change_of_state(caplog):
    caplog.set_level(logging.INFO, "seawall")
    wall, events = wall_with(), []
    wall.listen(events.append)
    for _ in range(50):
        await wall["d"].attempt(fail, ValueError("secret"))
    await asyncio.sleep(30)
    await wall["d"].call(ok)
    wall.close()
    assert [record.getMessage() for record in caplog.records] == [
        "d: breaker open for 30 s: 5 failures in a row (last: ValueError)",
        "d: breaker half_open: sending one probe",
        "d: breaker closed: the probe succeeded",
    ]
    assert [e.state for e in events if e.kind == "breaker"] == ["open", "half_open", "closed"]
    assert sum(event.kind == "refused" for event in events) == 45
    assert "secret" not in repr(events)


async def test_a_key_in_a_peers_query_stays_out_of_logs(caplog):
    wall, events = wall_with(peers="https://h.test/mcp?key=hunter2", breaker={"failures": 1}), []
    wall.listen(events.append)
    out = await wall["d"].attempt(fail)
    wall.close()
    assert "https://h.test/mcp?~" in caplog.text
    assert "hunter2" not in caplog.text + repr(events) + repr(out)


async def test_a_broken_listener_harms_no_call_and_can_be_removed():
    wall, heard = wall_with(breaker={"failures": 1}), []
    stop = wall.listen(lambda event: heard.append(wall.status()) or 1 / 0)
    assert (await wall["d"].attempt(fail)).status == "failed"
    stop()
    await wall["d"].attempt(ok)
    assert len(heard) == 1


async def test_a_stuck_log_handler_stops_no_call():
    gate, handler = threading.Event(), logging.Handler()
    handler.emit = lambda record: gate.wait()
    logging.getLogger("seawall").addHandler(handler)
    try:
        wall = Seawall({"defaults": {"breaker": {"failures": 1}}})
        for name in "abc":
            assert (await wall[name].attempt(fail)).status == "failed"
    finally:
        gate.set()
        logging.getLogger("seawall").removeHandler(handler)


async def test_close_refuses_waiters_lets_calls_finish_and_ends_threads():
    wall = Seawall({"dependency": {"closing": {"slots": 1, "wait": 60}}})
    await wall["closing"].call(int)
    running, waiting = await start(*(wall["closing"].attempt(asyncio.sleep, 2) for _ in range(2)))
    await wall.aclose()
    assert (running.result().ok, waiting.result().executed) == (True, "no")
    assert "seawall-closing" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(RuntimeError, match="closed"):
        await wall["closing"].call(ok)
    wall.close()


async def test_words_for_the_model():
    wall = wall_with(slots=1, queue=0, timeout=2)
    (write,) = await start(wall["d"].options(skill="charge").attempt(hang))
    busy = (await wall["d"].attempt(ok)).for_model()
    assert (busy["status"], busy["executed"], busy["retry_after_ms"]) == ("busy", "no", 1000)
    for words in ("Nothing ran", "Rephrasing", "Other work can go on", "Try again in about 1 s"):
        assert words in busy["detail"]
    timed_out = (await write).for_model()
    assert (timed_out["tool"], timed_out["retry_after_ms"]) == ("charge", None)
    assert "may have happened" in timed_out["detail"]
    assert "again" not in timed_out["detail"]
    crashed = await wall["d"].attempt(fail, ValueError("secret"))
    assert "secret" not in json.dumps(crashed.for_model()) + repr(crashed)


async def test_errors_can_cross_processes():
    error = (await wall_with(timeout=1)["d"].attempt(hang)).error
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy)) == (seawall.DeadlineExceeded, str(error))


@pytest.mark.parametrize("_run", range(2))
async def test_virtual_time_serves_a_wall_made_at_module_level(_run):
    virtual, real = clock(), time.monotonic()
    assert (await AT_MODULE_LEVEL["d"].attempt(hang)).status == "timeout"
    assert (await AT_MODULE_LEVEL["d"].attempt(ok)).status == "circuit_open"
    await asyncio.sleep(3600)
    assert await AT_MODULE_LEVEL["d"].call(ok) == "ok"
    assert clock() - virtual == 7200 > time.monotonic() - real


async def test_virtual_time_waits_for_a_working_thread():
    assert (await wall_with(timeout=60)["d"].attempt(time.sleep, 0.05)).ok


def test_importing_loads_no_extra_and_starts_no_thread():
    program = """
import sys, threading, seawall
seawall.Seawall()
extras = "a2a mcp httpx httpx2 redis click rich jsonschema_rs sqlite3 prometheus_client jwt"
print(threading.active_count(), [name for name in extras.split() if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 []\n"


async def test_a_trailing_slash_does_not_make_another_peer():
    wall = wall_with(peers=["http://127.0.0.1:1", "http://127.0.0.1:2"])
    wall["d"].add_peer("http://127.0.0.1:1/")
    assert len(wall.status()["d"].peers) == 2
    wall["d"].remove_peer("http://127.0.0.1:2/")
    assert len(wall.status()["d"].peers) == 1


async def test_observe_mode_only_counts_a_broken_contract():
    wall = wall_with(mode="observe", output=int)

    async def items():
        yield "one"
        yield "two"

    assert await wall["d"].call(ok) == "ok"
    assert [item async for item in wall["d"].stream(items)] == ["one", "two"]
    assert wall.status()["d"].observed == {"invalid_output": 3}


async def test_a_call_that_aclose_waits_for_may_still_make_its_own_calls():
    wall = Seawall()

    async def two_steps():
        await asyncio.sleep(1)
        return await wall["db"].call(ok)

    running, closing = await start(wall["d"].call(two_steps), wall.aclose())
    with pytest.raises(RuntimeError, match="closed"):
        await wall["db"].call(ok)
    assert await running == "ok"
    await closing


async def test_a_timed_out_thread_that_ends_is_seen_to_on_virtual_time():
    wall, gate = wall_with(timeout=0.01), threading.Event()
    assert (await wall["d"].attempt(lambda: gate.wait() and time.sleep(0.05))).status == "timeout"
    gate.set()
    await asyncio.sleep(60)
    assert wall.status()["d"].in_flight == 0


def test_a_wall_is_not_a_container():
    with pytest.raises(TypeError, match="not iterable"):
        list(Seawall())


async def test_the_traceback_of_a_timeout_shows_where_the_function_waited():
    out = await wall_with(timeout=1)["d"].attempt(hang)
    assert "in hang" in "".join(traceback.format_exception(out.error))
