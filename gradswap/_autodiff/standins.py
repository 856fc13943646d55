"""What replayed code finds under the names of libraries, their functions, and their objects."""

import operator
from typing import Any

import numpy as np

from .calls import LibraryCall, tracked
from .tracked import Traced, Tracked, as_tracked, each_leaf, is_active, leaves, plain

_ELEMENTWISE = frozenset("cdf isf logcdf logpdf logpmf logsf pdf pmf ppf sf".split())


class Library(Traced):
    """A module, function, class or object of a library, which is itself a constant."""

    def __init__(self, run: Any, value: Any) -> None:
        vars(self).update(run=run, value=value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):
            raise AttributeError(name)
        found = getattr(self.value, name)
        vars(self)[name] = found = found if name.startswith("__") else self.run.lifted(found)
        return found

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run.call(self.value, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(self.value, type(np.r_) | type(np.c_)) and any(map(is_active, leaves(key))):
            parts = [
                tracked(self.run, self.value[each] if isinstance(each, slice) else each)
                for each in (key if isinstance(key, tuple) else (key,))
            ]
            return (
                np.column_stack(parts)
                if self.value is np.c_
                else np.concatenate(np.atleast_1d(*parts, 0)[:-1])
            )
        return self.run.call(operator.getitem, (self.value, key), {})

    def __eq__(self, other: object) -> Any:
        return self.value == plain(other)

    def __hash__(self) -> int:
        return hash(self.value)

    def __or__(self, other: Any) -> Any:
        return self.value | plain(other)

    def __ror__(self, other: Any) -> Any:
        return plain(other) | self.value


class Number(Library):
    """`float`, `complex` and NumPy's scalar types, which also serve as dtypes."""

    @property
    def dtype(self) -> Any:
        return np.dtype(self.value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.value is complex and len(args) == 2 and any(map(is_active, args)):
            return args[0] + 1j * args[1]
        if args and is_active(number := as_tracked(args[0])):
            return (
                (number.item() if self.value in (float, complex) else number) * self.value(1)
                if self.value in (float, complex)
                else number.astype(self.value)
            )
        if (
            args
            and isinstance(args[0], str | bytes)
            and self.run.has_printed
            and not str(args[0]).strip("+-").isalpha()
        ):
            self.run.refuse(
                "a number is read from text, after one that needs a gradient was written as text"
            )
        return self.run.constant(self.value(*plain(args), **kwargs))


class Built(Traced):
    """An object that a library built from tracked values, such as a spline.

    Whatever is asked of it is one call, of the builder and then the method.
    """

    def __init__(self, call: LibraryCall, value: Any) -> None:
        kept = each_leaf(
            lambda leaf: leaf.copy() if isinstance(leaf, Tracked) else leaf,
            (call.args, call.kwargs),
        )
        self._run, self._builder, self._arguments, self.value = call.run, call.function, kept, value

    @property
    def is_active(self) -> bool:
        return not self._run.tape.is_paused

    def _asked(self, name: str, *call: Any) -> Any:
        if not self.is_active:
            found = getattr(self.value, name)
            return self._run.constant(found(*plain(call[0]), **plain(call[1])) if call else found)
        builder = self._builder

        def ask(arguments: Any, *call: Any) -> Any:
            found = getattr(builder(*arguments[0], **arguments[1]), name)
            return found(*call[0], **call[1]) if call else found

        ask.__module__, ask.__qualname__ = (
            type(self.value).__module__,
            f"{type(self.value).__name__}.{name}",
        )
        return self._run.fall_back(
            LibraryCall(self._run, ask, (self._arguments, *call), {}),
            is_elementwise(self.value, name),
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(getattr(self.value, name)):
            return self._asked(name)
        return lambda *args, **kwargs: self._asked(name, args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._asked("__call__", args, kwargs)


def is_elementwise(owner: Any, name: str) -> bool:
    """Whether this is a method like `pdf` of one of SciPy's univariate distributions."""
    kinds = {kind.__name__ for kind in type(owner).__mro__}
    return name in _ELEMENTWISE and not kinds.isdisjoint(["rv_generic", "rv_frozen"])
