"""Rates, priorities, and what each tenant may use of a dependency."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator

from seawall._config.access import ToolKeys
from seawall._config.spend import without_currency
from seawall._config.values import (
    AnyCase,
    Count,
    PositiveCount,
    Words,
    parse_count,
    parse_duration,
)

#: Best first. The engine knows a priority by its index here.
PRIORITIES = ("high", "normal", "low")
MAX_WEIGHT = 1_000

_RATE_HINT = 'expected a rate such as "60/min", "10 per second" or ["10/s", "5000/day"]'
_PER = re.compile(r"\s*(?:/|per\b|\b(?:every|an?)\b)\s*")
_NOUN = re.compile(r"\s*(?:calls?|requests?|reqs?|r)$")
_ABBREVIATED = re.compile(r"\s*[rq]p([smhd])$")
#: A comma between digits groups thousands. Any other stands between two rates.
_THOUSANDS, _BETWEEN = re.compile(r"(?<=[0-9]),(?=[0-9]{3}(?![0-9]))"), re.compile(r"(?<![0-9]),")
_LEAST_AMOUNT = 1e-9
_LONG_PERIODS = {"w": "7d", "week": "7d", "month": "30d"}
_MAX_WINDOWS = 8


class Rate(NamedTuple):
    """At most `amount` in any `seconds`."""

    amount: float
    seconds: float

    def __str__(self) -> str:
        unit = {1.0: "s", 60.0: "min", 3600.0: "h", 86400.0: "day"}.get(self.seconds)
        days, rest = divmod(self.seconds, 86400)
        return f"{self.amount:.12g}/{unit or (f'{self.seconds:.12g}s' if rest else f'{days:.0f}d')}"


def parse_rate(text: object, hint: str = _RATE_HINT) -> Rate:
    """From "60/min", "60 per minute", "60 rpm", "5k/day" or "100/10s"."""
    if isinstance(text, Rate):
        return text
    try:
        if not isinstance(text, str) or len(text) > 64:
            raise ValueError
        amount, period = _PER.split(_ABBREVIATED.sub(r"/\1", text.strip().lower()))
        period = _LONG_PERIODS.get(period, period)
        seconds = parse_duration(period if period[:1] in "0123456789." else f"1{period}")
        rate = Rate(parse_count(_THOUSANDS.sub("", _NOUN.sub("", amount))), seconds)
    except ValueError:
        raise ValueError(hint) from None
    if rate.amount < _LEAST_AMOUNT or not rate.seconds:
        raise ValueError(f"a rate is more than zero; {hint}")
    return rate


def parse_rates(value: object, hint: str = _RATE_HINT) -> tuple[Rate, ...]:
    """One rate, a list, or several with commas. `false` takes back a rate from `[defaults]`."""
    if value is False or value is None:
        return ()
    if isinstance(value, str):
        value = _BETWEEN.split(value, _MAX_WINDOWS)
    given = value if isinstance(value, list | tuple) and not isinstance(value, Rate) else [value]
    if len(given) > _MAX_WINDOWS:
        raise ValueError(f"at most {_MAX_WINDOWS} rates can be combined")
    return tuple(parse_rate(text, hint) for text in given)


def _parse_amounts(value: object, plain: Callable[[Any], object], hint: str) -> tuple[Rate, ...]:
    """Rates of something other than calls. `plain` takes the unit's name out of each."""
    many = isinstance(value, list | tuple) and not isinstance(value, Rate)
    given: Any = value
    return parse_rates([plain(each) for each in given] if many else plain(given), hint)


def _tokens(value: object) -> tuple[Rate, ...]:
    def plain(text: object) -> object:
        if not isinstance(text, str):
            return text
        return re.sub(r"tp(?=[mhd]\s*$)", "rp", re.sub("tokens?", "", text.lower()))

    return _parse_amounts(value, plain, 'expected tokens for a period, such as "200k/min"')


def _spend(value: object) -> tuple[Rate, ...]:
    hint = 'expected US dollars for a period, such as "50/day" or ["5/hour", "500/month"]'
    return _parse_amounts(value, without_currency, hint)


def parse_priority(value: object) -> str:
    word = value.strip().lower() if isinstance(value, str) else None
    if word not in PRIORITIES:
        raise ValueError('a priority is "high", "normal" or "low"')
    return word


def _weight(value: object) -> float:
    number = float(value) if isinstance(value, str) and value.strip().isdecimal() else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        number = math.nan
    if not 1 <= number <= MAX_WEIGHT:
        raise ValueError(f"a weight is a number from 1, the default, to {MAX_WEIGHT}, such as 3")
    return number


Rates = Annotated[
    tuple[Rate, ...],
    BeforeValidator(lambda value: parse_rates(value), str | list[str] | Literal[False]),
]
TokenRates = Annotated[tuple[Rate, ...], BeforeValidator(_tokens, str | list[str] | Literal[False])]
SpendRates = Annotated[tuple[Rate, ...], BeforeValidator(_spend, str | list[str] | Literal[False])]
Priority = Annotated[Literal["high", "normal", "low"], BeforeValidator(parse_priority), AnyCase]
Weight = Annotated[float, BeforeValidator(_weight)]


class TenantCap(ToolKeys):
    slots: PositiveCount | None = None
    fleet_slots: PositiveCount | None = None
    #: How many more of its calls may wait while it is at `slots`.
    queue: Count = 0
    rate: Rates = ()
    tokens: TokenRates = ()
    spend: SpendRates = ()


class Tenant(TenantCap):
    cells: Words = ()
    priority: Priority = "normal"
    weight: Weight = 1.0
