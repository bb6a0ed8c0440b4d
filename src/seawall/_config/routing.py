"""How a dependency with several peers chooses among them. With one peer none of this applies."""

from typing import Annotated

from pydantic import Field

from seawall._config.values import PositiveCount, PositiveDuration, Section, Share, Switch


class Doubt(Section):
    """When a peer becomes a last resort, and how it earns its share back."""

    in_a_row: PositiveCount = 3
    overdue: PositiveCount = 2
    #: A call is slow past this many times the pool's median.
    slow_factor: Annotated[float, Field(gt=1, le=1000)] = 4.0
    #: The first wait for a probe, in pool medians. The second is twice this, later ones thrice.
    probe_after: PositiveCount = 8
    good_probes: PositiveCount = 2


class Routing(Section):
    """The cost that decides where a call goes."""

    #: A pool of up to this many compares all its peers; a larger one, two at random.
    compare_all: PositiveCount = 12
    doubt: Annotated[Doubt | None, Switch] = Field(default_factory=Doubt)


class SuccessRate(Section):
    """Ejects a peer whose success rate is an outlier among its fellows'."""

    min_peers: Annotated[PositiveCount, Field(ge=2)] = 5
    window: Annotated[PositiveCount, Field(le=10_000)] = 100
    deviations: Annotated[float, Field(gt=0)] = 1.9
    #: Without this, one failure would make an outlier in a pool that has had no other.
    margin: Share = 0.1


class Enforce(Section):
    """For each rule, the share of its detections that are acted on. The rest are only reported."""

    failures: Share = 1.0
    gateway_failures: Share = 1.0
    local_failures: Share = 1.0
    failure_rate: Share = 1.0
    slow_rate: Share = 1.0
    success_rate: Share = 1.0


class Ejection(Section):
    """When a peer is taken out of the choice. The other thresholds are those of `breaker`."""

    #: None is `breaker.failures`.
    gateway_failures: PositiveCount | None = None
    local_failures: PositiveCount | None = None
    failure_rate_min_peers: PositiveCount = 1
    success_rate: Annotated[SuccessRate | None, Switch] = Field(default_factory=SuccessRate)
    max_time: PositiveDuration = 120.0
    max_share: Share = 0.5
    enforce: Enforce = Field(default_factory=Enforce)
