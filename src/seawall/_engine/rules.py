"""The settings in force: those configured, under an operator's override, and for each skill."""

from dataclasses import dataclass
from typing import Any

from seawall._config.dependency import DependencySettings, Skill
from seawall._config.limits import Rate
from seawall._content.contract import Contract


@dataclass(frozen=True, slots=True)
class Rules:
    """The settings that a skill may have of its own."""

    timeout: float
    idempotent: bool
    contract: Contract | None


@dataclass(frozen=True, slots=True)
class Override:
    """What an operator has changed without a deploy."""

    slots: int | None = None
    mode: str | None = None
    #: "open" refuses everything; "closed" never trips.
    breaker: str | None = None
    #: Takes the place of the adaptive limit on each peer. Calls that it holds back wait likewise.
    limit: int | None = None
    #: Takes the place of `rate`, and of a learned pace. From `parse_rates`; empty lifts the rate.
    rate: tuple[Rate, ...] | None = None
    #: Takes the place of `timeout`, also of a skill's own.
    timeout: float | None = None

    def applied_to(self, settings: DependencySettings) -> DependencySettings:
        changes: dict[str, Any] = {"slots": self.slots} if self.slots else {}
        if self.rate is not None:
            changes["rate"] = self.rate
        if self.timeout:
            changes["timeout"] = self.timeout
        if self.breaker == "closed":
            changes["breaker"] = None
        return settings.model_copy(update=changes)


def rules_of_skill(
    skill: Skill, dependency: str, settings: DependencySettings, override: Override
) -> Rules:
    """A skill's rules. What it does not set is the dependency's."""
    output = skill.output or settings.output
    return Rules(
        override.timeout or skill.timeout or settings.attempt_timeout,
        settings.idempotent if skill.idempotent is None else skill.idempotent,
        None if output is None else Contract.of(output).named(dependency),
    )
