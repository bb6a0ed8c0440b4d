import asyncio

from seawall import Seawall


def wall_with(**settings):
    """A wall with one dependency, "d"."""
    return Seawall({"dependency": {"d": settings}})


def clock():
    return asyncio.get_running_loop().time()


async def ok():
    return "ok"


async def hang():
    await asyncio.sleep(1e6)


async def fail(error=ConnectionError):
    raise error() if isinstance(error, type) else error


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def start(*coroutines):
    """Start tasks and let each run as far as it can."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    await settle()
    return tasks


async def until(condition):
    """Wait in real time for something that a thread does."""
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class Backend:
    """Counts its calls and how many overlap. `script` holds errors to raise, in order."""

    def __init__(self, *script, seconds=0.0):
        self.script = list(script)
        self.seconds = seconds
        self.calls = self.running = self.peak = 0
        self.times = []

    async def __call__(self, *args):
        self.calls += 1
        self.times.append(clock())
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            await asyncio.sleep(self.seconds)
            if self.script and (error := self.script.pop(0)) is not None:
                await fail(error)
            return "ok"
        finally:
            self.running -= 1


def assert_quiet(wall):
    for dep in wall._runtime.deps():
        admission = dep.admission
        assert (admission.in_flight, admission.line.waiters, admission.tenant_caps.running) == (
            0,
            {},
            {},
        )
        assert (dep.counters.abandoned, admission.parking.spots) == (0, {})
        assert (admission._tied, admission._nested, admission._timekeeper) == (0, {}, None)
        for peer in admission.router.peers:
            assert not peer.running
            assert not peer.breaker.probing
