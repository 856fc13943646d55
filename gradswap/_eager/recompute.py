"""The backward pass of a stand-in that did not run at the call: run it now, and differentiate it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradswap._arguments.outputs import cast_like, line_up
from gradswap._arguments.plan import RulePlan
from gradswap._errors import GradSwapError
from gradswap._protocol.call import BaseCall
from gradswap._protocol.flat_call import FlatCall, Gradients
from gradswap._protocol.layer import Layer
from gradswap._runtime import internals
from gradswap._runtime.context import Context


class Recompute:
    """Its saved tensors are those that the rule reads, and then any further inputs."""

    def __init__(self, call: FlatCall, layer: Layer, part: RulePlan, context: Context) -> None:
        self.rule, self.function, self.part = layer.rule, layer.function, part
        self.exact, self.plan, self.layout, self.context = (
            call.exact,
            call.plan,
            call.layout,
            context,
        )
        self.constants: list[Any] = [None] * len(call.leaves)
        for leaf in part.others:
            self.constants[leaf] = call.leaves[leaf]
        self.reads_output = layer.spec.reads_output
        self.skeleton = [Tensor if isinstance(each, Tensor) else each for each in call.results]

    def recompute(
        self, saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        create_graph = torch.is_grad_enabled()
        connected = create_graph or internals.functorch_active()  # which forbids new leaves
        try:
            aliases, roots, seeds = self.context.run(
                self._graph, saved, upstream, wanted, connected
            )
        finally:
            internals.set_grad_enabled(create_graph)
        targets = [alias for alias, asked in zip(aliases, wanted, strict=True) if asked]
        found = iter(internals.differentiate(roots, seeds, targets, create_graph) if roots else ())
        gradients = [next(found, None) if asked else None for asked in wanted]
        for index in range(len(self.part.served)):
            if wanted[index] and gradients[index] is None:
                gradients[index] = torch.zeros_like(aliases[index])
        return gradients

    def _graph(
        self, saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool], connected: bool
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Aliases of the inputs, the stand-in's outputs on them, and their upstream gradients."""
        internals.set_grad_enabled(True)
        part, leaves, tensors = self.part, self.constants.copy(), iter(saved)
        for leaf, tensor in zip(part.tensors, tensors, strict=False):
            leaves[leaf] = tensor.detach() if leaf in part.unserved and not connected else tensor
        results = self.skeleton
        if self.reads_output:
            results = [next(tensors).detach() if each is Tensor else each for each in results]
        # Aliases keep two uses of one tensor apart, and its hooks from firing twice.
        aliases = [
            tensor.view_as(tensor) if connected else tensor.detach().requires_grad_(asked)
            for tensor, asked in zip(
                [*[leaves[at] for at in part.served], *tensors], wanted, strict=True
            )
        ]
        for leaf, alias in zip(part.served, aliases, strict=False):
            leaves[leaf] = alias
        flat = FlatCall(self.exact, self.plan, leaves).finish(results, self.layout)
        result = self.evaluate(flat, aliases)
        shapes = [None if each is None else each.shape for each in upstream]
        roots, seeds = [], []
        for root, seed in zip(
            line_up(result, self.layout, shapes, part.title), upstream, strict=True
        ):
            if root is None and seed is not None:
                raise GradSwapError(
                    f"{part.title}: the approximation gives None for an output on some calls only. "
                    "Pass defer=False."
                )
            if root is not None and seed is not None and root.requires_grad:
                roots.append(cast_like(root, seed))
                seeds.append(seed)
        return aliases, roots, seeds

    def evaluate(self, call: FlatCall, aliases: list[Tensor]) -> Any:
        return self.rule.stand_in(BaseCall(call, self.part, self.function))
