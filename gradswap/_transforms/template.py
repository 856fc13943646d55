"""A call without its tensors, for work that a transform or a compiled graph runs later."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradswap._arguments.plan import Plan
from gradswap._backward.jobs import Job
from gradswap._errors import GradSwapError
from gradswap._protocol.exact import Exact
from gradswap._runtime import internals


class Array:
    """An array argument that Dynamo handed over as a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Attribute(NamedTuple):
    """An attribute that opaque code reads, with the value that the compiled code has for it."""

    owner: Callable[[], Any]
    name: str
    value: Any


class Site(Job):
    """A job made from one call. A compiled graph outlives the call, so objects are held weakly."""

    def __init__(
        self, exact: Exact, plan: Plan, items: Sequence[Any], tensors: list[Tensor]
    ) -> None:
        self.owner, self.plan, self.title = weakref.ref(exact), plan, f"`{exact.name}`"
        self.positions: dict[int, int] = {}
        self.examples: dict[int, Any] = {}
        self._readers: list[Callable[..., Any]] = []
        self.attributes = [
            each._replace(value=None) for each in items if isinstance(each, Attribute)
        ]
        for index, item in enumerate(items):
            item = item.value if isinstance(item, Attribute) else item
            tensor: Any = item
            reader: Callable[[Tensor], Any] = Tensor.detach
            if isinstance(item, torch.SymInt | torch.SymFloat):
                self.examples[len(tensors)] = internals.example_value(item)
                dtype = torch.int64 if isinstance(item, torch.SymInt) else torch.float64
                tensor, reader = torch.ones((), dtype=dtype, device="cpu") * tensor, Tensor.item
            elif isinstance(item, Array):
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
        broadcasts = exact.batching == "elementwise" and any(
            isinstance(each, np.ndarray) for each in items
        )
        self.batching = None if broadcasts else exact.batching

    def fill(self, tensors: Sequence[Tensor], real: bool = True) -> list[Any]:
        items = [
            reader(tensors[self.positions[index]]) if index in self.positions else reader()
            for index, reader in enumerate(self._readers)
        ]
        count = len(items) - len(self.attributes)
        for (owner, name, _), traced in zip(self.attributes, items[count:], strict=True):
            # A compiled graph applies its assignments only when it has finished.
            if real and not _same(getattr(owner(), name), traced):
                raise GradSwapError(
                    f"{self.title}: `self.{name}` is changed inside the compiled code, where this "
                    "function would still see its old value. Pass it as an argument."
                )
        return items[:count]


def _same(actual: Any, traced: Any) -> bool:
    if not (isinstance(actual, Tensor) and isinstance(traced, Tensor)):
        return (
            not isinstance(actual, Tensor)
            and not isinstance(traced, Tensor)
            and (actual == traced or (math.isnan(actual) and math.isnan(traced)))
        )
    return actual.is_set_to(traced) or (
        (actual.shape, actual.dtype) == (traced.shape, traced.dtype)
        and torch.allclose(actual, traced, 0, 0, True)
    )


def held(value: Any) -> Callable[[], Any]:
    """A weak reference where the value allows one, and is not remade on each access."""
    if type(value).__weakrefoffset__ and not callable(getattr(value, "__func__", None)):
        return weakref.ref(value)
    return lambda: value
