"""The backward pass of a deferred stand-in: play its tape and differentiate it, until that is derived."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from gradswap._arguments.outputs import Layout, cast_like, check_shape
from gradswap._derive.cache import Derived
from gradswap._protocol.flat_call import Gradients
from gradswap._runtime import internals
from gradswap._runtime.context import Context
from gradswap._runtime.internals import backward_is_watched
from gradswap._tape.steps import Tape


class Replay:
    """The saved tensors are the tape's inputs, and `variables` index those that get a gradient."""

    def __init__(
        self,
        tape: Tape,
        context: Context,
        served: list[int],
        read: list[int],
        layout: Layout,
        title: str,
        fuse: bool | None,
    ) -> None:
        self.tape, self.context, self.layout, self.title = tape, context, layout, title
        self.served, self.variables = served, [*served, *read]
        self.derived = Derived(self.recompute, tape.numbers, tape.elastic, fuse)
        self.has_served_all = False

    def backward(
        self,
        numbers: list[Any],
        saved: Sequence[Tensor],
        upstream: Gradients,
        wanted: Sequence[bool],
    ) -> Gradients:
        if is_grad_enabled() or backward_is_watched():
            return self.recompute(numbers, saved, upstream, wanted)
        return self.derived.run(numbers, saved, upstream, wanted)

    def recompute(
        self,
        numbers: list[Any],
        saved: Sequence[Tensor],
        upstream: Gradients,
        wanted: Sequence[bool],
    ) -> Gradients:
        create_graph = is_grad_enabled()
        connected = create_graph or internals.functorch_active()  # which forbids new leaves
        try:
            aliases, roots, seeds = self.context.run(
                self._graph, numbers, saved, upstream, wanted, connected
            )
        finally:
            internals.set_grad_enabled(create_graph)
        targets = [alias for alias, asked in zip(aliases, wanted, strict=True) if asked]
        found = iter(internals.differentiate(roots, seeds, targets, create_graph) if roots else ())
        gradients = [next(found, None) if asked else None for asked in wanted]
        for index in range(len(self.served)):
            if wanted[index] and gradients[index] is None:
                gradients[index] = torch.zeros_like(aliases[index])
        self.has_served_all |= all(wanted)
        return gradients

    def _graph(
        self,
        numbers: list[Any],
        saved: Sequence[Tensor],
        upstream: Gradients,
        wanted: Sequence[bool],
        connected: bool,
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Aliases of the variables, the stand-in's outputs on them, and their upstream gradients."""
        internals.set_grad_enabled(True)
        inputs = list(saved) if connected else [each.detach() for each in saved]
        # Aliases keep two uses of one tensor apart, and its hooks from firing twice.
        for at, asked in zip(self.variables, wanted, strict=True):
            inputs[at] = (
                inputs[at].view_as(inputs[at]) if connected else inputs[at].requires_grad_(asked)
            )
        roots, seeds = [], []
        for index, root in enumerate(self.tape.play(inputs, numbers)):
            if (seed := upstream[index]) is not None:
                check_shape(root, seed.shape, self.layout, index, self.title)
                if root.requires_grad:
                    roots.append(cast_like(root, seed))
                    seeds.append(seed)
        return [inputs[at] for at in self.variables], roots, seeds
