"""What Seawall puts in an A2A message's `metadata` or an MCP request's `_meta`: a key and a budget.

    {"x-budget": {"remaining_s": 5.7, "depth": 1, "fanout": 4, "retries": 1, "priority": "low"}}

The budget carries time that remains, never a timestamp, so no two clocks need to agree. A missing
key sets no limit. `depth` is how many further hops the receiver may make. `grants.py` describes
`tokens` and `usd`.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from seawall._config.limits import PRIORITIES
from seawall._config.spend import MOST
from seawall._engine.api import RemoteAttempt, Scope
from seawall._policy.budget import DEFAULT_DEPTH, UNLIMITED
from seawall._policy.budget import Limits as AnyLimits
from seawall._policy.purse import Cost
from seawall._protocols.common.grants import grant_of
from seawall._util.clock import CLOCK

BUDGET_KEY = "x-budget"
IDEMPOTENCY_KEY = "x-idempotency-key"
#: Says that nobody chose the idempotency key, so no other call will come with it.
OWN_KEY = "x-seawall-own-key"

_MAX_KEY_LENGTH = 256
_MOST = 1_000_000
_LONGEST = 365 * 86_400.0


@dataclass(slots=True)
class Limits:
    """The fields of `BudgetLimits`. A gateway makes one a request, and a model costs too much."""

    seconds: float | None
    depth: int | None
    fanout: int | None
    retries: int | None
    reserve: float | None = None
    priority: int | None = None
    tokens: float | None = None
    usd: float | None = None
    spent: Cost | None = None

    @classmethod
    def of(cls, own: AnyLimits) -> Self:
        return cls(*(getattr(own, field.name) for field in fields(cls)))


class MalformedBudget(ValueError):
    """A budget or a key that cannot be read. The text quotes nothing from it."""


def outgoing(remote: RemoteAttempt, given: dict[str, Any], *, relayed: bool) -> dict[str, Any]:
    """A copy of the caller's metadata with the budget and the key of one attempt.

    The caller's own key is sent as it is. Otherwise one is made up, the same on every attempt. A
    message that is `relayed` for another program gets one only if it may be sent twice.
    """
    call, sent = remote.call, given.copy()
    if (budget := remote.budget()) is not None:
        sent[BUDGET_KEY] = write_budget(*budget)
        if call.budget.purse is not None and (grant := grant_of(remote.attempt)) is not None:
            sent[BUDGET_KEY] |= grant.fields()
    if call.options.key is not None:
        sent[IDEMPOTENCY_KEY] = call.options.key
        sent.pop(OWN_KEY, None)
    elif IDEMPOTENCY_KEY not in sent and (not relayed or (call.idempotent and remote.enforcing)):
        sent[IDEMPOTENCY_KEY], sent[OWN_KEY] = call.key, True
    return sent


def read_key(metadata: dict[str, Any]) -> str | None:
    """The caller's idempotency key. One that a Seawall client made up for its retries is none."""
    key = metadata.get(IDEMPOTENCY_KEY)
    if key is None or metadata.get(OWN_KEY) is True:
        return None
    if not (isinstance(key, str) and 0 < len(key) <= _MAX_KEY_LENGTH):
        raise MalformedBudget(f"{IDEMPOTENCY_KEY} is 1 to {_MAX_KEY_LENGTH} characters")
    return key


def write_budget(
    seconds: float | None,
    depth: int | None,
    fanout: int | None,
    retries: int | None,
    priority: int | None = None,
) -> dict[str, float | int | str]:
    """The value for `BUDGET_KEY`. Seconds are rounded down to a millisecond."""
    value: dict[str, float | int | str] = {}
    if seconds is not None and seconds < _LONGEST:
        value["remaining_s"] = math.floor(seconds * 1000) / 1000 if seconds > 0 else 0.0
    if depth is not None:
        value["depth"] = depth
    if fanout is not None:
        value["fanout"] = fanout
    if retries is not None:
        value["retries"] = retries
    if priority is not None:
        value["priority"] = PRIORITIES[priority]
    return value


def in_headers(headers: Mapping[str, str]) -> dict[str, Any]:
    """The metadata of a plain HTTP request, which carries its budget as JSON in a header."""
    if (sent := headers.get(BUDGET_KEY)) is None:
        return {}
    try:
        return {BUDGET_KEY: json.loads(sent)}
    except (ValueError, RecursionError):
        return {BUDGET_KEY: sent}  # For `read_budget` to refuse.


def read_budget(metadata: Any) -> Limits | None:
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
    seconds, depth = value.get("remaining_s"), value.get("depth")
    fanout, retries = value.get("fanout"), value.get("retries")
    limits = Limits(
        None if seconds is None else _number(seconds, "remaining_s", _LONGEST),
        None if depth is None else _count(depth, "depth"),
        None if fanout is None else _count(fanout, "fanout"),
        None if retries is None else _count(retries, "retries"),
        None,
        None if "priority" not in value else _priority(value["priority"]),
    )
    if "tokens" in value or "usd" in value:
        limits.tokens, limits.usd, *spent = (
            None if value.get(name) is None else _number(value[name], name, MOST)
            for name in ("tokens", "usd", "spent_tokens", "spent_usd")
        )
        limits.spent = Cost(*(amount or 0.0 for amount in spent))
    return limits


def scope_of(metadata: Any, most: AnyLimits, tenant: str | None) -> Scope:
    """For a relayed call: the caller's budget within `most`, from now. Raises MalformedBudget."""
    limits = clamped(read_budget(metadata), most)
    return Scope(UNLIMITED.narrowed(limits, CLOCK.get()()), tenant)


def clamped(sent: Limits | None, own: AnyLimits) -> AnyLimits:
    """`sent`, lowered in place to `own`. A caller cannot raise a limit, even the default depth."""
    if sent is None:
        return own
    sent.depth = _least(sent.depth, DEFAULT_DEPTH if own.depth is None else own.depth)
    sent.reserve = own.reserve
    if own.seconds is not None:
        sent.seconds = _least(sent.seconds, own.seconds)
    if own.fanout is not None:
        sent.fanout = _least(sent.fanout, own.fanout)
    if own.retries is not None:
        sent.retries = _least(sent.retries, own.retries)
    if own.tokens is not None:
        sent.tokens = _least(sent.tokens, own.tokens)
    if own.usd is not None:
        sent.usd = _least(sent.usd, own.usd)
    return sent


def _priority(word: object) -> int | None:
    """Any other value is ignored, like an unknown key: callers may have used this key before."""
    word = word.lower() if isinstance(word, str) else None
    return PRIORITIES.index(word) if word in PRIORITIES else None


def _least(sent: Any, own: Any) -> Any:
    return own if sent is None or own < sent else sent


def _count(value: Any, name: str) -> int:
    if type(value) is int and 0 <= value <= _MOST:
        return value
    count = _number(value, name, _MOST)
    if not count.is_integer():
        raise MalformedBudget(f"{BUDGET_KEY}.{name} must be a whole number")
    return int(count)


def _number(value: Any, name: str, most: float) -> float:
    if type(value) is not int:
        # A relay's parser gives objects that keep a float's digits, and that `float` reads.
        is_number = type(value) is not bool and hasattr(value, "__float__")
        if not is_number or math.isnan(value := float(value)):
            raise MalformedBudget(f"{BUDGET_KEY}.{name} must be a number")
    return float(0 if value < 0 else most if value > most else value)
