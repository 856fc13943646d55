"""The test for a self-contained approximation: one that gives the same gradient whenever it runs.

The test is conservative. Whatever fails it is recorded at the call, which is always right.
"""

import builtins
import re
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from gradswap._errors import name_of
from gradswap._state import pure_names as _pure_names
from gradswap._state.code import UNBOUND, cells, contents, free_values, scan, with_values

_SCALARS = frozenset(
    [bool, int, float, complex, str, bytes, type(None), type(...), range, torch.dtype, torch.device]
)
_MAX_HELPER_DEPTH = 8


def is_immutable(value: Any) -> bool:
    if type(value) in _SCALARS:
        return True
    if type(value) in (tuple, torch.Size):  # a subclass could have methods that read anything
        return all([is_immutable(item) for item in value])
    return isinstance(value, np.number | np.bool_)


def fingerprint(value: Any) -> str:
    """Text that is equal only for interchangeable values: 1, 1.0 and True all differ."""
    if isinstance(value, tuple | list):
        return f"{type(value).__name__}({','.join([fingerprint(item) for item in value])})"
    # NumPy's repr follows print options, and may drop digits.
    return f"{type(value)}{value.item()!r}" if isinstance(value, np.generic) else repr(value)


class _Stateful(Exception):
    """Carries the reason why a function is not self-contained."""


class Pin:
    """An approximation with its free values fixed as they are now.

    `function` is None if it is not self-contained, and `reason` then says why. `family` names
    its code, and `key` its code together with its constants.
    """

    __slots__ = ("_cells", "_fields", "_names", "family", "function", "key", "reason")

    def __init__(self, function: Any) -> None:
        self._cells: list[tuple[CellType, Any]] = []
        self._names: list[tuple[dict[str, Any], str, Any]] = []
        self._fields: list[tuple[FunctionType, Any, Any]] = []
        self.function: Callable[..., Any] | None = None
        self.family = self.key = self.reason = ""
        try:
            self.function = self._pin(function, None, 0)
        except _Stateful as stateful:
            self.reason = str(stateful)

    def is_current(self) -> bool:
        for space, name, value in self._names:
            if space.get(name, UNBOUND) is not value:
                return False
        for cell, value in self._cells:
            if contents(cell) is not value:
                return False
        for function, code, defaults in self._fields:
            if function.__code__ is not code or function.__defaults__ is not defaults:
                return False
        return True

    def _pin(self, value: Any, name: str | None, depth: int) -> Any:
        if type(value) is ModuleType and value.__name__ in _pure_names.MODULES:
            self.key += f"{value.__name__};"
        elif is_immutable(value) or value is torch.Tensor:
            self.key += f"{fingerprint(value)};"
        elif type(value) is partial:
            if value.keywords.get("inplace") or "out" in value.keywords:
                raise _Stateful("writes in place")
            function = self._pin(value.func, name, depth)
            self.key += f"partial{len(value.args)}{list(value.keywords)};"
            self._names += [(value.keywords, *item) for item in value.keywords.items()]
            args = [self._pin(item, "a partial's argument", depth) for item in value.args]
            keywords = {key: self._pin(item, key, depth) for key, item in value.keywords.items()}
            return partial(function, *args, **keywords)
        elif _library_of(value):
            # torch.special.erf calls itself special_erf.
            if re.sub("^(special|linalg|fft)_", "", name_of(value)) not in _pure_names.ATTRIBUTES:
                raise _Stateful(f"uses `{name_of(value)}`, which is not known to be pure")
            self._identify(f"{_library_of(value)}.{name_of(value)};")
        elif type(value) is FunctionType and depth < _MAX_HELPER_DEPTH:
            return self._pin_function(value, depth + 1)
        else:
            raise _Stateful(f"reads `{name}`" if name else f"is a {type(value).__name__} object")
        return value

    def _pin_function(self, function: FunctionType, depth: int) -> FunctionType:
        code = scan(function.__code__)
        self._identify(f"code{code.serial};")
        if code.has_side_effects:
            raise _Stateful("has side effects")
        if vars(function):
            raise _Stateful(f"uses `{function.__name__}`, a function with attributes")
        values = free_values(function)
        if code.writes_in_place:
            raise _Stateful("may write in place")

        space, own = function.__globals__, cells(function)
        self._fields.append((function, function.__code__, function.__defaults__))
        pinned = {}
        for name, value in values.items():
            if name in own:
                self._cells.append((own[name], value))
            else:
                self._names.append((space, name, value))
            if value is UNBOUND and name in _pure_names.BUILTINS:
                self.key += "builtin;"
            else:
                pinned[name] = self._pin(value, name, depth)
        for attribute in code.attributes:
            if attribute not in _pure_names.ATTRIBUTES:
                raise _Stateful(f"uses `.{attribute}`, which is not known to be pure")

        copy = with_values(function, pinned, {"__builtins__": builtins})
        if defaults := function.__defaults__:
            copy.__defaults__ = tuple(
                [self._pin(each, "a default argument", depth) for each in defaults]
            )
        if keywords := function.__kwdefaults__:
            self._names += [(keywords, *item) for item in keywords.items()]
            copy.__kwdefaults__ = {
                name: self._pin(each, name, depth) for name, each in keywords.items()
            }
        return copy

    def _identify(self, code: str) -> None:
        self.family += code
        self.key += code


def _library_of(value: Any) -> str | None:
    """The module of one of torch's or math's own functions. A bound method is none of them."""
    if isinstance(value, type) or isinstance(getattr(value, "__self__", None), torch.Tensor):
        return None
    if getattr(value, "__objclass__", None) is torch.Tensor.__base__:
        return "Tensor"
    module = getattr(value, "__module__", None)
    is_routine = type(value) in (FunctionType, type(len)) and not hasattr(value, "__wrapped__")
    return module if is_routine and str(module).partition(".")[0] in ("torch", "math") else None
