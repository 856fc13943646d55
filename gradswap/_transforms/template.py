"""A call without its tensors, for work that a transform or a compiled graph runs later."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradswap._backward.jobs import Job
from gradswap._protocol.flat_call import FlatCall
from gradswap._runtime import internals


class TracedArray(NamedTuple):
    """An array argument that Dynamo handed over as a tensor."""

    tensor: Tensor


class Template(Job):
    """A job made from one call. A compiled graph outlives the call, so objects are held weakly.

    Its tensors, which it appends to `tensors`, are the call's own and its traced numbers and arrays.
    """

    def __init__(self, call: FlatCall, tensors: list[Tensor]) -> None:
        exact, plan = call.exact, call.plan
        self.lifetime, self.plan, self.title = weakref.ref(exact), plan, f"`{exact.name}`"
        self.layout = getattr(call, "layout", None)
        self.positions: dict[int, int] = {}  # of each leaf, and then each result, among the tensors
        self.examples: dict[int, Any] = {}  # by position, the values that traced numbers had
        self._readers: list[Callable[..., Any]] = []
        for index, item in enumerate([*call.leaves, *getattr(call, "results", ())]):
            tensor: Any = item
            reader: Callable[[Tensor], Any] = Tensor.detach
            if isinstance(item, torch.SymInt | torch.SymFloat):
                self.examples[len(tensors)] = internals.example_value(item)
                dtype = torch.int64 if isinstance(item, torch.SymInt) else torch.float64
                tensor, reader = torch.ones((), dtype=dtype, device="cpu") * tensor, Tensor.item
            elif isinstance(item, TracedArray):
                tensor, reader = item.tensor, lambda tensor: tensor.numpy().copy()
            elif not isinstance(item, Tensor):
                self._readers.append(held(item))
                continue
            self.positions[index] = len(tensors)
            self._readers.append(reader)
            tensors.append(tensor)
        rows = {self.positions[leaf] for leaf in plan.batched}
        self.batched = [position in rows for position in range(len(tensors))]
        # An array would broadcast against the axis that vmap adds.
        arrays = any(isinstance(each, np.ndarray) for each in call.leaves)
        self.batching = None if arrays and exact.batching == "elementwise" else exact.batching

    def fill(self, tensors: Sequence[Tensor]) -> FlatCall:
        items = [
            reader(tensors[self.positions[index]]) if index in self.positions else reader()
            for index, reader in enumerate(self._readers)
        ]
        count = len(self.plan.paths)
        call = FlatCall(self.lifetime(), self.plan, items[:count])  # type: ignore[arg-type]
        return call.finish(items[count:], self.layout) if self.layout else call


def held(value: Any) -> Callable[[], Any]:
    """A weak reference where the value allows one, and is not remade on each access."""
    if type(value).__weakrefoffset__ and not callable(getattr(value, "__func__", None)):
        return weakref.ref(value)
    return lambda: value
