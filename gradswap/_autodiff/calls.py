"""A library call on tracked values. NumPy or SciPy gives the value, and the first of these the gradient:

1. an entry of the table here, for a kind of call;
2. the library's own Python source, replayed as the user's is;
3. finite differences of that call alone.
"""

import inspect
from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from gradswap._names import name_of

from .tracked import (
    Traced,
    Tracked,
    as_tracked,
    each_leaf,
    is_active,
    leaves,
    moved,
    plain,
    slots_of,
)


class LibraryCall:
    def __init__(
        self, run: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.run, self.function, self.args, self.kwargs = run, function, args, kwargs

    @cached_property
    def value(self) -> Any:
        return self.function(*plain(self.args), **plain(self.kwargs))

    @cached_property
    def is_active(self) -> bool:
        return any(map(is_active, leaves((self.args, self.kwargs))))

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """By name, with the defaults."""
        bound = inspect.signature(self.function).bind(*self.args, **self.kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)

    def with_gradient_of(self, twin: Any) -> Any:
        """The real result, in the twin's slots. NotImplemented unless their values agree."""
        real, theirs = leaves(self.value), leaves(twin)
        if (
            twin is NotImplemented
            or len(real) != len(theirs)
            or not all(map(agree, real, plain(theirs)))
        ):
            return NotImplemented
        remaining = iter(theirs)
        return each_leaf(lambda leaf: adopted(self.run, leaf, next(remaining)), self.value)


def adopted(run: Any, value: Any, twin: Any) -> Any:
    if not is_number(value):
        return twin
    return moved(run, np.float64(value) if type(value) is float else value, slots_of(twin), [])


def is_number(value: Any) -> bool:
    return (
        type(value) is np.ndarray or isinstance(value, float | complex | np.number)
    ) and np.result_type(value).kind in "fc"


def agree(real: Any, twin: Any) -> bool:
    if not is_number(real):
        return not isinstance(real, np.ndarray) or type(real) is np.ndarray
    if np.shape(real) != np.shape(twin):
        return False
    size = np.abs(real, where=np.isfinite(real), out=np.zeros(np.shape(real))).max(initial=0)
    return np.allclose(
        real, twin, 0, np.finfo(np.result_type(real)).eps ** 0.5 * size + 1e-300, equal_nan=True
    )


Handler = Callable[[LibraryCall], Any]  # it may return NotImplemented
HANDLERS: dict[str, Handler] = {}
ALWAYS: set[str] = set()  # those that must also see a call whose arguments are all constants


def key_of(function: Any) -> str:
    """As in "scipy.linalg.solve", whichever private module defines it."""
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        return f"{owner.__name__}.{function.__name__}"
    parts = str(getattr(function, "__module__", None)).split(".")
    return ".".join(
        [
            *takewhile(lambda part: not part.startswith("_"), parts),
            getattr(function, "__qualname__", name_of(function)),
        ]
    )


def handles(names: str, module: str = "numpy", always: bool = False) -> Callable[[Any], Any]:
    def register(handler: Any) -> Any:
        keys = [f"{module}.{name}".lstrip(".") for name in names.split()]
        HANDLERS.update(dict.fromkeys(keys, handler))
        ALWAYS.update(keys if always else ())
        return handler

    return register


def composite(names: str, module: str = "numpy") -> Callable[[Any], Any]:
    """For a twin written on tracked arrays. It serves the calls that fit its signature."""

    def register(twin: Any) -> Any:
        signature = inspect.signature(twin)

        def handle(call: LibraryCall) -> Any:
            try:
                bound = signature.bind(
                    *map(as_tracked, call.args),
                    **{k: as_tracked(v) for k, v in call.kwargs.items()},
                )
            except TypeError:
                return NotImplemented
            return call.with_gradient_of(twin(*bound.args, **bound.kwargs))

        handles(names, module)(handle)
        return twin

    return register


class Lost(Traced):
    """In place of a part of a result whose gradient is not known. Any use of it raises."""

    def __init__(self, run: Any, what: str) -> None:
        self._refuse = lambda: run.refuse(f"{what} is used, whose gradient is not known")

    def __getattr__(self, *_: Any) -> Any:
        self._refuse()

    __array__ = __float__ = __getitem__ = __iter__ = __neg__ = __abs__ = __getattr__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = (
        __getattr__
    )


def tracked(run: Any, value: Any) -> Any:
    """As a tracked array, whatever it was."""
    value = as_tracked(value)
    if isinstance(value, Tracked):
        return (
            value
            if isinstance(value.value, np.ndarray)
            else Tracked(run, np.array(value.value), np.array(value.slots))
        )
    return Tracked(run, np.array(plain(value)))
