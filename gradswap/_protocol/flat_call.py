"""A call as the routes see it: flat lists of leaves, laid out by a plan."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradswap._arguments.outputs import Layout
from gradswap._arguments.plan import Plan
from gradswap._arguments.tree import frozen
from gradswap._protocol.exact import Exact

Gradients = Sequence[Tensor | None]

# (saved tensors, upstream gradients, which inputs this pass asks for) -> the inputs' gradients
Backward = Callable[[Sequence[Tensor], Gradients, Sequence[bool]], Gradients]


class FlatCall:
    """The leaves of a call's arguments and, once the exact function has run, of its result."""

    __slots__ = ("exact", "layout", "leaves", "outputs", "plan", "results")

    results: list[Any]
    layout: Layout
    outputs: list[Tensor]  # the floating results

    def __init__(self, exact: Exact, plan: Plan, leaves: Sequence[Any]) -> None:
        self.exact, self.plan, self.leaves = exact, plan, leaves

    def finish(self, results: list[Any], layout: Layout) -> "FlatCall":
        self.results, self.layout = results, layout
        self.outputs = [results[at] for at in layout.floating] if layout.tree else results
        return self

    def freeze(self) -> None:
        """Copy the arrays and containers among the arguments, which may change before backward."""
        skipped = self.exact.method
        self.leaves = [*self.leaves[:skipped], *map(frozen, self.leaves[skipped:])]
