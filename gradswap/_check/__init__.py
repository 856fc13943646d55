"""`check`: is this function's swapped gradient any good?"""

from collections.abc import Callable
from typing import Any

import torch

from gradswap._errors import GradSwapError
from gradswap._names import public

from ._agreement import judge_agreement
from ._report import Finding, Report
from ._structure import examine_structure
from ._subject import Subject, Target
from ._written import judge_written

__all__ = ["Finding", "Report", "check"]

# Backward passes per argument. An estimator's each cost exact calls, and a written one is exact.
_SKETCHES, _FEW_SKETCHES = 64, 4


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
        findings = [_judge(subject, target, notes.get(target.name)) for target in subject.targets]
    return Report(subject, routes, problems, findings)


def _judge(subject: Subject, target: Target, note: tuple[bool, str] | None) -> Finding:
    finding = Finding(target.name)
    claims_derivative = target.layer is not None and target.layer.traits.derivative
    estimated = any(layer.traits.costly for layer in subject.layers())
    upstreams = subject.random_upstreams(_FEW_SKETCHES if estimated else _SKETCHES)
    try:
        gradients = subject.gradients(target, upstreams)
    except GradSwapError as error:
        finding.problems.append(f"its gradient raises: {error}")
        return finding
    if note is not None:
        (finding.notes if note[0] else finding.problems).append(note[1])

    finding.arrives = gradients is not None
    sketch = (
        torch.zeros(len(upstreams), target.size, dtype=torch.float64)
        if gradients is None
        else gradients
    )
    finding.zero = float((sketch == 0).all(0).double().mean())
    finding.not_finite = float((~sketch.isfinite()).any(0).double().mean())
    if finding.not_finite:
        finding.problems.append(
            "its gradient is NaN or infinite: look for an overflow, or a root or log of 0"
        )
    elif not (claims_derivative and judge_written(subject, target.name, finding)):
        if claims_derivative:
            finding.notes.append(
                "finite differences say nothing here, so it is judged as an approximation"
            )
        judge_agreement(subject, target, upstreams, sketch, finding, estimated)
    return finding
