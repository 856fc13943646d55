"""The picture of a gradient along one element."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from gradswap._arguments.outputs import line_up
from gradswap._errors import GradSwapError
from gradswap._names import listing
from gradswap._protocol.layer import Layer
from gradswap._protocol.stand_ins import evaluate

from ._agreement import ladder
from ._subject import Subject, Target, flat

_POINTS = 121


def plot(subject: Subject, name: str) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise GradSwapError("Plots need matplotlib. Run: pip install 'gradswap[plot]'") from error
    targets = {target.name: target for target in subject.targets}
    if name not in targets:
        raise GradSwapError(f"There is no `{name}` to plot. Choose among {listing(targets)}.")
    with subject.undisturbed():
        index, output, curves = _slice(subject, targets[name])
    positions, exact, approximate, slope = curves.T

    figure, (top, bottom) = pyplot.subplots(
        2, sharex=True, figsize=(6.4, 4.8), layout="constrained"
    )
    top.plot(positions, exact, color="black", label="exact (forward)")
    if approximate.isfinite().any():
        top.plot(positions, approximate, color="tab:blue", linestyle="--", label="approximation")
    bottom.plot(positions, slope, color="tab:orange", label="gradient (backward)")
    bottom.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    top.set_title(subject.name, parse_math=False)
    top.set_ylabel(f"output element {output}")
    bottom.set_xlabel(targets[name].element(index), parse_math=False)
    bottom.set_ylabel("slope")
    top.legend()
    bottom.legend()
    return figure


def _slice(subject: Subject, target: Target) -> tuple[int, int, Tensor]:
    """A central element that moves the value, the output that it moves most, and the curves."""
    point = flat(target.tensor)
    finite = point[point.isfinite()]
    central = (point - finite.median()).abs().argsort(stable=True)[:8].tolist()
    found = (_response(subject, target, index) for index in central)
    index, output, step = next(filter(None, found), (central[0], 0, 0.0))
    centre = float(point[index].nan_to_num(0, 0, 0))
    radius = max(float((finite - centre).abs().max()), 3 * step) if len(finite) > 1 else 0
    radius = radius or max(abs(centre) * 0.9, 3 * step or 1)
    upstream = (torch.arange(len(subject.base)) == output).double()
    layer = target.layer

    rows = []
    for position in torch.linspace(
        centre - radius, centre + radius, _POINTS, dtype=torch.float64
    ).tolist():
        point[index] = position
        exact, approximate, slope = (
            float(subject.value(target, point)[output]),
            torch.nan,
            torch.nan,
        )
        if exact == exact:
            with subject.moved(target, point), subject.watching():
                with suppress(GradSwapError):  # a refusal is a gap; the report gives its reason
                    slope = float(subject.gradient_or_zeros(target, upstream)[index])
                if layer and layer.has_stand_in:
                    approximate = _approximate(subject, layer, output)
        rows.append([position, exact, approximate, slope])
    return index, output, torch.tensor(rows, dtype=torch.float64)


def _response(subject: Subject, target: Target, index: int) -> tuple[int, int, float] | None:
    """The element, the output that it moves most, and the smallest step that does so."""
    for step in ladder(target):
        change = subject.change(target, step * (torch.arange(target.size) == index)).nan_to_num(0)
        if change.any():
            return index, int(change.abs().argmax()), step
    return None


def _approximate(subject: Subject, layer: Layer, output: int) -> float:
    swap, call = subject.calls[0]
    part = next(part for part in call.plan.parts if swap.layers[part.rule] is layer)
    lined = line_up(
        evaluate(call, layer, part), call.layout, [each.shape for each in call.outputs], part.title
    )
    values = torch.cat(
        [
            flat(out * torch.nan if each is None else each)
            for each, out in zip(lined, call.outputs, strict=True)
        ]
    )
    return float(values[output]) if len(values) == len(subject.base) else torch.nan
