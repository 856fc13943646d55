"""The generated autograd.Function: it returns the exact outputs, and runs a rule's backward."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from gradswap._errors import GradSwapError
from gradswap._protocol.flat_call import Backward, Gradients
from gradswap._runtime import internals
from gradswap._runtime.internals import functorch_active, keeps_graph, saved_tensor_hooks
from gradswap._runtime.witness import SMALL, agrees, witness_of

MAX_CLASSES = 1024

# What makes a node of the graph: its inputs, the tensors to save, and a backward that holds neither.
Node = tuple[Sequence[Tensor], Sequence[Tensor], Backward]


class Copies(list[Tensor]):
    """Saved tensors that no one else can write into."""


class CheapCopies(Copies):
    """So small that all gradients take less time than finding out which are asked for."""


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
            if type(saved) is CheapCopies:
                ctx.is_cheap = True
            elif type(saved) is not Copies:
                ctx.witnesses = witnesses = []
                for tensor in saved:
                    witnesses.append(
                        tensor.clone() if tensor.numel() <= SMALL else witness_of(tensor)
                    )
                if saved_tensor_hooks(True):
                    ctx.run = _watching(ctx.run, saved, name)
        if outputs == 1:
            return results[0]
        ctx.set_materialize_grads(False)
        return tuple(results)

    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if (run := ctx.run) is unchanged:
            return None, upstream[0]
        if is_dynamo_compiling():  # compiled autograd, which must not trace a rule
            return torch.compiler.disable(backward)(ctx, *upstream)
        try:
            saved = ctx.saved_tensors
        except RuntimeError as error:
            if "inplace" in str(error):
                raise GradSwapError(changed) from error
            raise
        wanted = everything if inputs == 1 or ctx.is_cheap else internals.requested(ctx)
        if True not in wanted:
            return (None,) * (1 + inputs)
        if witnesses := ctx.witnesses:
            # Whole copies serve in the tensors' place, unless the pass needs their graph.
            replaces = not (is_grad_enabled() or functorch_active())
            ctx.witnesses = witnesses.copy() if keeps_graph() else None
            for at, tensor in enumerate(saved):
                if not replaces or tensor.numel() > SMALL:
                    if not agrees(tensor, witnesses[at], changed):
                        raise GradSwapError(changed)
                    witnesses[at] = tensor
            saved = witnesses
        return None, *run(saved, upstream, wanted)

    changed, everything = _changed_in_place(name), (True,) * inputs
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(re.sub(r"\W", "", name), (torch.autograd.Function,), members)
    return internals.lean_apply(function, is_cheap=False, witnesses=None)


def merge(nodes: Sequence[Node]) -> Node:
    if len(nodes) == 1:
        return nodes[0]
    parts, saved = [], CheapCopies()
    inputs: list[Tensor] = []
    kind: Any = CheapCopies
    for more_inputs, more_saved, part in nodes:
        asked = slice(len(inputs), len(inputs) + len(more_inputs))
        parts.append((part, asked, slice(len(saved), len(saved) + len(more_saved))))
        inputs += more_inputs
        saved += more_saved
        if part is not unchanged and not issubclass(type(more_saved), kind):
            kind = Copies if type(more_saved) is Copies else list
    return inputs, saved if kind is CheapCopies else kind(saved), partial(_merged, parts)


def _merged(
    parts: list[tuple[Backward, slice, slice]],
    saved: Sequence[Tensor],
    upstream: Gradients,
    wanted: Sequence[bool],
) -> Gradients:
    gradients: list[Tensor | None] = [None] * len(wanted)
    for part, asked, kept in parts:
        if True in wanted[asked]:
            gradients[asked] = part(saved[kept], upstream, wanted[asked])
    return gradients


def _watching(inner: Backward, saved: Sequence[Tensor], name: str) -> Backward:
    """Restore the check of versions, which saved-tensor hooks switch off."""
    counters = [internals.version_witness(tensor) for tensor in saved]
    everything = range(len(counters))
    before = internals.versions(counters, everything)

    def backward(saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]) -> Gradients:
        if before != internals.versions(counters, everything):
            raise GradSwapError(_changed_in_place(name))
        return inner(saved, upstream, wanted)

    return backward


def _changed_in_place(name: str) -> str:
    return (
        f"An input of `{name}` was changed in place after the call, and backward needs its old "
        "value. Change it out of place (`v = v - spike(v)`), pass a clone, or give an "
        "approximation defer=False, which keeps its own copy."
    )
