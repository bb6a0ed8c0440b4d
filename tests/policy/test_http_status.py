"""The reading of a status, its retry headers and its body's codes, which every front shares."""

from datetime import UTC, datetime

import pytest

from seawall._policy.faults import Failure, Fault
from seawall._policy.http_status import codes_in_body, failure_of_status, with_retry_headers
from seawall._policy.retry_after import parse_retry_after


@pytest.mark.parametrize(
    ("status", "headers", "wait", "rests", "retried"),
    [
        (503, {}, None, False, True),
        (503, {"retry-after": "2"}, 2, True, True),
        (503, {"retry-after": "0"}, 0, False, True),
        (503, {"retry-after-ms": "250"}, 0.25, True, True),
        (500, {"retry-after": "2"}, 2, False, True),
        (429, {"retry-after-ms": "1500", "retry-after": "2"}, 1.5, False, True),
        (429, {"retry-after-ms": "soon", "retry-after": "2"}, 2, False, True),
        (429, {"retry-after": "-1"}, None, False, True),
        (429, {"retry-after": "inf"}, None, False, True),
        (429, {"retry-after-ms": "-1"}, None, False, True),
        (429, {"retry-after-ms": "1 Jan 2999 00:00:00 GMT"}, None, False, True),
        (500, {"x-should-retry": "False"}, None, False, False),
        (500, {"x-should-retry": "perhaps"}, None, False, True),
        (409, {"x-should-retry": "true"}, None, False, True),
        (409, {}, None, False, False),
    ],
)
def test_retry_headers(status, headers, wait, rests, retried):
    failure = failure_of_status(status, headers)
    assert (failure.retry_after, failure.rests, failure.retried) == (wait, rests, retried)


@pytest.mark.parametrize(
    "date",
    ["Sun, 06 Nov 1994 08:49:37 GMT", "Sun Nov  6 08:49:37 1994", "6 Nov 1994 09:49:37 +0100"],
)
def test_retry_after_may_be_a_date(date):
    assert parse_retry_after(date, datetime(1994, 11, 6, 8, 49, tzinfo=UTC)) == 37
    assert parse_retry_after(date) == 0


def test_which_errors_are_a_gateways():
    found = [code for code in range(400, 600) if failure_of_status(code, {}).fault is Fault.GATEWAY]
    assert found == [502, 503, 504]


def test_a_503_whose_body_blames_the_caller_does_not_rest_the_peer():
    assert not with_retry_headers(Failure(Fault.CALLER), 503, {"retry-after": "9"}).rests


@pytest.mark.parametrize(
    ("body", "codes"),
    [
        ({"error": {"type": "quota", "code": "no_credit", "message": "m"}}, ("no_credit", "quota")),
        ({"error": {"type": "rate", "details": {"error_code": "spent"}}}, ("spent", "rate")),
        ({"error": {"code": 429, "status": "EXHAUSTED", "details": []}}, ("429", "EXHAUSTED")),
        ({"error": "invalid_grant"}, ("invalid_grant",)),
        ({"code": True, "type": "x" * 201, "status": [1]}, ()),
        (["code"], ()),
    ],
)
def test_codes_in_a_body(body, codes):
    assert codes_in_body(body) == codes
