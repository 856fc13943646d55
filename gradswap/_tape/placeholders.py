"""Tensors with no values, which hand each use to the recording that they belong to."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradswap._arguments.tree import leaves_of
from gradswap._runtime import internals
from gradswap._runtime.internals import count_function_modes


class Unseen(BaseException):
    """A placeholder reached code that no tape can follow, such as a hand-written Function."""


class Placeholder(Tensor):
    recording: Any
    slot: int

    def __new__(cls, recording: Any, slot: int) -> "Placeholder":
        placeholder = internals.hollow_tensor(cls)
        placeholder.recording, placeholder.slot = recording, slot
        return placeholder

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args and type(args[0]) is Placeholder else _first((args, kwargs))
        return first.recording.note(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise _first((args, kwargs)).recording.lost()

    def __getattr__(self, name: str) -> Any:
        return self.recording.attribute(self.slot, name)

    def become(self, value: Tensor) -> None:
        """Change places with the value, for all who hold either object."""
        torch.utils.swap_tensors(self, value)


def _first(arguments: Any) -> Placeholder:
    return next(each for each in leaves_of(arguments) if type(each) is Placeholder)


def _shortcut(method: Callable[..., Any]) -> Callable[..., Any]:
    def noted(*args: Any, **kwargs: Any) -> Any:
        # It may have become real while the other arguments were worked out.
        if count_function_modes() or type(args[0]) is not Placeholder:
            return method(*args, **kwargs)
        return args[0].recording.note(method, args, kwargs)

    return noted


# The commonest methods skip torch's dispatch, which costs as much as noting them does.
for _name in """__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __neg__
    __pow__ abs atan clamp detach exp round sigmoid tanh to""".split():
    setattr(Placeholder, _name, _shortcut(getattr(Tensor, _name)))


def references(placeholders: list[Any]) -> int:
    """How often they are held, besides by this list and the one that it is a slice of."""
    return sum(map(sys.getrefcount, placeholders)) - _UNHELD * len(placeholders)


_lone = [object()]
_UNHELD = sum(map(sys.getrefcount, _lone[:]))
