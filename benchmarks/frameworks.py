"""A 5 ms tool's latency in each agent framework while search is flooded, with and without Seawall.

    python benchmarks/frameworks.py [--samples N] [FRAMEWORK ...]

Each framework's real runner is driven by a scripted model. One run makes 50 search calls that
hang, either awaiting or blocking a thread. Once search is full, other runs, one after another, call
a sync tool that sleeps for 5 ms. A sample is the time from the model's asking for that tool to the
tool's return: it takes in the framework's dispatch, the wall and any wait for a thread.

"Unloaded" is the same with no flood. With Seawall, search has 4 slots and a 50 ms wait; loaded and
unloaded samples are taken in alternating rounds, so that the machine's noise falls on both. The
target is a flooded p99 within twice the unloaded p99.

Without Seawall a blocked fast tool waits for as long as search hangs, so there each search is given
up after 0.5 s, and the figure is for the first call after the flood: it grows with that time.
"""

import argparse
import asyncio
import gc
import logging
import statistics
import sys
import threading
import time
from contextlib import asynccontextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from seawall import Seawall
from tests.support.agents import FRAMEWORKS

FLOOD, SLOTS, ROUNDS, HANG = 50, 4, 3, 0.5
CONFIG = {"dependency": {"search": {"slots": SLOTS, "wait": "50ms"}}}


async def sample(drive, wall):
    times = []

    def fast() -> str:
        time.sleep(0.005)
        times.append(time.perf_counter())
        return "quick"

    def asked():
        times.append(time.perf_counter())

    assert await drive(wall, [fast], [[("fast", {})]], on_turn=asked) == [["quick"]]
    return (times[1] - times[0]) * 1000


def searcher(blocking, hang, over, entered):
    if blocking:

        def search(q: str) -> str:
            entered.append(time.perf_counter())
            over.wait(hang)
            return "late"

    else:

        async def search(q: str) -> str:
            entered.append(time.perf_counter())
            until = time.monotonic() + hang
            while not over.is_set() and time.monotonic() < until:
                await asyncio.sleep(0.1)
            return "late"

    return search


@asynccontextmanager
async def flooded(drive, wall, blocking):
    """Yields how many ms late the flood let this task start: ADK blocks the event loop itself."""
    over, entered = threading.Event(), []
    search = searcher(blocking, HANG if wall is None else 60, over, entered)
    turn = [("search", {"q": str(n)}) for n in range(FLOOD)]
    run = asyncio.ensure_future(drive(wall, [search], [turn]))
    while not entered:
        await asyncio.sleep(0.001)
    settle = 0.2
    await asyncio.sleep(max(0, entered[0] + settle - time.perf_counter()))
    late = (time.perf_counter() - entered[0] - settle) * 1000
    try:
        while wall and wall.status()["search"].waiting:
            await asyncio.sleep(0.01)
        yield late
        assert wall is None or wall.status()["search"].in_flight == SLOTS
    finally:
        over.set()
        await run


def spread(samples):
    return statistics.median(samples), statistics.quantiles(samples, n=100, method="inclusive")[98]


async def measure(name, samples):
    drive = FRAMEWORKS[name]

    async def several(wall, count):
        return [await sample(drive, wall) for _ in range(count)]

    with Seawall(CONFIG) as wall:
        await several(wall, 5)
        gc.freeze()  # A full collection of four frameworks' imports would be every p99.
        alone = statistics.median(await several(None, 20))
        taken = {None: [], False: [], True: []}
        for _ in range(ROUNDS):
            taken[None] += await several(wall, samples // ROUNDS)
            for blocking in (False, True):
                async with flooded(drive, wall, blocking):
                    taken[blocking] += await several(wall, samples // ROUNDS)
    calm = spread(taken[None])
    for blocking in (False, True):
        async with flooded(drive, None, blocking) as late:
            bare = late + await sample(drive, None)
        p50, p99 = spread(taken[blocking])
        print(
            f"| {name} | {'blocking' if blocking else 'async'} | {alone:.1f} | {bare:,.0f} "
            f"| {calm[0]:.1f} / {calm[1]:.1f} | {p50:.1f} / {p99:.1f} | {p99 / calm[1]:.2f}× |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("frameworks", nargs="*", help=", ".join(FRAMEWORKS))
    parser.add_argument("--samples", type=int, default=150, help="for each percentile")
    given = parser.parse_args()
    if set(given.frameworks) - set(FRAMEWORKS) or not 2 * ROUNDS <= given.samples <= 1_500:
        parser.error(f"choose among {', '.join(FRAMEWORKS)}, and 6 to 1500 samples")
    logging.disable(logging.WARNING)
    print(
        "| Framework | Flood | Alone, unloaded p50 (ms) | Alone, flooded (ms) "
        "| Seawall, unloaded p50 / p99 | Seawall, flooded p50 / p99 | p99 ratio |"
    )
    print("|---" * 7 + "|")
    for name in given.frameworks or FRAMEWORKS:
        asyncio.run(measure(name, given.samples))


if __name__ == "__main__":
    main()
