"""What the gateway's tests share."""

import asyncio


async def eventually(condition, seconds=30):
    """Wait until `condition()` is true, and return it."""
    async with asyncio.timeout(seconds):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value
