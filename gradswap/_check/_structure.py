"""What the decorated calls are made of: their routes, their `batching`, and who reads which parameter."""

import itertools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from gradswap._arguments.outputs import convert
from gradswap._arguments.plan import RulePlan
from gradswap._eager.deferred import why_recorded
from gradswap._protocol.call import Call
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer
from gradswap._protocol.stand_ins import evaluate
from gradswap._state.reads import ReadWatch

from ._subject import Subject


def examine_structure(subject: Subject) -> tuple[list[str], list[str], dict[str, tuple[bool, str]]]:
    """The routes, the problems, and by target's name a remark with whether it is harmless."""
    routes, problems, notes = [], [], {}
    for swap, call in {swap: call for swap, call in reversed(subject.calls)}.items():
        parts = [part for part in call.plan.parts if part.rule >= 0]
        routes += [
            f"{part.title}: {_route(call, swap.layers[part.rule], part)}"
            + _remark(call, swap.layers[part.rule], part)
            for part in parts
        ]
        if call.plan.native is not None:
            routes.append(f"`{call.exact.name}` with its own gradient: recorded")
        if call.exact.batching and call.plan.batched and not _batching_holds(subject, call):
            problems.append(
                f"batching={call.exact.batching!r} is not true of `{call.exact.name}`: one part of "
                "the input changes another part of the result. Leave it out."
            )

        if narrow := [each.dtype for each in call.outputs if each.dtype.itemsize == 1]:
            problems.append(
                f"`{call.exact.name}` returns {narrow[0]}, and autograd rounds its gradient to that "
                "too. Cast back inside the function."
            )

        by_exact = _reads(call, lambda call=call: call.exact.call(call.plan, call.leaves))  # type: ignore[misc]
        sides = [("the function's own gradient", by_exact)] * (call.plan.native is not None)
        for part in parts:
            if (layer := swap.layers[part.rule]).has_stand_in and layer.spec.reads_arguments:
                sides.append((f"`{layer.name}`", _reads(call, lambda: evaluate(call, layer, part))))  # noqa: B023
        for target in subject.targets:
            readers = [name for name, read in sides if id(target.tensor) in read]
            if len(readers) > 1:
                notes[target.name] = (
                    False,
                    (
                        f"it is read by {' and '.join(readers)}, and gets the sum of their gradients. "
                        "Pass it as an argument, so that one rule owns it"
                    ),
                )
            elif id(target.tensor) in by_exact and not readers:
                notes[target.name] = (
                    True,
                    f"it is read only by the exact function `{call.exact.name}`",
                )
    return routes[::-1], problems, notes


def _route(call: FlatCall, layer: Layer, part: RulePlan) -> str:
    if not layer.has_stand_in:
        return "deferred: the rule runs in backward"
    if not layer.spec.reads_arguments:
        return "deferred: nothing is saved"
    reason = "defer=False" if layer.traits.defer is False else why_recorded(call, layer, part)
    return f"recorded: {reason}" if reason else "deferred: only the inputs are saved"


def _remark(call: FlatCall, layer: Layer, part: RulePlan) -> str:
    remark = layer.rule.explain(Call(call, part, layer.function, None, True, {}))
    return remark and f"; {remark}"


def _reads(call: FlatCall, run: Callable[[], Any]) -> set[int]:
    with ReadWatch(call.leaves) as watch, torch.no_grad():
        run()
    return set(map(id, watch.parameters()))


def _batching_holds(subject: Subject, call: FlatCall) -> bool:
    batched = call.plan.batched

    def outputs(change: Callable[[Tensor], Tensor]) -> Sequence[Tensor]:
        subject.reset()
        with torch.no_grad():
            leaves = [
                change(each).clone() if at in batched else each
                for at, each in enumerate(call.leaves)
            ]
            results, layout = convert(call.exact.call(call.plan, leaves), leaves, call.exact.name)
        return [results[at] for at in layout.floating]

    whole = outputs(lambda tensor: tensor)
    if call.exact.batching == "rows":
        sizes = {
            tuple(tensor.shape[:1]) for tensor in (*whole, *[call.leaves[at] for at in batched])
        }
        if len(sizes) > 1 or sizes == {()}:
            return False
        # The first rows alone; a random function draws the same noise for them.
        for rows in (slice(1), slice((len(whole[0]) + 1) // 2)):
            if not _same(outputs(itemgetter(rows)), [each[rows] for each in whole]):
                return False
        shape = (len(whole[0]),)
    else:
        shape = torch.broadcast_shapes(*[call.leaves[at].shape for at in batched])
        if any(each.shape != shape for each in whole):
            return False

    half = torch.rand(shape, generator=subject.generator).to(whole[0].device) < 0.5
    for kept, extreme in itertools.product((half, ~half), (torch.amax, torch.median)):

        def replace(tensor: Tensor, kept: Tensor = kept, extreme: Any = extreme) -> Tensor:
            """Overwrite the other parts with values that the function is known to accept."""
            if call.exact.batching == "rows":
                row = tensor[0 if extreme is torch.amax else -1]
                return torch.where(kept.reshape(-1, *[1] * row.dim()), tensor, row)
            return (
                torch.where(kept, tensor, extreme(tensor.real))
                if tensor.shape == kept.shape
                else tensor
            )

        if not _same([each[kept] for each in outputs(replace)], [each[kept] for each in whole]):
            return False
    return True


def _same(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    for this, that in zip(these, those, strict=True):
        tolerance = min(100 * torch.finfo(that.dtype).eps, 0.02)
        scale = float(that.abs().nan_to_num(0, 0).max()) if that.numel() else 0
        if this.shape != that.shape or not torch.allclose(
            this, that, 0, tolerance * scale, equal_nan=True
        ):
            return False
    return True
