"""The scenario file: the calls that arrive, how the peers answer, and what goes wrong when."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from seawall._config import limits
from seawall._config.dependency import DependencySettings
from seawall._config.limits import Priority, Rates, Weight
from seawall._config.problems import ConfigError, Problem, nearest
from seawall._config.reader import validate
from seawall._config.root import Config
from seawall._config.values import (
    AnyCase,
    Duration,
    PositiveCount,
    PositiveDuration,
    Section,
    Share,
    parse_duration,
)
from seawall._policy.sizing import Latency
from seawall._sim.faults_of_models import ProviderFailure

MAX_CALLS = 1_000_000
MAX_SECONDS = 30 * 86400
MAX_ENTRIES = 1_000

_RATE_HINT = 'expected a rate such as "4/s", "90/min" or a number of calls a second'


def parse_rate(value: object) -> float:
    """Calls a second, from a number or from a rate as the config takes it."""
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            amount, seconds = limits.parse_rate(value, _RATE_HINT)
            value = amount / seconds
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(_RATE_HINT)
    if value <= 0:
        raise ValueError("a rate must be more than zero")
    return float(value)


Seconds = Annotated[PositiveDuration, Field(le=MAX_SECONDS)]


class LatencyKeys(Section):
    """A duration alone is a constant. With `p99` or `sigma` it is log-normal."""

    median: Seconds
    p99: Seconds | None = None
    sigma: Annotated[float, Field(ge=0, le=5)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_duration(cls, value: object) -> object:
        return value if isinstance(value, Mapping) else {"median": parse_duration(value)}

    @model_validator(mode="after")
    def _one_spread(self) -> Self:
        if self.p99 is not None and self.sigma is not None:
            raise ValueError("give `p99` or `sigma`, not both")
        self.distribution()
        return self

    def distribution(self) -> Latency:
        if self.p99 is not None:
            return Latency.between(self.median, self.p99)
        return Latency(self.median, self.sigma or 0.0)


class Backend(Section):
    """How each of a dependency's peers answers when it is well."""

    #: Only a backend that is in a recording may leave it out.
    latency: LatencyKeys | None = None
    #: Calls that one peer works on at once. Further ones wait inside it.
    workers: PositiveCount | None = None
    #: Another name for `workers`.
    capacity: PositiveCount | None = None
    #: If not, a call that its caller has left keeps its place in the queue, and its worker.
    stops_on_cancel: bool = True
    #: What each peer accepts before it answers 429, and whether its answers say how much is left.
    quota: Rates = ()
    quota_headers: bool = False
    errors: Share = 0.0
    #: For a replay: whether the calls that call it go on when it fails.
    optional: bool | None = None

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.workers and self.capacity:
            raise ValueError("`capacity` is another name for `workers`; give one of them")
        if self.quota_headers and not self.quota:
            raise ValueError('`quota_headers` needs a `quota`, such as "600/min"')
        return self


class Timed(Section):
    dependency: str
    start: Annotated[Duration, Field(alias="from")] = 0.0
    until: Seconds = MAX_SECONDS

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.until <= self.start:
            raise ValueError("`until` must be later than `from`")
        return self


class Traffic(Timed):
    rate: Annotated[float, BeforeValidator(parse_rate)]
    arrivals: Annotated[Literal["random", "even"], AnyCase] = "random"
    tenant: Annotated[str, Field(min_length=1, max_length=255)] | None = None
    skill: Annotated[str, Field(min_length=1, max_length=255)] | None = None
    budget: PositiveDuration | None = None
    #: In place of the tenant's, as with `wall.priority`.
    priority: Priority | None = None
    #: The tenant's, in place of the config's.
    weight: Weight | None = None

    @model_validator(mode="after")
    def _weight_has_tenant(self) -> Self:
        if self.weight is not None and self.tenant is None:
            raise ValueError("a `weight` is a tenant's, so give `tenant` too")
        return self


def _peer_list(value: object) -> object:
    items = value if isinstance(value, list | tuple) else [value]
    if any(type(item) not in (int, str) for item in items):
        raise ValueError("expected a peer's URL or its number, from 1, or a list of them")
    return [int(i) if isinstance(i, str) and i.isdecimal() and len(i) < 9 else i for i in items]


Kind = Literal["slow", "hang", "error", "down", "throttle", "invalid", ProviderFailure]


class Outage(Timed):
    kind: Annotated[Kind, AnyCase]
    #: URLs, or positions from 1. None of them means all.
    peers: Annotated[tuple[int | str, ...], BeforeValidator(_peer_list)] = ()
    share: Share = 1.0
    factor: Annotated[float, Field(gt=0, le=1e6)] | None = None
    latency: LatencyKeys | None = None
    retry_after: Duration | None = None

    @model_validator(mode="after")
    def _keys_suit_kind(self) -> Self:
        if self.kind == "slow" and (self.factor is None) == (self.latency is None):
            raise ValueError('a "slow" fault takes either `factor` or `latency`')
        if self.kind != "slow" and self.factor is not None:
            raise ValueError('`factor` is for a "slow" fault')
        if self.kind != "throttle" and self.retry_after is not None:
            raise ValueError('`retry_after` is for a "throttle" fault')
        if self.kind == "hang" and self.latency is not None:
            raise ValueError('a "hang" has no `latency`: it lasts until the call is cut')
        return self

    def hits(self, number: int, url: str | None) -> bool:
        named = (peer.rstrip("/") for peer in self.peers if isinstance(peer, str))
        return not self.peers or number in self.peers or (url or "").rstrip("/") in named


def _tables(value: object) -> object:
    return [value] if isinstance(value, Mapping) else value


class Scenario(Section):
    duration: Seconds
    seed: Annotated[int, Field(ge=0)] = 1
    #: For a replay: how many times the recorded traffic arrives.
    load: Annotated[float, Field(gt=0, le=1000)] = 1.0
    backend: dict[str, Backend]
    traffic: Annotated[tuple[Traffic, ...], BeforeValidator(_tables), Field(max_length=MAX_ENTRIES)]
    fault: Annotated[
        tuple[Outage, ...], BeforeValidator(_tables), Field(max_length=MAX_ENTRIES)
    ] = ()

    def end_of(self, entry: Timed) -> float:
        return min(entry.until, self.duration)


def parse_scenario(
    data: Mapping[str, Any],
    config: Config,
    *,
    source: str = "scenario",
    recorded: Collection[str] = (),
) -> Scenario:
    """`recorded` names the dependencies of the recording that it changes. Raises `ConfigError`."""
    scenario = validate(Scenario, data, source=source)
    if problems := [*_gaps(scenario, recorded), *_conflicts(scenario, config)]:
        raise ConfigError(source, problems)
    return scenario


def with_names(config: Config, names: Iterable[str]) -> Config:
    """Those that it does not define get `[defaults]`, as they would when called."""
    usual, last_resort = config.defaults, config.defaults.model_copy(update={"fallback": None})
    added = {name: last_resort if name.endswith(".fallback") else usual for name in names}
    return config.model_copy(update={"dependency": added | config.dependency})


def peers_of(settings: DependencySettings) -> list[str | None]:
    """In the order in which a scenario numbers them."""
    parts = settings.cell.values() or [settings]
    return list(dict.fromkeys(url for part in parts for url in part.peers or [None]))


def _gaps(scenario: Scenario, recorded: Collection[str]) -> Iterator[Problem]:
    for name, backend in scenario.backend.items():
        if backend.latency is None and name not in recorded:
            why = ", since the recording has no calls to it" if recorded else ""
            yield Problem(("backend", name, "latency"), f"is required{why}")
        if backend.optional is not None and not recorded:
            yield Problem(("backend", name, "optional"), "is for use with --replay")
    if not (recorded or scenario.traffic):
        yield Problem(("traffic",), "needs at least one entry")
    if not recorded and scenario.load != 1:
        yield Problem(("load",), "is for use with --replay; here, raise a `rate`")


def _conflicts(scenario: Scenario, config: Config) -> Iterator[Problem]:
    backends, defined = scenario.backend, config.dependency
    for name in backends:
        if name not in defined:
            cause = f"the config has no dependency named {name!r}{nearest(name, defined)}"
            yield Problem(("backend", name), cause)
        elif isinstance(other := defined[name].fallback, str) and other not in backends:
            yield Problem(("backend", other), f"is required, since {name!r} falls back to it")
    for key, entries in (("traffic", scenario.traffic), ("fault", scenario.fault)):
        for index, entry in enumerate(entries):
            name = entry.dependency
            if name not in backends:
                cause = f"no backend is named {name!r}{nearest(name, backends)}"
                yield Problem((key, index, "dependency"), cause)
            if entry.start >= scenario.duration:
                yield Problem(
                    (key, index, "from"),
                    f"is not before the end of the run, at {scenario.duration:g} s",
                )
    for index, fault in enumerate(scenario.fault):
        if fault.dependency in defined:
            yield from _unknown_peers(index, fault, peers_of(defined[fault.dependency]))
    weights: dict[tuple[str, str | None], float] = {}
    for index, traffic in enumerate(scenario.traffic):
        whose, weight = (traffic.dependency, traffic.tenant), traffic.weight
        if weight and weights.setdefault(whose, weight) != weight:
            cause = f"{traffic.tenant!r} already has a weight of {weights[whose]:g}"
            yield Problem(("traffic", index, "weight"), cause)
    calls = sum(t.rate * max(0, scenario.end_of(t) - t.start) for t in scenario.traffic)
    if calls > MAX_CALLS:
        cause = f"makes about {calls:,.0f} calls; the limit is {MAX_CALLS:,}"
        yield Problem(("traffic",), f"{cause}, so lower `duration` or a `rate`")


def _unknown_peers(index: int, fault: Outage, urls: list[str | None]) -> Iterator[Problem]:
    known = {url.rstrip("/") for url in urls if url} | set(range(1, len(urls) + 1))
    for peer in fault.peers:
        if (peer.rstrip("/") if isinstance(peer, str) else peer) not in known:
            cause = f"{fault.dependency!r} has no peer {peer!r}"
            hint = f"give a URL from its `peers` or a number from 1 to {len(urls)}"
            yield Problem(("fault", index, "peers"), f"{cause}; {hint}")
