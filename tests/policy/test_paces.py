"""How long each priority waits for a learned pace, which may be wrong."""

import math
from types import SimpleNamespace

import pytest

from seawall._policy.blame_scope import WHOLE, BlameScope
from seawall._policy.limits.limit import HIGH, LOW, NORMAL
from seawall._policy.limits.paces import Paces


def paces_with(scope=WHOLE, low=0, usual=0, ramp=0):
    """One pace, which asks for these waits."""
    paces = Paces(lambda scope: scope == WHOLE)
    waits = {"low_wait": low, "usual_wait": usual, "ramp_wait": ramp}
    pace = SimpleNamespace(**{name: lambda *_, wait=wait: wait for name, wait in waits.items()})
    paces.by_scope.put(*scope, pace)
    return paces


def ticket(priority=NORMAL, loan=0):
    return SimpleNamespace(tenant="a", skill="s", priority=priority, loan=loan, patience=None)


@pytest.mark.parametrize(
    ("priority", "waits", "goes_after"),
    [
        (NORMAL, {"usual": 3}, 3),
        (NORMAL, {"usual": 99}, 10),
        (NORMAL, {"ramp": 99}, 15),
        (HIGH, {"usual": 99}, 0),
        (HIGH, {"usual": 99, "ramp": 1}, 1),
    ],
)
def test_a_pace_refuses_no_usual_call_and_takes_only_part_of_its_patience(
    priority, waits, goes_after
):
    paces, call = paces_with(low=99, **waits), ticket(priority)
    assert paces.refusal(call, 0, patience=20, now=100) is None
    assert paces.shared_low.refusal(call, 0, patience=20, now=100) is None
    assert paces.wait(call, 100) + paces.shared_low.wait(call, 100) == goes_after
    assert paces.refusal(call, 0, patience=5, now=115) is None
    assert paces.wait(call, 115) == 0
    assert [paces.parks_until(call, 99, now) for now in (100, 110, 115)] == [110, 115, math.inf]


@pytest.mark.parametrize("scope", [WHOLE, BlameScope("a")])
@pytest.mark.parametrize("waits", [{"low": 30}, {"ramp": 30}])
def test_low_priority_is_refused_and_holds_up_others_only_for_a_pace_that_is_everyones(
    scope, waits
):
    paces, call = paces_with(scope, **waits), ticket(LOW)
    holds, other = (paces.shared_low, paces) if scope == WHOLE else (paces, paces.shared_low)
    assert (holds.wait(call, 0), other.wait(call, 0)) == (30, 0)
    assert holds.refusal(call, 0, 30, 0) is other.refusal(call, 0, 29, 0) is None
    refused = holds.refusal(call, 0, 29, 0)
    assert (refused.retry_after, refused.tenant_only) == (30, scope != WHOLE)


def test_a_guarded_functions_own_request_does_not_wait_a_second_time():
    paces = paces_with(usual=3)
    assert [paces.wait(ticket(loan=loan), 0) for loan in range(3)] == [3, 0, 3]
