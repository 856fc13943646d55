"""A trial run of the user's code that leaves no trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from gradswap._arguments.tree import leaves_of, map_leaves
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
    """Gives copies of the arguments' tensors, and afterwards puts back buffers and random states."""
    reach = Reach(function, [("an argument", each) for each in leaves_of(arguments)])
    buffers, streams = Buffers(reach), Streams(reach)
    try:
        yield map_leaves(lambda each: each.clone() if isinstance(each, Tensor) else each, arguments)
    finally:
        streams.rewind()
        buffers.restore()
