"""An anyio scope around a call gets back a cancel that it knows for its own."""

import asyncio
from contextlib import suppress

import anyio
import pytest

from tests.engine.helpers import assert_quiet, hang, wall_with

pytestmark = pytest.mark.virtual


async def gathers():
    await asyncio.gather(hang(), hang())


async def streams():
    yield 1
    await gathers()


async def read(dependency):
    return [item async for item in dependency.stream(streams)]


@pytest.mark.parametrize("ticks", range(4))
@pytest.mark.parametrize(
    "make_call", [lambda d: d.call(gathers), lambda d: d.attempt(gathers), read]
)
async def test_when_it_cancels_in_the_same_instant_as_the_deadline(make_call, ticks):
    wall = wall_with(timeout=1)

    async def cancel_at_the_deadline(scope):
        await asyncio.sleep(1)
        for _ in range(ticks):
            await asyncio.sleep(0)
        scope.cancel()

    async def caller():
        with anyio.CancelScope() as scope:
            canceller = asyncio.create_task(cancel_at_the_deadline(scope))
            with suppress(TimeoutError):
                await make_call(wall["d"])
            await hang()
        await canceller
        return scope.cancelled_caught, asyncio.current_task().cancelling()

    (task,), _ = await asyncio.wait([asyncio.create_task(caller())])
    assert not task.cancelled()
    assert task.result() == (True, 0)
    assert_quiet(wall)


async def test_when_the_function_turns_the_cancel_into_an_error():
    async def converts():
        try:
            await hang()
        except asyncio.CancelledError:
            raise ConnectionError from None

    async def caller():
        with anyio.move_on_after(1) as scope:
            await wall_with(idempotent=True)["d"].attempt(converts)
        return scope.cancelled_caught

    (task,), _ = await asyncio.wait([asyncio.create_task(caller())])
    assert not task.cancelled()
    assert task.result()
