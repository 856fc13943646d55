"""`check`: is this function's swapped gradient any good?

Autograd is right about all that lies between decorated calls, and a deep quantized model is too
rough to compare with anything. So the whole function shows only whether each gradient arrives,
and each decorated call is judged alone, on the arguments that it really got.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradswap._errors import GradSwapError
from gradswap._names import public

from ._agreement import judge_agreement, moves_the_value
from ._report import Finding, Report
from ._structure import examine_structure
from ._subject import Subject, Target
from ._written import judge_written

__all__ = ["Finding", "Report", "check"]

# Elements of inputs and outputs that all trials together may touch.
_WORK = 2**25


@public("gradswap")
def check(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Report on the gradient of `fn(*args, **kwargs)`, for each argument and captured parameter.

    >>> import torch, gradswap
    >>> x = torch.linspace(-2, 2, 20)
    >>> check(gradswap.grad_from(torch.tanh)(torch.sign), x).ok
    True
    >>> check(gradswap.grad_from(torch.cos)(torch.sign), x).ok
    False

    `fn` is a decorated function, or any function or module that calls some. The arguments that
    require a gradient are checked, or all floating ones if none does. It is deterministic, and
    leaves `.grad`, buffers and the random state as they were.
    """
    subject = Subject(fn, args, kwargs)
    with subject.undisturbed():
        subject.observe()
        routes, problems, notes = examine_structure(subject)
        findings = _arrivals(subject, notes)
        calls = subject.decorated_calls()
        for call in calls:
            _judge_call(call, findings, _WORK // len(calls))
    return Report(subject, routes, problems, list(findings.values()))


def _arrivals(subject: Subject, notes: dict[str, tuple[bool, str]]) -> dict[str, Finding]:
    upstreams = subject.random_upstreams(2)
    try:  # one pass serves all, unless some gradient raises
        together = [subject.gradients_of(subject.targets, each) for each in upstreams]
    except GradSwapError:
        together = []
    findings = {}
    for at, target in enumerate(subject.targets):
        findings[target.name] = finding = Finding(target.name)
        if (note := notes.get(target.name)) is not None:
            (finding.notes if note[0] else finding.problems).append(note[1])
        try:
            rows = [each[at] for each in together] or [
                subject.gradient(target, each) for each in upstreams
            ]
        except GradSwapError as error:
            finding.problems.append(f"its gradient raises: {error}")
        else:
            _judge_arrival(subject, target, rows, finding)
    return findings


def _judge_arrival(
    subject: Subject, target: Target, rows: list[Tensor | None], finding: Finding
) -> None:
    finding.count_entries(rows)
    if finding.not_finite:
        finding.problems.append(
            "its gradient is NaN or infinite: look for an overflow, or a root or log of 0"
        )
    elif finding.zero == 1 and moves_the_value(subject, target):
        what = "its gradient is zero everywhere" if finding.arrives else "it gets no gradient"
        finding.problems.append(f"it moves the exact value, but {what}")
    elif finding.zero == 1:
        finding.notes.append("it does not move the exact value here")


def _judge_call(call: Subject, findings: dict[str, Finding], work: int) -> None:
    """Add a finding for each tensor that the call takes, or add to that of the whole function."""
    costly = any(layer.traits.costly for layer in call.layers())
    for target in call.targets:
        known = findings.get(target.outer_name)
        if known is not None and (known.problems or known.zero == 1):
            continue
        finding = Finding(target.outer_name)
        trials = work // (len(call.targets) * (target.size + len(call.base)))
        try:
            rows = [call.gradient(target, each) for each in call.random_upstreams(2)]
            finding.count_entries(rows)
            if finding.not_finite or finding.zero == 1:
                if call.is_last:  # an early step of a recurrence may well be silent
                    _judge_arrival(call, target, rows, finding)
            elif not judge_written(call, target, finding, trials):
                judge_agreement(call, target, finding, trials, costly)
        except GradSwapError as error:
            finding.problems.append(f"its gradient raises: {error}")
        findings[finding.name] = finding if known is None else known.joined(finding)
