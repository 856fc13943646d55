"""The exact function, with what its decorators declare about it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from gradswap._arguments.arrays import is_numpy_callable, suggest_numpy, to_array
from gradswap._arguments.parameters import call_with, read_signature
from gradswap._arguments.plan import Plan, Sealed, values_from
from gradswap._errors import GradSwapError, name_of
from gradswap._state.reach import Reach

Batching = str | dict[str, str] | None


class Exact:
    sealed: Sealed  # its spec, with the rules; set by the swap

    def __init__(
        self, function: Any, numpy: bool | None, batching: Batching, executor: Executor | None
    ) -> None:
        self.function = function
        self.owner = getattr(
            function, "__self__", function
        )  # the object whose attributes it may read
        self.name = name_of(function)
        self.parameters, self.defaults = read_signature(function)
        self.is_numpys = is_numpy_callable(function)
        self.numpy = self.is_numpys if numpy is None else numpy
        self.executor = executor

        if batching is None and isinstance(function, np.ufunc) and function.signature is None:
            batching = "elementwise"
        modes = set(batching.values()) if isinstance(batching, dict) else {str(batching)}
        if batching is not None and modes not in ({"elementwise"}, {"rows"}):
            raise GradSwapError(
                f"batching={batching!r} is not known. Use 'elementwise', 'rows', or a dict that "
                "gives one of them to some arguments, such as {'data': 'rows'}."
            )
        self.batching = None if batching is None else modes.pop()
        self.batched = tuple(batching) if isinstance(batching, dict) else None

        # Code that calls `.numpy()` can write into a tensor unseen, and Dynamo would imitate it.
        self.converts = not self.numpy and Reach(function).converts()

    def hand_over(self, plan: Plan, leaves: Sequence[Any]) -> Sequence[Any]:
        """The leaves as the function takes them: private copies, if it works on arrays."""
        if not (self.numpy or self.converts):
            return leaves
        handed = list(leaves)
        for leaf in plan.tensors:
            tensor: Tensor = leaves[leaf]
            handed[leaf] = (
                to_array(tensor, plan.paths[leaf], f"`{self.name}`")
                if self.numpy
                else tensor.clone()
            )
        return handed

    def bind(self, function: Any, plan: Plan, handed: Sequence[Any]) -> Callable[[], Any]:
        """A call to make later, which a worker can run without gradswap."""
        return call_with(partial, plan.selection, values_from(plan, handed), function)

    def call(self, plan: Plan, leaves: Sequence[Any], values: Sequence[Any] | None = None) -> Any:
        """`values` are the arguments that the leaves came from, to pass on untouched where possible."""
        if values is None or self.numpy or self.converts:
            values = values_from(plan, self.hand_over(plan, leaves))
        try:
            if plan.signature[0]:
                return call_with(self.function, plan.selection, values)
            return self.function(*values)
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            if not self.numpy:
                suggest_numpy(error, self.name)
            raise
