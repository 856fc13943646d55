"""The exact function, with what its decorators declare about it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from gradswap._arguments.arrays import is_numpy_callable, suggest_numpy, to_array
from gradswap._arguments.outputs import has_tensor
from gradswap._arguments.parameters import KEYWORD_ONLY, POSITIONAL, call_with, read_signature
from gradswap._arguments.plan import Plan, Spec, values_from
from gradswap._errors import GradSwapError
from gradswap._names import name_of
from gradswap._state.reach import Reach

Batching = str | dict[str, str] | None


class Exact:
    spec: Spec  # it describes the rules too, so the swap sets it

    def __init__(
        self,
        function: Any,
        method: bool,
        numpy: bool | None,
        batching: Batching,
        executor: Executor | None,
    ) -> None:
        self.function, self.method = function, method
        self.options: dict[str, Any] = {"numpy": numpy, "batching": batching, "executor": executor}
        self.instance = getattr(function, "__self__", function)  # what a rule may ask for as `self`
        self.name = name_of(function)
        self.parameters, self.defaults = read_signature(function)
        # A default that holds a tensor is an argument like any other: its name, position and value.
        self.tensor_defaults = [
            (name, index if kind == POSITIONAL else None, default)
            for index, ((name, kind, _), default) in enumerate(
                zip(self.parameters or (), self.defaults, strict=True)
            )
            if kind in (POSITIONAL, KEYWORD_ONLY) and has_tensor(default)
        ]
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

    def bind(self, function: Any, plan: Plan, values: Sequence[Any]) -> Callable[[], Any]:
        """A call to make later, which a worker can run without gradswap."""
        if not plan.signature[0]:
            return partial(function, *values)
        return call_with(partial, plan.selection, values, function)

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
