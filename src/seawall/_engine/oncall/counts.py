"""Arithmetic on the running totals in a snapshot: numbers, and lists and maps of them."""

from typing import Any

from seawall._policy.counters import BUCKETS

Json = dict[str, Any]


def plus(first: Any, second: Any, sign: int = 1) -> Any:
    """A key that only one side has counts as zero on the other. Nothing goes below zero."""
    if isinstance(first, dict):
        summed = dict(first)
        for key, value in second.items():
            if key in first:
                summed[key] = plus(first[key], value, sign)
            elif sign > 0:
                summed[key] = value
        return summed
    if isinstance(first, list):
        return [max(0, a + sign * b) for a, b in zip(first, second, strict=False)]
    return max(0, first + sign * second)


def minus(first: Any, second: Any) -> Any:
    return plus(first, second, -1)


def calls_in(counts: Json) -> int:
    return int(sum(counts["outcomes"].values()))


def quantile(histogram: Json, share: float) -> float | None:
    """Seconds, taking latencies to be spread evenly over each bucket on a log scale."""
    rank = share * sum(histogram["counts"])
    lower = BUCKETS[0] / 10
    for count, upper in zip(histogram["counts"], (*BUCKETS, BUCKETS[-1]), strict=True):
        if count and rank <= count:
            return float(lower * (upper / lower) ** (rank / count))
        rank, lower = rank - count, upper
    return None
