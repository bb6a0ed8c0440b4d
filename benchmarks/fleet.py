"""How fast an open breaker reaches a fleet, and what the store adds to a call.

    python benchmarks/fleet.py

Needs `redis-server`, which it starts on loopback with the append-only file on. Default settings.

Propagation: four processes share a store. In each of 40 rounds, after a random pause, one of them
fails a call that opens a fresh breaker. The figure is the time from the start of that call until
the last of the other three has the breaker open, on the host's monotonic clock. Target: 250 ms.

Cost: one process makes async calls that return at once. Ordinary calls are timed in CPU of the
whole process, the store's threads included, as the best of five runs. Calls with `fleet_slots` or a
key wait for the store, so they are timed one by one on the wall clock, and then 32 at a time.
"""

import asyncio
import logging
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
import uuid
from pathlib import Path

from seawall import Seawall, Transient

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.redis import RedisServer

INSTANCES, ROUNDS = 4, 40


def fail():
    raise Transient


def instance(store, orders, opened):
    logging.disable()
    breaker = {"failures": 1, "cooldown": 600}
    names = {f"api{n}": {"breaker": breaker, "retry": False} for n in range(ROUNDS + 1)}
    wall = Seawall({"store": store, "dependency": names})
    wall.listen(lambda event: event.kind == "breaker" and opened.put(time.monotonic()))
    opened.put("listening")
    for name in iter(orders.get, None):
        opened.put(time.monotonic())
        wall[name].attempt_sync(fail)
    wall.close()


def propagation(store):
    context = multiprocessing.get_context("spawn")
    opened, orders = context.Queue(), [context.Queue() for _ in range(INSTANCES)]
    processes = [context.Process(target=instance, args=(store, mine, opened)) for mine in orders]
    for process in processes:
        process.start()
    delays = []
    try:
        for _ in processes:  # Or one could hear of the first breaker before it has a listener.
            opened.get(timeout=60)
        for n in range(ROUNDS + 1):
            time.sleep(random.uniform(0, 0.1))
            orders[n % INSTANCES].put(f"api{n}")
            times = [opened.get(timeout=60) for _ in range(INSTANCES + 1)]
            delays.append(max(times) - min(times))
    finally:
        for mine in orders:
            mine.put(None)
        for process in processes:
            process.join()
    return delays[1:]  # The first round warms the processes up.


async def nothing():
    pass


async def cpu_per_call(wall, calls=50_000):
    plain, runs = wall["plain"], []
    for _ in range(5):
        started = time.process_time()
        for _ in range(calls):
            await plain.call(nothing)
        runs.append((time.process_time() - started) / calls)
    return min(runs)


async def latency_and_rate(call, calls=500, callers=32):
    async def one_by_one(count):
        times = []
        for _ in range(count):
            started = time.perf_counter()
            await call()
            times.append(time.perf_counter() - started)
        return times

    median = statistics.median(await one_by_one(calls))
    started = time.perf_counter()
    await asyncio.gather(*(one_by_one(100) for _ in range(callers)))
    return (
        f"{median * 1000:.2f} ms median, {callers * 100 / (time.perf_counter() - started):,.0f}/s"
    )


async def costs(store):
    alone = await cpu_per_call(Seawall())
    wall = Seawall({"store": store, "dependency": {"capped": {"fleet_slots": 64}}})
    shared = await cpu_per_call(wall)
    print(
        f"  ordinary call: {shared * 1e6:.2f} µs of CPU, {shared / alone:.2f}× that with no store"
    )
    started = time.process_time()
    await asyncio.sleep(2)
    print(f"  idle: {(time.process_time() - started) / 2:.1%} of a core")
    print("  with fleet_slots:", await latency_and_rate(lambda: wall["capped"].call(nothing)))
    keyed = await latency_and_rate(lambda: wall["pay"].options(key=uuid.uuid4().hex).call(nothing))
    print("  with a key:", keyed)
    wall.close()


def main():
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as redis:
        for name, store in [("Redis", redis.url), ("SQLite", f"sqlite:///{folder}/seawall.db")]:
            delays = propagation(store)
            median, worst = statistics.median(delays) * 1000, max(delays) * 1000
            print(
                f"{name}\n  open on all {INSTANCES}: {median:.0f} ms median, {worst:.0f} ms at most"
            )
            asyncio.run(costs(store))


if __name__ == "__main__":
    main()
