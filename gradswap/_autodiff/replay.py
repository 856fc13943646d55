"""Copies of the user's functions, classes and objects in which libraries' names lead to stand-ins.

Nothing is patched: the originals, and the libraries, stay as they are for every other thread.
"""

import builtins
import sys
from abc import ABCMeta
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from gradswap._arguments.arrays import is_sparse
from gradswap._decoration.wrapper import swap_of
from gradswap._state.code import UNBOUND, contents, scan
from gradswap._state.reach import is_users

from .escapes import MARK
from .sparse import Sparse
from .standins import Library, Number
from .tracked import Traced, Tracked, plain

_NUMBERS = (float, complex, np.float16, np.float32, np.float64, np.complex64, np.complex128)
_NUMERICAL = ("numpy", "scipy", "math", "cmath")


class Translator:
    def __init__(self, run: Any, root: Any) -> None:
        self.run = run
        self.copies: dict[int, tuple[Any, Any]] = {}  # by the original's id: it, and its copy
        self.spaces: dict[int, dict[str, Any]] = {}
        self.classes: set[type] = set()  # the copies
        # The decorated function's own package is read even if it is installed.
        self.package = _package_of(root)
        self.builtins = vars(builtins) | {
            "float": Number(run, float),
            "complex": Number(run, complex),
            "isinstance": lambda value, kinds: isinstance(
                value.value if isinstance(value, Traced) else value, plain(kinds)
            ),
            "issubclass": lambda kind, kinds: issubclass(plain(kind), plain(kinds)),
            "__import__": lambda *args, **kwargs: self.lifted(__import__(*args, **kwargs)),
        }

    def lifted(self, value: Any) -> Any:
        """What replayed code gets in place of this value."""
        if value is None or isinstance(
            value, Traced | str | int | float | complex | np.generic | np.dtype
        ):
            return value
        if id(value) not in self.copies:
            self._keep(value, self._translated(value))
        return self.copies[id(value)][1]

    def _keep(self, value: Any, copy: Any) -> Any:
        self.copies[id(value)] = value, copy
        return copy

    def _translated(self, value: Any) -> Any:
        kind, run = type(value), self.run
        if kind is np.ndarray:
            return Tracked(run, value.copy("K")) if value.dtype.kind in "biufc" else value
        if kind in (list, dict):
            copy = self._keep(value, kind())  # it may hold itself
            copy.extend(map(self.lifted, value)) if kind is list else copy.update(
                {key: self.lifted(each) for key, each in value.items()}
            )
            return copy
        if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
            return getattr(kind, "_make", tuple)(map(self.lifted, value))
        if kind is partial:
            return partial(
                self.lifted(value.func), *self.lifted(value.args), **self.lifted(value.keywords)
            )
        if kind in (staticmethod, classmethod):
            return kind(self.lifted(value.__func__))
        if kind is property:
            return property(*self.lifted((value.fget, value.fset, value.fdel)))
        if kind is np.vectorize and value.signature is None:
            return run.vectorized(self.lifted(value.pyfunc))
        if swap_of(value):
            return lambda *args, **kwargs: run.decorated(value, args, kwargs)
        if kind is MethodType and (swap_of(value.__func__) or self._is_users(value.__func__)):
            return MethodType(self.lifted(value.__func__), self.lifted(value.__self__))
        if kind is FunctionType and self._is_users(value):
            return self.function(value, True)
        if isinstance(value, type):
            return self._class(value)
        if kind is SimpleNamespace or (self._is_users(kind) and self.lifted(kind) is not kind):
            return self._instance(value)
        if is_sparse(value):
            return Sparse(run, value)
        package = _package_of(value)
        is_plumbing = (
            package in sys.stdlib_module_names
            and package not in _NUMERICAL
            and not hasattr(value, "cache_info")
        )
        is_called = (
            callable(value)
            or kind is ModuleType
            or package in _NUMERICAL
            or hasattr(value, "predict")
        )
        return (
            Library(run, value)
            if is_called and not is_plumbing and not isinstance(value, np.ndarray)
            else value
        )

    def _is_users(self, value: Any) -> bool:
        """Of a function or a class. A notebook's class may have no module, but its methods do."""
        if type(value) is FunctionType:
            spaces = [value.__globals__]
        elif isinstance(value, type):
            spaces = [
                each.__globals__ for each in vars(value).values() if type(each) is FunctionType
            ]
            if value.__module__ in sys.modules:
                spaces.append(vars(sys.modules[value.__module__]))
        else:
            return False
        return any(
            is_users(space, str(space.get("__name__")).partition(".")[0] == self.package)
            for space in spaces
        )

    def function(self, function: FunctionType, is_users: bool) -> FunctionType:
        if MARK in function.__globals__:
            return function
        original, names = function.__globals__, scan(function.__code__).globals
        first = {name: original.get(name) for name in ("__name__", "__package__", "__spec__")}
        space = self.spaces.setdefault(
            id(original), first | {"__builtins__": self.builtins, MARK: is_users}
        )
        cells = [
            self.copies.get(id(cell)) or (self._keep(cell, CellType()) and None)
            for cell in function.__closure__ or ()
        ]
        closure = tuple(self.copies[id(cell)][1] for cell in function.__closure__ or ())
        copy = FunctionType(function.__code__, space, function.__name__, None, closure)
        if is_users:
            self._keep(function, copy)
        for cell, known, new in zip(function.__closure__ or (), cells, closure, strict=True):
            if not known and contents(cell) is not UNBOUND:
                new.cell_contents = self.lifted(cell.cell_contents)
        for name in names:
            if name in original and name not in space:
                space[name] = self.lifted(original[name])
        copy.__defaults__, copy.__kwdefaults__ = self.lifted(
            (function.__defaults__, function.__kwdefaults__)
        )
        vars(copy).update(vars(function))
        return copy

    def _class(self, kind: type) -> Any:
        if kind in _NUMBERS:
            return Number(self.run, kind)
        is_plain = issubclass(
            kind, BaseException | np.generic | np.errstate | tuple
        ) or _package_of(kind) in (*sys.stdlib_module_names, "torch")
        if is_plain or not self._is_users(kind):
            return kind if is_plain else Library(self.run, kind)
        if type(kind) not in (type, ABCMeta) or issubclass(kind, dict | list):
            return kind
        copy = type(kind)(  # type: ignore[misc]
            kind.__name__,
            tuple(map(plain, map(self.lifted, kind.__bases__))),
            {"__module__": kind.__module__},
        )
        self._keep(kind, copy)  # its methods may name it
        self.classes.add(copy)
        for name, member in vars(kind).items():
            if name not in (
                "__dict__",
                "__weakref__",
                "__slots__",
                "_abc_impl",
                *getattr(kind, "__slots__", ()),
            ):
                setattr(
                    copy,
                    name,
                    member
                    if name.startswith("__") and not callable(member)
                    else self.lifted(member),
                )
        return copy

    def _instance(self, value: Any) -> Any:
        kind = self.lifted(type(value))
        copy = self._keep(
            value, SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        )
        slots = {
            name: getattr(value, name)
            for name in getattr(value, "__slots__", ())
            if hasattr(value, name)
        }
        vars(copy).update(
            {
                name: self.lifted(each)
                for name, each in (slots | getattr(value, "__dict__", {})).items()
            }
        )
        return copy


def _package_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    value = getattr(value, "func", value) if isinstance(value, partial) else value
    owner = getattr(value, "__self__", None)
    name = getattr(value, "__module__", None) or type(value if owner is None else owner).__module__
    return str(name).partition(".")[0]
