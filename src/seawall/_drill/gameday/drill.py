"""A whole drill: the baseline, each fault in each dependency, and each one's control."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from seawall._drill.gameday import judging
from seawall._drill.gameday.judging import BREACH, INCONCLUSIVE, PASSED, Finding
from seawall._drill.gameday.rounds import Round, play
from seawall._drill.gameday.script import Script
from seawall._drill.gameday.stand_ins import play_on_stand_ins, shared_capacity
from seawall._sim.faults import Kind

#: A timeout is what latency and a hang lead to, so it has no round of its own.
FAULTS = tuple(map(Kind, ["latency", "hang", "error", "throttle", "malformed", "oversized", "cut"]))

Progress = Callable[[Finding], object]


@dataclass
class Drill:
    #: What it ran on, in words.
    ground: str
    progress: Progress
    findings: list[Finding] = field(default_factory=list)

    def add(self, finding: Finding) -> None:
        self.findings.append(finding)
        self.progress(finding)

    @property
    def verdict(self) -> str:
        verdicts = {finding.verdict for finding in self.findings}
        return next((word for word in (BREACH, INCONCLUSIVE) if word in verdicts), PASSED)


def on_stand_ins(
    script: Script, victims: Sequence[str], faults: Sequence[Kind], progress: Progress
) -> Drill:
    assumed = "" if script.rules.shared else " (the sum of its slots; `shared` sets it)"
    shared = shared_capacity(script)
    drill = Drill(f"stand-ins, in a process with room for {shared} calls{assumed}", progress)
    baseline = play_on_stand_ins(script, None, None)
    first = judging.judge_baseline(script, baseline)
    judging.judge_assumptions(script, first)
    drill.add(first)
    for victim in victims if drill.verdict == PASSED else ():
        for fault in faults:
            drill.add(judging.judge(script, play_on_stand_ins(script, victim, fault), baseline))
        drill.add(_control(script, victim, baseline))
    return drill


def _control(script: Script, victim: str, baseline: Round) -> Finding:
    played = play_on_stand_ins(script, victim, Kind.HANG, walls=False)
    return judging.judge_control(script, played, baseline)


async def on_gateway(
    script: Script,
    victims: Sequence[str],
    faults: Sequence[Kind],
    progress: Progress,
    urls: tuple[str, str],
) -> Drill:
    """`urls` are the gateway's and its admin port's. The controls are left to `add_controls`."""
    from seawall._drill.gameday.staging import Staging

    drill = Drill(f"the gateway at {urls[0]}, with the controls on stand-ins", progress)
    staging = Staging(script, *urls)
    try:
        await staging.open()
        baseline = await play(script, staging, None, None)
        first = judging.judge_baseline(script, baseline)
        judging.judge_timeouts(script, first, staging.routes)
        drill.add(first)
        for victim, fault in [] if first.doubts else [(v, f) for v in victims for f in faults]:
            finding = judging.judge(script, await play(script, staging, victim, fault), baseline)
            if not (recovered := await staging.recovers(victim)):
                finding.breaches.append(f"{victim} did not recover, so the drill stopped here")
            drill.add(finding)
            if not recovered:
                break
    finally:
        await staging.aclose()
    return drill


def add_controls(drill: Drill, script: Script) -> None:
    """A running gateway's walls are never removed, since others may be using it."""
    baseline = play_on_stand_ins(script, None, None)
    for victim in dict.fromkeys(finding.dependency for finding in list(drill.findings)):
        if victim is not None:
            drill.add(_control(script, victim, baseline))
