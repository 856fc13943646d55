"""The generated autograd.Function: it returns the exact outputs, and pulls gradients through a link."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gradswap._protocol.call import Pull, changed_in_place, unchanged
from gradswap._runtime import internals

MAX_CLASSES = 1024


@lru_cache(maxsize=MAX_CLASSES)
def generated(name: str, signature: str, inputs: int, outputs: int) -> Callable[..., Any]:
    """The `apply` of the class for one signature. All that differs between calls is in the job."""

    def forward(
        ctx: Any, job: tuple[Pull, Sequence[Tensor], Callable[..., Any], Any], *_: Tensor
    ) -> Any:
        ctx.pull, saved, make_outputs, arguments = job
        if saved:
            ctx.save_for_backward(*saved)
        if outputs > 1:
            ctx.set_materialize_grads(False)
        return make_outputs(*arguments)

    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.pull is unchanged:
            return None, upstream[0]
        try:
            saved = ctx.saved_tensors
        except RuntimeError as error:
            if "inplace" in str(error):
                raise changed_in_place(name) from error
            raise
        wanted = (True,) if inputs == 1 else requested(ctx)
        if True not in wanted:
            return (None,) * (1 + inputs)
        return None, *ctx.pull(saved, upstream, wanted)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return internals.lean_apply(type(re.sub(r"\W", "", name), (torch.autograd.Function,), members))


def requested(ctx: Any) -> tuple[bool, ...]:
    """For each tensor input, whether this backward pass asks for its gradient."""
    return tuple(
        [node is not None and internals.is_requested(node) for node, _ in ctx.next_functions]
    )
