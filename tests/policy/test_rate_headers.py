import time
from datetime import UTC, datetime

import pytest

from seawall._policy.rate_headers import TELLING, quota_in

NOW = datetime(2030, 1, 1, tzinfo=UTC)
EPOCH = int(NOW.timestamp())


def family(pattern, limit, remaining, reset):
    said = {"limit": limit, "remaining": remaining, "reset": reset}
    return {pattern.format(name): str(value) for name, value in said.items()}


@pytest.mark.parametrize(
    ("headers", "quota"),
    [
        (family("x-ratelimit-{}-requests", 60, 59, "6m0s"), (59, 360, 60)),
        (family("x-ratelimit-{}-requests", 60, 59, "1m1.5s"), (59, 61.5, 60)),
        (family("x-ratelimit-{}-requests", 60, 59, "20ms"), (59, 0.02, 60)),
        (family("x-ratelimit-{}-requests", -1, 3, 10), (3, 10, None)),
        (family("anthropic-ratelimit-requests-{}", 50, 0, "2030-01-01T00:00:30Z"), (0, 30, 50)),
        (family("x-ratelimit-{}", 5000, 7, EPOCH + 90), (7, 90, 5000)),
        (family("x-ratelimit-{}", 20, 7, (EPOCH + 9) * 1000), (7, 9, 20)),
        (family("x-rate-limit-{}", 20, 7, "Tue, 01 Jan 2030 00:01:00 GMT"), (7, 60, 20)),
        (family("ratelimit-{}", "100, 100;w=60", 7, 30), (7, 30, 100)),
        ({"ratelimit": "limit=100, remaining=50, reset=5"}, (50, 5, 100)),
        ({"ratelimit": '"default";r=50;t=30'}, (50, 30, None)),
        (
            {
                "ratelimit": '"burst";r=9;t=1, "day";r=100;t=3600, "size";r=1;t=9999',
                "ratelimit-policy": '"day";q=1000;w=86400, "size";q=5;qu="content-bytes"',
            },
            (100, 3600, 1000),
        ),
    ],
)
def test_each_form_is_read(headers, quota):
    assert not TELLING.isdisjoint(headers)
    assert quota_in(headers, NOW) == quota


@pytest.mark.parametrize("bad", ["", "-1", "nan", "inf", "soon", "1e400", "9" * 9999])
def test_nonsense_says_nothing(bad):
    assert quota_in(family("x-ratelimit-{}", 9, bad[:9] + "x", 5), NOW) is None
    assert quota_in(family("x-ratelimit-{}", 9, -1, 5), NOW) is None
    assert quota_in({"ratelimit": f'"a";r={bad};t={bad}'}, NOW) is None


@pytest.mark.parametrize("reset", ["0s", "", "soon", EPOCH - 5, "90d"])
def test_a_reset_that_is_past_unreadable_or_months_away_says_nothing(reset):
    assert quota_in(family("x-ratelimit-{}", 9, 3, reset), NOW) is None


def test_a_moment_is_read_against_the_clock():
    quota = quota_in(family("x-ratelimit-{}", 9, 3, int(time.time()) + 86400))
    assert 80_000 < quota.reset <= 86400


@pytest.mark.parametrize("headers", [{}, {"ratelimit": "remaining=5, reset=5" + " " * 600}])
def test_a_missing_or_overlong_field_says_nothing(headers):
    assert quota_in(headers) is None
