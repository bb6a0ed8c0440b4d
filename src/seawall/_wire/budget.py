"""The budget on the wire: in an A2A message's `metadata` and in an MCP request's `_meta`.

    {"x-budget": {"remaining_s": 5.7, "depth": 1, "fanout": 4, "retries": 1}}

It carries time that remains, never a timestamp, so no two clocks need to agree. A missing key sets
no limit. `depth` is how many further hops the receiver may make.
"""

import math
from typing import Any

from seawall._config.plan import BudgetLimits
from seawall._policy.budget import DEFAULT_DEPTH

BUDGET_KEY = "x-budget"

_COUNTS = ("depth", "fanout", "retries")
_MOST = 1_000_000
_LONGEST = 365 * 86_400.0


class MalformedBudget(ValueError):
    """An `x-budget` that cannot be read. The text quotes nothing from it."""


def write_budget(
    seconds: float | None, depth: int | None, fanout: int | None, retries: int | None
) -> dict[str, float | int]:
    """The value for `BUDGET_KEY`. Seconds are rounded down to a millisecond."""
    value: dict[str, float | int] = {}
    if seconds is not None and seconds < _LONGEST:
        value["remaining_s"] = max(0, math.floor(seconds * 1000)) / 1000
    for name, count in zip(_COUNTS, (depth, fanout, retries), strict=True):
        if count is not None:
            value[name] = count
    return value


def read_budget(metadata: Any) -> BudgetLimits | None:
    """The budget in a `metadata` or `_meta` object, or None when it has none.

    Unknown keys are ignored, a negative number is a spent limit, and a whole float is a count,
    because A2A turns 3 into 3.0. Pass the result through `clamped` before using it.

    Raises:
        MalformedBudget: It is not an object of finite numbers, or a count is not whole.
    """
    value = metadata.get(BUDGET_KEY) if isinstance(metadata, dict) else None
    if value is None:
        return None
    if not isinstance(value, dict):
        raise MalformedBudget(f"{BUDGET_KEY} must be an object")
    limits: dict[str, Any] = {"seconds": _number(value, "remaining_s", _LONGEST)}
    for name in _COUNTS:
        count = _number(value, name, _MOST)
        if count is not None and not count.is_integer():
            raise MalformedBudget(f"{BUDGET_KEY}.{name} must be a whole number")
        limits[name] = None if count is None else int(count)
    return BudgetLimits.model_construct(reserve=None, **limits)


def clamped(sent: BudgetLimits | None, own: BudgetLimits) -> BudgetLimits:
    """The lesser of each limit. A caller cannot raise one, not even the default depth."""
    if sent is None:
        return own
    return BudgetLimits.model_construct(
        seconds=_least(sent.seconds, own.seconds),
        depth=_least(sent.depth, DEFAULT_DEPTH if own.depth is None else own.depth),
        fanout=_least(sent.fanout, own.fanout),
        retries=_least(sent.retries, own.retries),
        reserve=own.reserve,
    )


def _least(one: Any, other: Any) -> Any:
    return other if one is None else one if other is None else min(one, other)


def _number(budget: dict[str, Any], name: str, most: float) -> float | None:
    value = budget.get(name)
    if value is None:
        return None
    if type(value) is int:
        return float(max(0, min(value, most)))
    # A relay's parser gives objects that keep a float's digits, and that `float` reads.
    if isinstance(value, bool) or not hasattr(value, "__float__") or math.isnan(float(value)):
        raise MalformedBudget(f"{BUDGET_KEY}.{name} must be a number")
    return float(max(0.0, min(float(value), most)))
