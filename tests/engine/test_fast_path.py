"""The short cut for ordinary calls must be indistinguishable from the whole path."""

import asyncio
import random
from contextlib import nullcontext
from typing import Annotated

import pytest
from pydantic import AfterValidator

import seawall
from seawall._engine.api import Plugin
from tests.engine.helpers import assert_quiet, clock, ok, wall_with


async def story(seed, whole_path):
    rng, log, begin = random.Random(seed), [], clock()
    peers = [f"http://127.0.0.1:{port + 1}" for port in range(seed % 3)]
    breaker = {"failures": 3, "cooldown": 2}
    keys = {"peers": peers, "breaker": breaker, "per_tenant": {"slots": 2}}
    wall = wall_with(slots=3, queue=2, timeout=1, idempotent=True, **keys)
    wall._runtime.dep("d").rng.seed(seed)
    wall.listen(lambda event: log.append((event.kind, event.state, event.status)))
    wall._runtime.dep("d").plug(Plugin(), whole_path)
    dependency = wall["d"].options(skill="s", timeout=0.75, output=str) if seed % 2 else wall["d"]

    async def work():
        await asyncio.sleep(rng.choice((0.125, 0.25, 0.25, 0.5, 2)))
        if rng.random() < 0.2:
            await wall[rng.choice("de")].call(ok)
        if rng.random() < 0.2:
            raise rng.choice((ConnectionError, ValueError, seawall.RateLimited))
        return seawall.current().attempt if rng.random() < 0.2 else "ok"

    async def request():
        tenant = wall.tenant(rng.choice("ab")) if seed > 4 else nullcontext()
        with tenant, wall.budget(seconds=rng.choice((None, 0.5, 9))):
            try:
                ending = await dependency.call(work)
            except Exception as error:
                ending = type(error)
        log.append((round(clock() - begin, 4), ending))

    tasks = []
    for _ in range(100):
        tasks.append(asyncio.create_task(request()))
        await asyncio.sleep(rng.random() / 2)
        if rng.random() < 0.1:
            tasks[-1].cancel()
    await asyncio.wait(tasks)
    assert_quiet(wall)
    status = wall.status()["d"]
    return log, status.outcomes, status.retries, [peer.outcomes for peer in status.peers]


@pytest.mark.parametrize("seed", range(9))
def test_the_same_traffic_has_the_same_endings(seed):
    short, whole = (seawall.testing.run(story(seed, way)) for way in (False, True))
    assert short == whole
    assert short[1]["ok"] > 5


@pytest.mark.virtual
@pytest.mark.parametrize("looks", [False, True])
async def test_a_contract_is_applied_once_whether_or_not_the_function_looks_at_its_attempt(looks):
    async def work():
        return seawall.current().dependency if looks else "d"

    doubled = Annotated[str, AfterValidator(lambda text: text * 2)]
    assert await wall_with()["d"].options(output=doubled).call(work) == "dd"
