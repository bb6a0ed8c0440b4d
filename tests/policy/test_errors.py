"""Seawall's errors cross process boundaries: by pickle, and as task queues rebuild them."""

import base64
import pickle
import weakref

import pytest

from seawall import Busy, DeadlineExceeded, Executed, Outcome, RateLimited, Status
from seawall._policy.errors import error_of

#: A `DeadlineExceeded`, as the release with store format 1 pickled it.
OLD_PICKLE = """
gASV3QAAAAAAAACMFnNlYXdhbGwuX3BvbGljeS5lcnJvcnOUjAZfYmxhbmuUk5RoAIwQRGVhZGxpbmVFeGNlZWRlZJSTlIWU
UpR9lIwHb3V0Y29tZZSMF3NlYXdhbGwuX3BvbGljeS5vdXRjb21llIwHT3V0Y29tZZSTlCmBlF2UKGgJjAZTdGF0dXOUk5SM
B3RpbWVvdXSUhZRSlIwGc2VhcmNolGgTaAmMCEV4ZWN1dGVklJOUjAd1bmtub3dulIWUUpROaAZOTowSaXRzIHRpbWVvdXQg
aXMgMSBzlE5LAYllYnNiLg==
"""


@pytest.fixture(params=sorted(set(Status) - {Status.OK}))
def error(request):
    fields = {"dependency": "search", "tool": "web", "executed": Executed.NO, "retry_after_ms": 40}
    return error_of(status=request.param, reason="the caller's limit is x=1", **fields)


def test_an_error_rebuilt_from_the_repr_of_its_args_says_the_same(error):
    rebuilt = type(error)(*map(repr, error.args))
    assert (str(rebuilt), rebuilt.outcome) == (str(error), error.outcome)
    assert str(pickle.loads(pickle.dumps(rebuilt))) == str(error)


def test_pickling_keeps_the_args(error):
    loaded = pickle.loads(pickle.dumps(error))
    assert loaded.args == error.args == (error.outcome,)
    assert loaded.outcome.error is loaded
    assert str(type(loaded)(*loaded.args)) == str(error)


def test_any_other_text_is_the_reason():
    assert str(Busy("it's full")) == "a dependency is busy: it's full (executed: unknown)"


def test_an_old_pickle_loads():
    loaded = pickle.loads(base64.b64decode(OLD_PICKLE))
    assert type(loaded) is DeadlineExceeded
    assert str(type(loaded)(*loaded.args)).startswith("search did not answer in time: its timeout")


def test_an_error_and_its_outcome_are_freed_without_the_collector():
    error = error_of(status=Status.BUSY, dependency="a", tool="a", executed=Executed.NO)
    outcome, alive = error.outcome, weakref.ref(error)
    assert outcome.error.outcome is outcome
    del error, outcome
    assert alive() is None


def test_the_text_says_when_to_come_back_and_an_error_made_from_text_has_its_types_status(error):
    assert str(error).endswith("x=1 (executed: no, retry after 40 ms)")
    assert DeadlineExceeded("late").outcome.status == "timeout"


@pytest.mark.parametrize(("given", "seconds"), [(-3, 0), ("2", 2), ("soon", None)])
def test_whatever_a_peer_gave_as_its_retry_after_it_stays_a_rate_limit(given, seconds):
    assert RateLimited(retry_after=given).retry_after == seconds


@pytest.mark.parametrize(
    ("status", "executed", "idempotent", "wait", "says"),
    [
        (Status.BUSY, Executed.NO, False, 1500, {"Nothing ran", "Try again in about 2 s"}),
        (Status.THROTTLED, Executed.UNKNOWN, True, 1500, {"Try again in about 2 s"}),
        (Status.THROTTLED, Executed.UNKNOWN, False, None, {"Do not repeat it"}),
        (Status.QUARANTINED, Executed.NO, False, 1500, {"Nothing ran"}),
    ],
)
def test_a_model_is_told_to_try_again_only_where_that_is_safe(
    status, executed, idempotent, wait, says
):
    fields = {"status": status, "executed": executed, "idempotent": idempotent}
    account = Outcome(dependency="d", tool="t", retry_after_ms=1500, **fields).for_model()
    phrases = ("Nothing ran", "Try again in about 2 s", "Do not repeat it")
    assert {phrase for phrase in phrases if phrase in account["detail"]} == says
    assert account["retry_after_ms"] == wait


def test_a_model_is_not_warned_off_a_task_that_only_waits_for_input():
    waiting = Outcome(status=Status.INTERRUPTED, dependency="d", tool="t", executed=Executed.YES)
    assert "Supply what it asked for" in waiting.for_model()["detail"]
