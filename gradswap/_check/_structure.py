"""What the decorated calls are made of: their routes, their `batching`, and who reads which parameter."""

import itertools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from gradswap._arguments.outputs import convert
from gradswap._arguments.plan import Share
from gradswap._backward.residuals import BackwardRule
from gradswap._protocol.call import Call, Rule
from gradswap._rules.approximation import Approximation
from gradswap._state.reach import Reach

from ._subject import ReadWatch, Subject


def examine_structure(subject: Subject) -> tuple[list[str], list[str], dict[str, tuple[bool, str]]]:
    """The routes, the problems, and by target's name a remark with whether it is harmless."""
    routes, problems, notes = [], [], {}
    for swap, call in {swap: call for swap, call in reversed(subject.calls)}.items():
        shares = [share for share in call.plan.shares if share.rule >= 0]
        routes += [
            f"{share.title}: {_route(swap.rules[share.rule], call, share)}" for share in shares
        ]
        if call.plan.own is not None:
            routes.append(f"`{call.exact.name}` with its own gradient: recorded")
        if call.exact.batching and call.plan.batched and not _batching_holds(subject, call):
            problems.append(
                f"batching={call.exact.batching!r} is not true of `{call.exact.name}`: one part of "
                "the input changes another part of the result. Leave it out."
            )

        by_exact = _reads(call, lambda call=call: call.exact.call(call.plan, call.leaves))  # type: ignore[misc]
        sides = [("the function's own gradient", by_exact)] * (call.plan.own is not None)
        for share in shares:
            if isinstance(rule := swap.rules[share.rule], Approximation):
                sides.append((f"`{rule.name}`", _reads(call, lambda: rule.evaluate(call, share))))  # noqa: B023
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


def _route(rule: Rule, call: Call, share: Share) -> str:
    if not isinstance(rule, Approximation):
        return "deferred: " + (
            "the rule runs in backward" if isinstance(rule, BackwardRule) else "nothing is saved"
        )
    reason = rule.why_recorded(share.mutable)
    arguments = [(call.plan.paths[leaf], call.leaves[leaf]) for leaf in share.others]
    for owner, _, attribute in Reach(rule.function, arguments).read_attributes():
        reason = reason.replace(f"`{owner}`", f"`{owner}.{attribute}`")
    if not reason:
        return "deferred: the approximation is self-contained"
    return "deferred: defer=True" if rule.defer else f"recorded: {reason}"


def _reads(call: Call, run: Callable[[], Any]) -> set[int]:
    with ReadWatch() as watch, torch.no_grad():
        run()
    return set(watch.read) - {id(leaf) for leaf in call.leaves}


def _batching_holds(subject: Subject, call: Call) -> bool:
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
