"""The generated autograd.Function: it returns the exact outputs, and pulls gradients through a link."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from . import _torch
from ._call import Link, changed_in_place

MAX_CLASSES = 1024


@lru_cache(maxsize=MAX_CLASSES)
def generated(name: str, signature: str, inputs: int, outputs: int) -> Callable[..., Any]:
    """The `apply` of the class for one signature. All that differs between calls is in the link."""

    def forward(ctx: Any, payload: tuple[Link, Sequence[Tensor]], *_: Tensor) -> Any:
        (_, saved, ctx.pull), values = payload
        if saved:
            ctx.save_for_backward(*saved)
        if outputs == 1:
            return values[0]
        ctx.set_materialize_grads(False)
        return tuple(values)

    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        try:
            saved = ctx.saved_tensors
        except RuntimeError as error:
            if "inplace" in str(error):
                raise changed_in_place(name) from error
            raise
        wanted = (True,) if inputs == 1 else requested(ctx)
        return None, *ctx.pull(saved, upstream, wanted)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return _torch.lean_apply(type(re.sub(r"\W", "", name), (torch.autograd.Function,), members))


def requested(ctx: Any) -> tuple[bool, ...]:
    """For each tensor input, whether this backward pass asks for its gradient."""
    return tuple([node is not None and _torch.is_requested(node) for node, _ in ctx.next_functions])
