"""A drill as a blast-radius table, JSON, JUnit and HTML."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from seawall._drill import junit, report
from seawall._drill.gameday.drill import Drill
from seawall._drill.gameday.judging import (
    BREACH,
    DEGRADES,
    FAILS,
    FINE,
    INCONCLUSIVE,
    PASSED,
    Effect,
    Finding,
)

HEADER = ("dependency", "fault", "itself", "others", "plans", "slots", "drain", "verdict")
_SUMMARY = {
    PASSED: "The walls held in each of these rounds, and without them the harm spread.",
    BREACH: "A wall did not hold.",
    INCONCLUSIVE: "Nothing was breached, but this drill does not show that the walls hold.",
}


def summary(drill: Drill) -> str:
    return f"{drill.verdict}: {_SUMMARY[drill.verdict]}"


def _title(finding: Finding) -> str:
    return f"{finding.dependency}, {finding.fault}" if finding.dependency else "baseline"


def _hurt(effects: dict[str, Effect], most: int) -> str:
    groups = []
    for effect in (FAILS, DEGRADES):
        names = [name for name, own in effects.items() if own.effect == effect]
        more = f" +{len(names) - most}" * (len(names) > most)
        verb = effect if len(names) == 1 else effect.removesuffix("s")
        groups += [f"{', '.join(names[:most])}{more} {verb}"] * bool(names)
    return "; ".join(groups) or "-"


def rows(drill: Drill, most: int) -> list[tuple[str, ...]]:
    """One for each fault, each dependency's together. A cell gives at `most` so many names."""
    order = list(dict.fromkeys(finding.dependency for finding in drill.findings))
    return [
        (
            finding.dependency,
            finding.fault,
            finding.dependencies[finding.dependency].effect,
            _hurt(finding.others_hurt(), most),
            _hurt(finding.plans, most),
            f"{finding.peak}/{finding.slots}",
            "never" if finding.drain is None else f"{round(finding.drain, 1):g} s",
            "spread" if finding.is_control and finding.verdict == PASSED else finding.verdict,
        )
        for finding in sorted(drill.findings, key=lambda finding: order.index(finding.dependency))
        if finding.dependency is not None
    ]


def remarks(drill: Drill) -> list[tuple[str, str]]:
    """Each warning once, then each doubt and breach: its kind and its text."""
    findings = drill.findings
    warnings = dict.fromkeys(text for finding in findings for text in finding.warnings)
    return [
        *(("warning", text) for text in warnings),
        *((INCONCLUSIVE, f"{_title(f)}: {text}") for f in findings for text in f.doubts),
        *((BREACH, f"{_title(f)}: {text}") for f in findings for text in f.breaches),
    ]


def as_json(drill: Drill) -> dict[str, Any]:
    rounds = [asdict(finding) | {"verdict": finding.verdict} for finding in drill.findings]
    return {"verdict": drill.verdict, "ground": drill.ground, "rounds": rounds}


def _details(finding: Finding) -> list[tuple[str, Effect]]:
    plans = [(f"plan {name}", own) for name, own in finding.plans.items()]
    return [*finding.dependencies.items(), *plans]


def as_junit(drill: Drill) -> str:
    """A breach is a failure, and an inconclusive round an error."""
    cases = []
    for finding in drill.findings:
        lines = [f"{name}: {own.effect} ({own})" for name, own in _details(finding)]
        group, output = finding.dependency or "baseline", lines + finding.warnings
        cases.append(junit.Case(group, finding.fault, finding.breaches, finding.doubts, output))
    return junit.document(cases)


def as_html(drill: Drill) -> str:
    def toned(word: str) -> report.Html:
        return report.verdict(word, good=word not in (BREACH, INCONCLUSIVE))

    parts = [report.paragraph(report.verdict(summary(drill), good=drill.verdict == PASSED))]
    if noted := remarks(drill):
        cells = [(kind if kind == "warning" else toned(kind), text) for kind, text in noted[::-1]]
        parts += [report.heading("Findings"), report.table(("kind", "what happened"), cells)]
    parts += [
        report.heading("Blast radius"),
        report.paragraph(
            "Slots: the most calls that ran at once on one peer, over its slots. "
            "The rounds with no walls are controls, in which the harm should spread.",
            soft=True,
        ),
        report.table(
            HEADER, [(*row[:-1], toned(row[-1])) for row in rows(drill, 100)], numbers=(5, 6)
        ),
        report.heading("Calls"),
        report.paragraph("The baseline, and whatever fared worse than in it.", soft=True),
        report.table(
            ("round", "calls to", "effect", "outcomes"),
            [
                (_title(finding), name, own.effect, str(own))
                for finding in drill.findings
                for name, own in _details(finding)
                if own.effect != FINE or finding.dependency is None
            ],
        ),
    ]
    return report.page("Seawall drill", f"On {drill.ground}.", parts)
