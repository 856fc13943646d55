"""An array or a number that knows the slot of each of its elements.

It is no ndarray, so a value that has a gradient can leave only through a method here, and each raises.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from .tape import Array


class Memory:
    """What an array shares with its views."""

    __slots__ = ("consecutive", "is_active", "writes")

    def __init__(self, is_active: bool) -> None:
        self.is_active = is_active  # whether any slot in it may be other than 0
        self.consecutive: Array | None = None  # slots as a step made them, until the first write
        self.writes = 0

    def note_write(self, is_active: bool) -> None:
        self.writes += 1
        self.is_active, self.consecutive = self.is_active or is_active, None


_NUMBER = Memory(True)


class Traced:
    """Whatever a replay hands to the code in place of the real thing, which is `value`."""

    __slots__ = ()
    value: Any

    @property
    def is_active(self) -> bool:
        return False


class Tracked(Traced):
    """`slots` has the layout of `value`, so that a view of the one is a view of the other."""

    __slots__ = ("memory", "run", "slots", "value")
    __array_priority__ = 1000.0
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self, run: Any, value: Any, slots: Any = None, memory: Memory | None = None
    ) -> None:
        if type(value) is not Array:
            if not isinstance(
                value, np.generic | float | complex
            ):  # its own methods would go unseen
                run.refuse(f"a value that needs a gradient becomes a {type(value).__name__}")
            memory = _NUMBER
        elif memory is None:
            memory, given, slots = (
                Memory(slots is not None),
                slots,
                np.zeros_like(value, np.int64) if slots is None else slots,
            )
            if given is not None and not (
                isinstance(given, Array) and given.flags.c_contiguous and value.flags.c_contiguous
            ):
                slots = np.empty_like(value, np.int64)
                slots[...] = given
        self.run, self.value, self.slots, self.memory = run, value, slots, memory

    @property
    def is_active(self) -> bool:
        return self.memory.is_active and not self.run.tape.is_paused

    def _leaving(self, way: str) -> Any:
        if self.is_active and self.slots.any():
            self.run.refuse(f"a value that needs a gradient is {way}")
        return self.value

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(
            self._leaving("turned into a plain array, by a library or an array from outside"),
            dtype,
            copy=copy,
        )

    def __float__(self) -> float:
        return float(
            self._leaving("turned into a plain float, by a library or an array from outside")
        )

    def __complex__(self) -> complex:
        return complex(self._leaving("turned into a plain complex number"))

    def __reduce__(self) -> NoReturn:
        self.run.refuse("an array is pickled")
        raise AssertionError

    def __format__(self, spec: str) -> str:
        self.run.has_printed |= self.is_active
        self.run.has_decided |= self.is_active
        return format(self.value, spec)

    def __repr__(self) -> str:
        return format(self)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.run.call(
            ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.run.call(function, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        key = key if type(key) in (int, slice) else plain(key)
        value = self.value[key]
        if not isinstance(value, Array):
            slot = np.asarray(self.slots)[key]
            return Tracked(self.run, value, slot) if slot else value
        is_view = isinstance(self.value, Array) and np.may_share_memory(value, self.value)
        slots = np.asarray(self.slots)[key] if is_view or self.memory.is_active else None
        return Tracked(self.run, value, slots, self.memory if is_view else None)

    def __setitem__(self, key: Any, new: Any) -> None:
        key = key if type(key) in (int, slice) else plain(key)
        new = as_tracked(new)
        if not isinstance(new, Tracked):
            self.value[key], self.slots[key] = new, 0
            self.memory.note_write(False)
            return
        if new.value.dtype.kind == "c" and self.value.dtype.kind == "f":
            new = new.real
        self.value[key] = new.value
        if self.value.dtype.kind in "fc":
            self.slots[key] = new.slots
            self.memory.note_write(new.memory.is_active)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self.value)))

    def __getattr__(self, name: str) -> Any:
        if name in _DESCRIPTIONS:
            return getattr(self.value, name)
        if name.startswith("_") or not hasattr(self.value, name):
            raise AttributeError(f"'{type(self.value).__name__}' object has no attribute {name!r}")
        if name in _FUNCTIONS:
            return lambda *args, **kwargs: self.run.call(getattr(np, name), (self, *args), kwargs)
        return getattr(self._leaving(f"read through `.{name}`"), name)

    def _moved(self, move: Callable[[Any], Any]) -> Any:
        """The result of something that only moves data, which may be a view."""
        value = move(self.value)
        return moved(self.run, value, move(np.asarray(self.slots)), [self])

    def reshape(self, *args: Any, **kwargs: Any) -> Any:
        return self._moved(lambda each: each.reshape(*plain(args), **kwargs))

    def transpose(self, *axes: Any) -> Any:
        return self._moved(lambda each: each.transpose(*plain(axes)))

    def flatten(self, order: Any = "C") -> Any:
        return self._moved(lambda each: each.flatten(order))

    def copy(self, order: Any = "C") -> Any:
        return self._moved(lambda each: each.copy(order))

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        source = (
            self.real
            if np.dtype(plain(dtype)).kind == "f" and self.value.dtype.kind == "c"
            else self
        )
        value = source.value.astype(plain(dtype), *args, **kwargs)
        if value.dtype.kind in "biu":
            self._decided(value)
        return source if value is source.value else moved(self.run, value, source.slots, [])

    def item(self, *index: Any) -> Any:
        return self.reshape(-1)[0 if not index else index[0]] if len(index) < 2 else self[index]

    def tolist(self) -> Any:
        if not self.is_active:
            return self.value.tolist()
        return (
            [each.tolist() if isinstance(each, Tracked) else each for each in self]
            if self.value.ndim
            else self[()]
        )

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, *args, **kwargs)

    T = property(lambda self: self.transpose())
    mT = property(lambda self: np.swapaxes(self, -1, -2))
    real = property(np.real, lambda self, new: self.__setitem__(..., new + 1j * self.imag), doc="")
    imag = property(np.imag, lambda self, new: self.__setitem__(..., self.real + 1j * new), doc="")
    flat = property(
        lambda self: _Flat(self), lambda self, new: _Flat(self).__setitem__(slice(None), new)
    )

    def __copy__(self, *_: Any) -> Any:
        return self.copy()

    __deepcopy__ = __copy__

    def __round__(self, digits: int | None = None) -> Any:
        return self._decided(round(self.value, digits))

    def _decided(self, outcome: Any) -> Any:
        if self.is_active:
            self.run.note_decision(outcome)
        return outcome


class _Flat:
    def __init__(self, array: Tracked) -> None:
        self.array = array

    def _places(self, key: Any) -> Any:
        return np.unravel_index(np.arange(self.array.size)[plain(key)], self.array.shape)

    def __getitem__(self, key: Any) -> Any:
        return self.array[self._places(key)]

    def __setitem__(self, key: Any, new: Any) -> None:
        self.array[self._places(key)] = new


_DESCRIPTIONS = frozenset("dtype flags itemsize nbytes ndim shape size strides".split())
_FUNCTIONS = frozenset(
    """all any argmax argmin argpartition argsort clip conj conjugate cumprod cumsum diagonal dot max
    mean min nonzero prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace
    var""".split()
)
_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.true_divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "divmod": np.divmod,
}
_ONE_WAY = {
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
# These give no float, so they lose no gradient.
_QUERIES = {
    "bool": bool,
    "int": int,
    "index": operator.index,
    "contains": operator.contains,
}


def _operator(ufunc: Any, reflected: bool = False) -> Callable[..., Any]:
    def apply(self: Tracked, *other: Any) -> Any:
        if other and isinstance(other[0], Traced) and not isinstance(other[0], Tracked):
            return NotImplemented  # a sparse matrix, say, which knows better
        return self.run.call(ufunc, (*other, self) if reflected else (self, *other), {})

    return apply


def _in_place(name: str) -> Callable[..., Any]:
    def apply(self: Tracked, other: Any) -> Any:
        result = getattr(operator, f"__{name}__")(self, other)
        if not isinstance(self.value, Array):
            return result
        self[...] = result
        return self

    return apply


for _name, _ufunc in _BINARY.items():
    setattr(Tracked, f"__{_name}__", _operator(_ufunc))
    setattr(Tracked, f"__r{_name}__", _operator(_ufunc, reflected=True))
    setattr(Tracked, f"__i{_name}__", _in_place(_name))
for _name, _ufunc in _ONE_WAY.items():
    setattr(Tracked, f"__{_name}__", _operator(_ufunc))
for _name, _query in _QUERIES.items():
    setattr(
        Tracked,
        f"__{_name}__",
        lambda self, *args, query=_query: self._decided(query(self.value, *plain(args))),
    )


def each_leaf(function: Callable[[Any], Any], value: Any) -> Any:
    """Map over nested lists, tuples and dicts. One that nothing in changes stays the same object."""
    kind = type(value)
    if kind is slice:
        return slice(*each_leaf(function, (value.start, value.stop, value.step)))
    if not isinstance(value, list | tuple | dict):
        return function(value)
    old = list(value.values() if isinstance(value, dict) else value)
    new = [each_leaf(function, each) for each in old]
    if all(map(operator.is_, new, old)):
        return value
    if isinstance(value, dict):
        return kind(zip(value, new, strict=True))
    return kind(*new) if hasattr(kind, "_make") else kind(new)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    each_leaf(lambda leaf: found.append(leaf) or leaf, value)  # type: ignore[func-returns-value]
    return found


def plain(value: Any) -> Any:
    """The real thing, with no gradient."""
    return each_leaf(lambda leaf: leaf.value if isinstance(leaf, Traced) else leaf, value)


def slots_of(value: Any) -> Any:
    return each_leaf(
        lambda leaf: (
            leaf.slots if isinstance(leaf, Tracked) else np.zeros(np.shape(plain(leaf)), np.int64)
        ),
        value,
    )


def is_active(value: Any) -> bool:
    return isinstance(value, Traced) and value.is_active


def as_tracked(value: Any) -> Any:
    """A list that holds tracked values as one array; anything else as it is."""
    if isinstance(value, list | tuple):
        for leaf in leaves(value):
            if isinstance(leaf, Tracked):
                return moved(leaf.run, np.array(plain(value)), np.array(slots_of(value)), [])
    return value


def moved(run: Any, value: Any, slots: Any, sources: list[Any]) -> Any:
    """A value whose elements came from these slots. It shares memory with a source that it is a view of."""
    if np.asarray(value).dtype.kind in "OSUV" and np.any(slots):
        run.refuse("a value that needs a gradient is turned into text or Python objects")
    if not isinstance(value, Array):
        slot = np.int64(slots)
        return Tracked(run, value, slot) if slot and np.result_type(value).kind in "fc" else value
    for source in sources:
        if (
            isinstance(source, Tracked)
            and isinstance(source.value, Array)
            and np.may_share_memory(value, source.value)
        ):
            if not np.may_share_memory(slots, source.slots):
                run.refuse("a view is made that cannot be followed")
            return Tracked(run, value, slots, source.memory)
    has_slots = value.dtype.kind in "fc" and np.any(slots)
    return Tracked(
        run, value, np.array(np.broadcast_to(slots, value.shape), np.int64) if has_slots else None
    )
