"""The drill file: sample requests, and what counts as harm."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from seawall._config.dependency import DependencySettings
from seawall._config.problems import ConfigError, Problem, nearest
from seawall._config.reader import expand_env, read_toml, validate
from seawall._config.root import Config, name_fault
from seawall._config.transport import Headers
from seawall._config.values import Duration, PositiveCount, PositiveDuration, Section, Share

#: The calls of one round, the flood apart.
MAX_CALLS = 100_000
_USUAL_LATENCY = 0.05

Rate = Annotated[float, Field(gt=0, le=10_000)]


class Sample(Section):
    """One kind of request. A dependency may have several."""

    dependency: str | None = None
    #: A tool's name: the skill, and for an MCP route the tool to call.
    tool: str | None = None
    rate: Rate = 5.0
    #: How long a stand-in takes to answer.
    latency: Duration | None = None
    tenant: Annotated[str, Field(min_length=1, max_length=256)] | None = None

    # For a gateway: an A2A message, a tool's arguments, or else a whole JSON-RPC request.
    text: str | None = None
    arguments: dict[str, Any] = Field(default_factory=dict)
    request: dict[str, Any] | None = None
    headers: Headers = Field(default_factory=dict)

    @model_validator(mode="after")
    def _aimed(self) -> Self:
        if self.dependency is None and self.tool is None:
            raise ValueError("name its `dependency` or its `tool`")
        if fault := name_fault(self.dependency or self.tool):
            raise ValueError(fault)
        return self


class DrillFile(Section):
    duration: Annotated[PositiveDuration, Field(le=300)] = 10.0
    #: How many calls the process can run at once: its threads, sockets or memory.
    shared: PositiveCount | None = None
    max_errors: Share = 0.01
    max_slowdown: Annotated[float, Field(ge=1)] = 2.0
    slack: Duration = 0.1
    headroom: Annotated[float, Field(ge=1)] = 2.0
    sample: tuple[Sample, ...] = ()
    #: The dependency behind each branch of a plan, where their names differ.
    branch: dict[str, str] = Field(default_factory=dict)


@dataclass(frozen=True)
class Script:
    """A drill file, laid against a configuration."""

    config: Config
    rules: DrillFile
    #: The traffic to each dependency that takes part.
    samples: dict[str, list[Sample]]
    #: For each plan that takes part, the dependency behind each branch.
    plans: dict[str, dict[str, str]]
    #: The dependencies whose traffic the user described.
    described: frozenset[str]

    def settings(self, name: str) -> DependencySettings:
        return self.config.dependency.get(name, self.config.defaults)

    def fallbacks(self, name: str) -> list[str]:
        """The dependencies that `name` passes its work on to, in order."""
        chain = [name]
        while isinstance(target := self.settings(chain[-1]).fallback, str) and target not in chain:
            chain.append(target)
        return chain[1:]

    def latency(self, name: str, sample: Sample) -> float:
        if sample.latency is not None:
            return sample.latency
        settings = self.settings(name)
        slow = settings.breaker and settings.breaker.slow_after
        return min(_USUAL_LATENCY, (slow or settings.attempt_timeout) / 10)

    def only_described(self) -> Script:
        """A real peer gets no request that the user did not write."""
        samples = {name: own for name, own in self.samples.items() if name in self.described}
        plans = {name: own for name, own in self.plans.items() if {*own.values()} <= samples.keys()}
        return Script(self.config, self.rules, samples, plans, self.described)


def load_script(config: Config, file: Path | None, duration: float | None = None) -> Script:
    """Raises ConfigError. A dependency or a branch with no sample gets a plain one."""
    source = "the drill" if file is None else str(file)
    problems: list[Problem] = []
    data = {} if file is None else expand_env(read_toml(file), (), problems)
    if duration is not None:
        data["duration"] = duration
    rules = validate(DrillFile, data, source=source)

    def resolve(name: str, at: tuple[str | int, ...], *, is_tool: bool) -> str:
        """A name that the config lacks runs on `[defaults]`, unless it looks like a slip."""
        found = name if name in config.dependency and not is_tool else None
        found = found or config.dependency_of_tool(name) or name
        hint = "" if found in config.dependency or is_tool else nearest(name, config.dependency)
        if cause := name_fault(found) or (hint and f"no dependency is named {name!r}{hint}"):
            problems.append(Problem(at, cause))
        return found

    samples: dict[str, list[Sample]] = {name: [] for name in config.dependency}
    for index, sample in enumerate(rules.sample):
        by_tool = sample.dependency is None
        name = resolve(sample.dependency or sample.tool or "", ("sample", index), is_tool=by_tool)
        samples.setdefault(name, []).append(sample)
    described = frozenset(name for name, own in samples.items() if own)

    branches = {branch for plan in config.plan.values() for branch in plan.roles}
    for branch in rules.branch.keys() - branches:
        cause = f"no plan has this branch{nearest(branch, branches)}"
        problems.append(Problem(("branch", branch), cause))
    behind = {
        branch: resolve(
            rules.branch.get(branch, branch),
            ("branch", branch),
            is_tool=branch not in rules.branch and branch not in config.dependency,
        )
        for branch in sorted(branches)
    }
    plans = {
        name: {branch: behind[branch] for branch in plan.roles}
        for name, plan in config.plan.items()
        if plan.roles
    }
    if not problems:
        for name in (*samples, *behind.values()):
            samples[name] = samples.get(name) or [Sample(dependency=name)]
    if not samples and not problems:
        problems.append(Problem((), "there is nothing to drill: define a dependency or a sample"))
    if sum(sample.rate for own in samples.values() for sample in own) * rules.duration > MAX_CALLS:
        problems.append(Problem(("duration",), f"a round would make over {MAX_CALLS:,} calls"))
    if problems:
        raise ConfigError(source, problems)
    return Script(config, rules, samples, plans, described)
