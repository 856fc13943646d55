"""What a decorated function looks like from outside, to Python and to Dynamo.

Dynamo skips a stock wrapt wrapper and calls the raw function, and fails on any proxy with
`__get__`. So a method is a plain function, and everything else a proxy that admits to being one.
"""

import copy
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import wrapt

from gradswap._decoration.swap import Swap
from gradswap._names import public
from gradswap._protocol.exact import Exact
from gradswap._runtime import internals
from gradswap._state.code import cells
from gradswap._state.portable import found_by_name


def _entry(swap: Swap) -> Callable[..., Any]:
    def swapped(*args: Any, **kwargs: Any) -> Any:
        return swap.call(args, kwargs)

    # Dynamo counts recompilations per code object, and gives up at the ninth.
    swapped.__code__ = swapped.__code__.replace(co_name=swap.exact.name)
    return swapped


class Swapped(wrapt.CallableObjectProxy):  # type: ignore[type-arg]
    """A decorated callable. Attributes that it lacks are the exact function's."""

    def __init__(self, swap: Swap) -> None:
        super().__init__(swap.exact.function)
        self._self_swap = swap
        self._self_entry: Callable[..., Any] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_swap.call(args, kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Swapped

    # torch.compile(decorated) compiles this instead of a frame that all callable objects share.
    @property
    def _torchdynamo_orig_callable(self) -> Callable[..., Any]:
        if self._self_entry is None:
            self._self_entry = _entry(self._self_swap)
        return self._self_entry

    @property
    def _torchdynamo_wrapper_id(self) -> int:
        return id(self)

    __hash__ = object.__hash__
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    def __repr__(self) -> str:
        return f"<{self._self_swap.exact.name} with a swapped gradient>"

    def __set_name__(self, owner: type, name: str) -> None:
        swap = self._self_swap
        if isinstance(swap.exact.function, FunctionType):  # Python would have bound it
            exact = Exact(swap.exact.function, True, **swap.exact.options)
            setattr(owner, name, wrap(Swap(exact, swap.decorations)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__qualname__ if found_by_name(self) is self else (wrap, (self._self_swap,))

    def __copy__(self) -> "Swapped":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self if found_by_name(self) is self else wrap(copy.deepcopy(self._self_swap, memo))


@public("gradswap.storage")
def wrap(swap: Swap) -> Any:
    if not swap.exact.method:
        return Swapped(swap)
    # A compiled function's attributes would lead Dynamo past the rule, as its source would TorchScript.
    function = swap.exact.function
    method = functools.wraps(
        function, updated=() if internals.is_compiled(function) else ("__dict__",)
    )(_entry(swap))
    return internals.hide_from_torchscript(method)


def swap_of(function: Any) -> Swap | None:
    """The swap behind a decorated function; None for any other, even one that wraps it."""
    if type(function) is Swapped:
        return function._self_swap
    if type(function) is FunctionType and function.__globals__ is globals():
        return cells(function)["swap"].cell_contents
    return None
