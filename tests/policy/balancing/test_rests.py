"""How long a peer or a tenant rests after a 429."""

import asyncio
from functools import partial

import pytest

from seawall import RateLimited
from seawall._policy.balancing.throttle import Throttles
from seawall._policy.blame_scope import WHOLE, BlameScope
from tests.engine.helpers import fail, start, wall_with
from tests.engine.test_scopes import call, calls, taking

pytestmark = pytest.mark.virtual


def limited(seconds=None):
    return partial(fail, RateLimited(retry_after=seconds))


@pytest.mark.parametrize("tenant", [None, "a"])
async def test_with_no_retry_after_rests_double_until_a_success_follows_one(tenant):
    wall, rests = wall_with(retry=False), []
    wall.listen(lambda event: event.kind == "rest" and rests.append(round(event.seconds)))
    await calls(wall, "b" if tenant else "")
    in_flight = [taking(0.1, limited()), taking(0.2, limited()), taking(0.3)]
    await asyncio.gather(*(call(wall, tenant, fn) for fn in in_flight))
    for fn in (limited(), limited(), taking(0), limited()):
        await asyncio.sleep(rests[-1])
        await call(wall, tenant, fn)
    assert rests == [1, 2, 4, 1]


@pytest.mark.parametrize("tenant", [None, "a"])
async def test_a_shorter_retry_after_does_not_cut_a_rest_short(tenant):
    wall = wall_with(retry=False)
    await calls(wall, "b" if tenant else "")
    (late,) = await start(call(wall, tenant, taking(1, limited(1))))
    await call(wall, tenant, limited(20))
    await late
    await asyncio.sleep(10)
    await calls(wall, "b" * 3 if tenant else "")
    assert await call(wall, tenant) == "throttled"


def test_a_call_waits_for_the_longest_of_the_rests_that_concern_it():
    throttles = Throttles()
    for scope, seconds in ((WHOLE, 5), (BlameScope("a"), 20), (BlameScope(None, "read"), 10)):
        throttles.rest_of(scope).extend(seconds, 60, now=0)
    assert [throttles.until(*own) for own in (("a", "read"), ("b", "read"), ("b", "x"))] == [
        20,
        10,
        5,
    ]


async def test_a_tenants_long_cooldown_outlasts_the_sweep_for_idle_state():
    wall = wall_with(breaker={"cooldown": "1h"})
    await calls(wall, "b")
    await calls(wall, "aaaaa", fail)
    await asyncio.sleep(1000)
    assert await calls(wall, "ba") == ["ok", "circuit_open"]
