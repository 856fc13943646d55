"""What `check` returns."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ._subject import Subject


@dataclass
class Finding:
    """The verdict on one argument or parameter. A figure is None where it does not apply."""

    name: str
    arrives: bool = False
    zero: float | None = None  # share of the elements
    not_finite: float | None = None
    agreement: float | None = None  # cosine with the smoothed exact function's gradient
    descent: float | None = None  # share of an exact loss that one step removes
    error: float | None = None  # of a written gradient, relative, at `worst`
    worst: str | None = None
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def count_entries(self, rows: list[Tensor | None]) -> None:
        """Take `arrives` and the shares from a few gradients."""
        gradients = [each for each in rows if each is not None]
        stacked = torch.stack(gradients) if gradients else torch.zeros(1, 1)
        self.arrives, self.zero = bool(gradients), float((stacked == 0).all(0).double().mean())
        self.not_finite = float((~stacked.isfinite()).any(0).double().mean())

    def joined(self, other: "Finding") -> "Finding":
        """With the verdict of one more call that takes this tensor. The figures are the worst call's."""
        if other.agreement is not None and (
            self.agreement is None or other.agreement < self.agreement
        ):
            self.agreement, self.descent = other.agreement, other.descent
        if other.error is not None and (self.error is None or other.error > self.error):
            self.error, self.worst = other.error, other.worst
        self.problems += other.problems
        self.notes = list(dict.fromkeys(self.notes + other.notes))
        return self

    def __str__(self) -> str:
        facts = ["gradient arrives" if self.arrives else "no gradient"]
        if self.arrives:
            facts += [f"{self.zero:.0%} zero", f"{self.not_finite:.0%} not finite"]
        if self.agreement is not None:
            facts.append(f"agreement {self.agreement:+.2f}")
            facts.append(f"a step lowers the exact loss by {self.descent:.0%}")
        if self.error is not None:
            facts.append(
                f"error {self.error:.1e} against finite differences, worst at {self.worst}"
            )
        remarks = [f"problem: {each}" for each in self.problems] + [
            f"note: {each}" for each in self.notes
        ]
        return "\n    ".join(
            [f"  {self.name}: {'ok' if self.ok else 'NOT OK'}; {', '.join(facts)}", *remarks]
        )


class Report:
    """`findings` has one entry by name for each argument and parameter, and for what decorated calls take."""

    def __init__(
        self, subject: Subject, routes: list[str], problems: list[str], findings: list[Finding]
    ) -> None:
        self._subject, self.routes, self.problems = subject, routes, problems
        self.findings = {finding.name: finding for finding in findings}

    @property
    def ok(self) -> bool:
        return not self.problems and all(finding.ok for finding in self.findings.values())

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(
            [
                f"{self._subject.name}: {'ok' if self.ok else 'NOT OK'}",
                *[f"  route: {route}" for route in self.routes],
                *[f"  problem: {problem}" for problem in self.problems],
                *map(str, self.findings.values()),
            ]
        )

    def plot(self, name: str | None = None) -> Any:
        """A matplotlib figure of the exact function, the approximation and the gradient.

        One element of the argument `name` moves, by default of the first that is not ok.
        """
        from ._plot import plot

        names = [target.name for target in self._subject.targets]
        return plot(self._subject, name or min(names, key=lambda each: self.findings[each].ok))
