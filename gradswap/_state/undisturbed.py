"""A trial run of the user's code that leaves no trace."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from gradswap._arguments.tree import leaves_of, map_leaves
from gradswap._errors import GradSwapError
from gradswap._state.reach import Reach
from gradswap._state.streams import Streams


class Buffers:
    """The buffers of every module within reach, as they are now."""

    def __init__(self, reach: Reach) -> None:
        self.kept: dict[tuple[nn.Module, str], tuple[Tensor, Tensor]] = {}
        self.add(reach)

    def add(self, reach: Reach) -> None:
        for _, root in reach.modules().values():
            for module in root.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    self.kept.setdefault((module, name), (buffer, buffer.detach().clone()))

    def restore(self) -> None:
        for (module, name), (buffer, value) in self.kept.items():
            buffer.data = buffer.data.copy_(value) if buffer.shape == value.shape else value.clone()
            setattr(module, name, buffer)


@contextmanager
def undisturbed(function: Any, arguments: Any) -> Iterator[Any]:
    """Gives copies of the arguments' tensors, and afterwards puts back modules' state and random states."""
    reach = Reach(function, [("an argument", each) for each in leaves_of(arguments)])
    modules = [each for _, root in reach.modules().values() for each in root.modules()]
    if any(
        isinstance(each, LazyModuleMixin) and each.has_uninitialized_params() for each in modules
    ):
        raise GradSwapError(
            "A trial run would initialize a lazy module. Call the model once first."
        )
    buffers, streams = Buffers(reach), Streams(reach)
    # A neuron's voltage or a cache is a plain attribute, or an item of one.
    tables: list[Any] = [vars(each) for each in modules]
    tables += [
        each
        for table in tables
        for each in table.values()
        if type(each) in (dict, list, OrderedDict)
    ]
    contents = [dict(each) if isinstance(each, dict) else list(each) for each in tables]
    try:
        yield map_leaves(lambda each: each.clone() if isinstance(each, Tensor) else each, arguments)
    finally:
        streams.rewind()
        for table, was in zip(tables, contents, strict=True):
            table.clear()
            (table.update if isinstance(table, dict) else table.extend)(was)
        buffers.restore()
