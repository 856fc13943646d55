"""A call as the routes see it: flat lists of leaves, laid out by a plan."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gradswap._arguments.outputs import Layout
from gradswap._arguments.plan import Plan
from gradswap._arguments.tree import frozen
from gradswap._protocol.exact import Exact
from gradswap._runtime import internals
from gradswap._state.reach import Reach
from gradswap._state.reads import ReadWatch
from gradswap._state.streams import Streams

Gradients = Sequence[Tensor | None]

# (saved tensors, upstream gradients, which inputs this pass asks for) -> the inputs' gradients
Backward = Callable[[Sequence[Tensor], Gradients, Sequence[bool]], Gradients]


class FlatCall:
    """The leaves of a call's arguments and, once the exact function has run, of its result."""

    __slots__ = ("draws", "exact", "layout", "leaves", "outputs", "plan", "results", "watch")

    results: list[Any]
    layout: Layout
    outputs: list[Tensor]  # the floating results

    def __init__(self, exact: Exact, plan: Plan, leaves: Sequence[Any]) -> None:
        self.exact, self.plan, self.leaves = exact, plan, leaves
        self.draws: Any = (
            None  # the generators that the call drew from, with their states before it
        )
        self.watch: ReadWatch | None = None

    def run_exact(self, leaves: Sequence[Any], values: Sequence[Any] | None) -> Any:
        """Call the function, and note what it draws and reads where a rule may need that."""
        exact, plan = self.exact, self.plan
        is_real = plan.reruns and not (
            internals.faking() or internals.recording_graph() or internals.jit_tracing()
        )
        streams = Streams(Reach(exact.function, self.objects())) if is_real else None
        if plan.zeros_if_constant or not exact.may_read_tensors(plan, leaves):
            result = exact.call(plan, leaves, values)
        else:
            with ReadWatch(leaves) as self.watch:
                result = exact.call(plan, leaves, values)
        if streams is not None:
            self.draws = streams.moved()
        return result

    def parameters_read(self) -> list[Tensor]:
        """Those that the exact function read besides its arguments."""
        if self.watch is not None and self.exact.is_compiled:  # which no watch can look into
            return [
                each
                for each in Reach(self.exact.function).tensors().values()
                if each.requires_grad and each.is_leaf
            ]
        return self.watch.parameters() if self.watch else []

    def objects(self) -> list[tuple[str, Any]]:
        """The leaves that are neither tensors nor arrays, by path."""
        named = zip(self.plan.paths, self.leaves, strict=True)
        return [(path, leaf) for path, leaf in named if not isinstance(leaf, Tensor | np.ndarray)]

    def finish(self, results: list[Any], layout: Layout) -> "FlatCall":
        self.results, self.layout = results, layout
        self.outputs = [results[at] for at in layout.floating] if layout.tree else results
        return self

    def freeze(self) -> None:
        """Copy the arrays and containers among the arguments, which may change before backward."""
        skipped = self.exact.method
        self.leaves = [*self.leaves[:skipped], *map(frozen, self.leaves[skipped:])]
