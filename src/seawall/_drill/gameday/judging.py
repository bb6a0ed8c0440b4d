"""What each round shows, measured against the baseline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from seawall._drill.gameday.rounds import (
    ANSWERED,
    FALLBACK,
    PARTIAL,
    SLOW,
    UNCHECKED,
    Ending,
    Round,
)
from seawall._drill.gameday.script import DrillFile, Script
from seawall._sim.faults import Kind
from seawall._sim.summary import percentile

FINE, DEGRADES, FAILS = "fine", "degrades", "fails"
PASSED, BREACH, INCONCLUSIVE = "passed", "breach", "inconclusive"
_CONTROL = "hang, no walls"


@dataclass(frozen=True)
class Effect:
    """How one dependency or plan fared. Latencies are in seconds, of answered calls."""

    effect: str
    outcomes: dict[str, int]
    p95: float | None
    p99: float | None

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.outcomes.items())
        return counts if self.p95 is None else f"{counts}; p95 {self.p95 * 1000:,.0f} ms"


@dataclass
class Finding:
    """One round. `doubts` say why it proves nothing."""

    dependency: str | None
    fault: str
    dependencies: dict[str, Effect]
    plans: dict[str, Effect]
    peak: int
    slots: int
    drain: float | None
    breaches: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def is_control(self) -> bool:
        return self.fault == _CONTROL

    @property
    def verdict(self) -> str:
        return BREACH if self.breaches else INCONCLUSIVE if self.doubts else PASSED

    def others_hurt(self) -> dict[str, Effect]:
        others = (item for item in self.dependencies.items() if item[0] != self.dependency)
        return {name: own for name, own in others if own.effect != FINE}


def _share(endings: Sequence[Ending], statuses: tuple[str, ...]) -> float:
    return sum(ending.status in statuses for ending in endings) / max(1, len(endings))


def _latency(endings: Sequence[Ending], percent: float) -> float | None:
    answered = sorted(round(e.seconds, 6) for e in endings if e.status in ANSWERED)
    return percentile(answered, percent)


def _effect(rules: DrillFile, endings: Sequence[Ending], usual: Sequence[Ending]) -> Effect:
    p95, usual_p95 = _latency(endings, 95), _latency(usual, 95)
    slow = (p95 or 0) > (usual_p95 or 0) * rules.max_slowdown + rules.slack
    lesser = (FALLBACK, PARTIAL)
    if _share(usual, ANSWERED) - _share(endings, ANSWERED) > rules.max_errors:
        effect = FAILS
    elif slow or _share(endings, lesser) - _share(usual, lesser) > rules.max_errors:
        effect = DEGRADES
    else:
        effect = FINE
    outcomes = dict(Counter(ending.status for ending in endings).most_common())
    return Effect(effect, outcomes, p95, _latency(endings, 99))


def _measured(script: Script, played: Round, baseline: Round, label: str) -> Finding:
    rules = script.rules
    return Finding(
        played.victim,
        label,
        {name: _effect(rules, own, baseline.calls[name]) for name, own in played.calls.items()},
        {name: _effect(rules, own, baseline.plans[name]) for name, own in played.plans.items()},
        played.lifted.peak,
        played.lifted.slots,
        None if played.drain is None else round(played.drain, 3),
    )


def judge_baseline(script: Script, baseline: Round) -> Finding:
    finding = _measured(script, baseline, baseline, "no fault")
    for name, endings in baseline.calls.items():
        text = f"with no fault, {name} gives {finding.dependencies[name]}"
        if _share(endings, ("ok",)) < 0.5:
            finding.doubts.append(f"{text}: mend its samples, or its slots and timeout")
        elif _share(endings, ("ok",)) < 1 - script.rules.max_errors:
            finding.warnings.append(text)
    for name, endings in baseline.plans.items():
        if _share(endings, ("ok",)) < 1 - script.rules.max_errors:
            finding.warnings.append(f"with no fault, plan {name} gives {finding.plans[name]}")
    return finding


def judge_assumptions(script: Script, baseline: Finding) -> None:
    """Stand-ins that share nothing stay apart whatever their slots are."""
    if script.rules.shared is None and not script.config.pool and len(script.samples) > 1:
        baseline.warnings.append(
            "with no `shared` and no pool, any number of slots passes: "
            "set `shared` in the drill file to the calls that the process can run at once"
        )


def judge_timeouts(script: Script, baseline: Finding, routes: dict[str, dict[str, Any]]) -> None:
    """Real latencies against the timeouts that the gateway is running with."""
    for name, own in baseline.dependencies.items():
        timeout, p99 = routes[name]["timeout"], own.p99 or 0
        text = f"{name} has a timeout of {timeout:g} s and a real p99 of {p99:.3g} s"
        if "timeout" in own.outcomes:
            baseline.breaches.append(f"{name} runs into its timeout of {timeout:g} s with no fault")
        elif p99 * script.rules.headroom > timeout:
            baseline.breaches.append(f"{text}, which leaves under {script.rules.headroom:g}× room")
        elif p99 and timeout > max(60, 100 * p99):
            baseline.warnings.append(f"{text}, so a hang would hold its slots needlessly long")


def judge(script: Script, played: Round, baseline: Round) -> Finding:
    victim = str(played.victim)
    finding = _measured(script, played, baseline, str(played.fault))
    fallbacks, hurt = script.fallbacks(victim), finding.others_hurt()
    for name, own in hurt.items():
        if name not in fallbacks:
            pools = {*script.settings(name).pool} & {*script.settings(victim).pool}
            why = f"; both sit on the pool {min(pools)}" if pools else ""
            finding.breaches.append(f"{name} {own.effect} too ({own}){why}")
        elif name in script.described:
            finding.breaches.append(f"the work passed on to {name} harms its own callers ({own})")
        else:
            finding.warnings.append(f"a flood passed on by {victim} overloads its fallback {name}")
    for name, own in finding.plans.items():
        budget = script.config.plan[name].budget.seconds
        longest = max(ending.seconds for ending in played.plans[name])
        if own.effect != FINE and {victim, *hurt}.isdisjoint(script.plans[name].values()):
            finding.breaches.append(f"plan {name} {own.effect} but does not use {victim} ({own})")
        elif budget is not None and longest > budget + script.rules.slack:
            finding.breaches.append(f"plan {name} took {longest:.3g} s of its {budget:g} s")
        elif budget is None and played.fault is Kind.HANG and own.effect != FINE:
            finding.warnings.append(
                f"plan {name} waits {longest:,.1f} s when {victim} hangs: give its budget `seconds`"
            )
    if finding.peak > finding.slots:
        finding.breaches.append(f"{finding.peak} calls ran at once on {finding.slots} slots")
    elif played.fault in SLOW and played.lifted.hits and finding.peak < finding.slots:
        finding.warnings.append(
            f"the flood did not fill the {finding.slots} slots of {victim}, so they went untested; "
            "a tenant's cap may have stopped it first"
        )
    limit = script.settings(victim).max_drain
    if finding.drain is None:
        finding.breaches.append("the slots did not drain")
    elif limit is not None and finding.drain > limit:
        finding.warnings.append(
            f"{victim} can take longer to drain than its max_drain, {limit:g} s"
        )
    if UNCHECKED in finding.dependencies[victim].outcomes:
        finding.warnings.append(f"bad answers from {victim} reach the caller: set its `output`")
    if not played.lifted.hits:
        finding.doubts.append("the fault struck no call")
    return finding


def judge_control(script: Script, played: Round, baseline: Round) -> Finding:
    """With the walls removed the harm must spread, or the other rounds had nothing to stop."""
    finding = _measured(script, played, baseline, _CONTROL)
    alone = len(script.samples) == 1
    if not (finding.others_hurt() or (alone and finding.peak > finding.slots)):
        finding.doubts.append(
            "nothing else suffered without the walls, so this load does not test them: "
            "lower `shared` or `slack`, or lengthen the drill"
        )
    return finding
