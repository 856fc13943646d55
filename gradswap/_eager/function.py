"""The generated autograd.Function: it returns the exact outputs, and runs a rule's backward."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gradswap._errors import GradSwapError
from gradswap._protocol.flat_call import Backward, Gradients
from gradswap._runtime import internals

MAX_CLASSES = 1024

# What makes a node of the graph: its inputs, the tensors to save, and a backward that holds neither.
Node = tuple[Sequence[Tensor], Sequence[Tensor], Backward]


def unchanged(saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]) -> Gradients:
    """The backward of one output to one input."""
    return upstream


@lru_cache(maxsize=MAX_CLASSES)
def generated(name: str, signature: str, inputs: int, outputs: int) -> Callable[..., Any]:
    """The `apply` of the class for one signature. All that differs between calls is an argument."""

    def forward(
        ctx: Any, given: tuple[Backward, Sequence[Tensor], list[Tensor]], *_: Tensor
    ) -> Any:
        ctx.run, saved, results = given
        if saved:
            ctx.save_for_backward(*saved)
        if outputs == 1:
            return results[0]
        ctx.set_materialize_grads(False)
        return tuple(results)

    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.run is unchanged:
            return None, upstream[0]
        try:
            saved = ctx.saved_tensors
        except RuntimeError as error:
            if "inplace" in str(error):
                raise changed_in_place(name) from error
            raise
        wanted = (True,) if inputs == 1 else internals.requested(ctx)
        if True not in wanted:
            return (None,) * (1 + inputs)
        return None, *ctx.run(saved, upstream, wanted)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return internals.lean_apply(type(re.sub(r"\W", "", name), (torch.autograd.Function,), members))


def merge(nodes: list[Node | None]) -> Node | None:
    present = list(filter(None, nodes))
    if len(present) < 2:
        return present[0] if present else None
    parts, inputs, saved = [], list[Tensor](), list[Tensor]()
    for more_inputs, more_saved, part in present:
        asked = slice(len(inputs), len(inputs) + len(more_inputs))
        parts.append((part, asked, slice(len(saved), len(saved) + len(more_saved))))
        inputs += more_inputs
        saved += more_saved

    def backward(saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]) -> Gradients:
        gradients: list[Tensor | None] = [None] * len(wanted)
        for part, asked, kept in parts:
            if any(wanted[asked]):
                gradients[asked] = part(saved[kept], upstream, wanted[asked])
        return gradients

    return inputs, saved, backward


def watching(inner: Backward, saved: Sequence[Tensor], name: str) -> Backward:
    """Restore the check for in-place changes, which saved-tensor hooks switch off."""
    witnesses = [internals.version_witness(tensor) for tensor in saved]
    everything = range(len(witnesses))
    before = internals.versions(witnesses, everything)

    def backward(saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]) -> Gradients:
        if before != internals.versions(witnesses, everything):
            raise changed_in_place(name)
        return inner(saved, upstream, wanted)

    return backward


def changed_in_place(name: str) -> GradSwapError:
    return GradSwapError(
        f"An input of `{name}` was changed in place after the call, and backward needs its old "
        "value. Change it out of place (`v = v - spike(v)`), pass a clone, or give an "
        "approximation defer=False, which keeps its own copy."
    )
