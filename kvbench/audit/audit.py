"""Runs the checks, shrinks what fails, and gives a verdict for each property."""

import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvbench.audit.checks import PROPERTIES, Check, Outcome, Shape
from kvbench.bench.worker import Crash

SHRINK_SECONDS = 5  # for each property
MOST_CRASHES = 4  # each costs a new process
Examine = Callable[[Check], Outcome]  # may raise Crash


@dataclass
class Finding:
    title: str
    checks: int = 0
    fault: str = ""
    case: Check | None = None
    declined: str = ""

    @property
    def verdict(self) -> str:
        return "FAIL" if self.fault else "pass" if self.checks else "not checked"


@dataclass
class Audit:
    impl: str
    shape: Shape
    device: str
    findings: dict[str, Finding] = field(default_factory=dict)

    @property
    def exact(self) -> bool:
        """What could not be checked does not pass. The oracle alone may be absent: it models only some hardware."""
        verdicts = {name: finding.verdict for name, finding in self.findings.items()}
        return verdicts.pop("oracle", "pass") != "FAIL" and set(verdicts.values()) == {"pass"}

    def command(self, case: Check) -> str:
        dtype, heads, kv_heads, dim, page_size, seed = self.shape
        flags = f"--dtype {dtype} --heads {heads}/{kv_heads} --head-dim {dim} --page-size {page_size} --seed {seed}"
        return f"kvbench verify --impl {shlex.quote(self.impl)} {flags} --case {shlex.quote(case.dumps())}"

    def text(self) -> str:
        dtype, heads, kv_heads, dim, *_ = self.shape
        lines = [f"{self.impl} on {self.device}: {dtype}, {heads}/{kv_heads} heads, dim {dim}"]
        for finding in self.findings.values():
            detail = f"{finding.checks} checks" if finding.verdict == "pass" else finding.fault or finding.declined
            lines.append(f"  {finding.verdict:<11} {finding.title:<26} {detail}")
            if finding.case:
                lines.append(f"{'':14}{self.command(finding.case)}")
        failed = any(finding.fault for finding in self.findings.values())
        return "\n".join([*lines, "exact" if self.exact else "NOT EXACT" if failed else "NOT SHOWN TO BE EXACT"])

    def plain(self) -> dict[str, Any]:
        properties = {
            name: dict(verdict=f.verdict, checks=f.checks, detail=f.fault or f.declined)
            | dict(command=f.case and self.command(f.case))
            for name, f in self.findings.items()
        }
        return dict(impl=self.impl, device=self.device, **self.shape._asdict(), exact=self.exact, properties=properties)


def judge(examine: Examine, checks: list[Check], shrink: bool = True) -> dict[str, Finding]:
    wanted = {"inputs", "accuracy", *(check.property for check in checks)}
    findings = {name: Finding(title) for name, title in PROPERTIES.items() if name in wanted}
    crashes: list[Crash] = []
    for check in checks:
        finding = findings[check.property]
        if finding.fault:
            continue
        if len(crashes) >= MOST_CRASHES or any(crash.hung for crash in crashes):
            finding.checks, finding.declined = 0, "the audit stopped early"
            continue
        try:
            faults, declined = examine(check)
        except Crash as crash:
            crashes.append(crash)
            finding.fault, finding.case = str(crash), check
            continue
        if declined:
            finding.declined = declined
            continue
        for name in {check.property, "inputs", "accuracy"}:
            findings[name].checks += 1
            if name in faults and not findings[name].fault:
                findings[name].fault, findings[name].case = faults[name], check
    for name, finding in findings.items():
        if shrink and finding.case and finding.fault not in map(str, crashes):
            _shrink(examine, name, finding)
    return findings


def _shrink(examine: Examine, name: str, finding: Finding) -> None:
    """Take any simpler check that still fails, until none does or the time is up."""
    deadline, tried = time.monotonic() + SHRINK_SECONDS, {finding.case}
    while finding.case and (simpler := [check for check in finding.case.smaller() if check not in tried]):
        for check in simpler:
            tried.add(check)
            if time.monotonic() > deadline:
                return
            try:
                fault = examine(check).faults.get(name)
            except Crash:
                return
            if fault:
                finding.fault, finding.case = fault, check
                break
