"""Whose breaker opens when the failures of several tenants lie among their successes."""

import pytest

from seawall._policy.faults import Failure, Fault
from tests.engine.helpers import fail, ok, wall_with
from tests.engine.test_scopes import MODELS, breaker, call, calls

pytestmark = pytest.mark.virtual


async def play(wall, script, skill=None):
    """One call for each letter, which names its tenant. Those in capitals fail."""
    for letter in script:
        await call(wall, letter.lower(), fail if letter.isupper() else ok, skill)


@pytest.mark.parametrize("window", [20, 200])
@pytest.mark.parametrize("model", [None, "large"])
async def test_a_tenants_failures_stay_its_own_for_as_long_as_the_window_holds_them(window, model):
    wall = wall_with(breaker={"window": window}, retry=False, **MODELS if model else {})
    await play(wall, "b" * window, model and "small")
    await play(wall, "B" + "b" * 20 + "AAAAa" * (window // 8 + 1), model)
    assert await calls(wall, "b" * window, skill=model) == ["ok"] * window
    assert await call(wall, "a", skill=model) == "circuit_open"


async def test_a_low_failure_rate_that_all_tenants_share_opens_it_for_all():
    wall = wall_with(breaker={"window": 400, "failure_rate": "2%"})
    await play(wall, "".join("xy" * 24 + "z" + tenant for tenant in "ABCDEFGH"))
    assert breaker(wall) == "open"


@pytest.mark.parametrize(
    ("script", "whose"),
    [
        ("AAAAaAAAAaaaaaaaaaBA", "a"),
        ("AAAAaAAAAaaaaaaaaaBB", "everyone's"),
        ("AAAAaAAAAbbbbbbbbbBB", "a"),
        ("AAAAaAAAbbbbbbbbbBBB", "everyone's"),
    ],
)
async def test_it_is_everyones_once_two_calls_of_others_and_a_quarter_of_them_have_failed(
    script, whose
):
    wall = wall_with()
    await play(wall, "b" * 20 + script)
    statuses = await calls(wall, "ca")
    assert statuses == ["ok" if whose == "a" else "circuit_open", "circuit_open"]


async def test_failures_that_have_left_the_window_are_no_witnesses():
    wall = wall_with(breaker={"window": 10})
    await play(wall, "BBCC" + "a" * 10 + "AAAAaA")
    assert await calls(wall, "ca") == ["ok", "circuit_open"]


async def test_the_failures_of_a_tenant_that_is_cut_off_are_no_witnesses_against_the_rest():
    wall = wall_with()
    await play(wall, "c" * 20 + "AAAAAc" + "BcBcBcBcBcB")
    assert await calls(wall, "cba") == ["ok", "circuit_open", "circuit_open"]


@pytest.mark.parametrize(
    ("script", "other"), [("B" + "b" * 12 + "AAABB", "circuit_open"), ("BCbAAAAA", "ok")]
)
async def test_a_run_of_failures_is_judged_by_that_run_alone(script, other):
    wall = wall_with()
    await play(wall, script)
    assert await calls(wall, "za") == [other, "circuit_open"]


async def test_a_low_failure_rate_on_one_model_opens_it_for_that_model():
    wall = wall_with(breaker={"window": 100, "failure_rate": "3%"}, **MODELS)
    for script in ("A", "x" * 49 + "B", "x" * 48 + "C"):
        await play(wall, "x" * 50, "small")
        await play(wall, script, "large")
    assert [await call(wall, "z", skill=s) for s in ("large", "small")] == ["circuit_open", "ok"]


async def test_a_tenant_is_not_cut_off_for_calls_that_could_not_be_sent():
    wall = wall_with(peers=["http://a"], retry=False)
    for _ in range(6):
        await call(wall, "a", lambda: fail(Failure(Fault.NOT_SENT)))
        await call(wall, "b")
    assert await call(wall, "a") == "ok"
