"""A self-contained function, split into code and constants: it does the same whenever it runs.

The test is conservative. An approximation that fails it is recorded at the call, which is always right.
"""

import re
from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from gradswap._arguments.tree import is_immutable
from gradswap._names import name_of
from gradswap._state import pure_names
from gradswap._state.code import UNBOUND, scan
from gradswap._state.reach import Reach
from gradswap._state.restore import Restored


class _Stateful(Exception):
    """Carries the reason why a function is not self-contained."""


class Capture(Reach):
    """A walk that stops at the first sign of state, which `reason` then names.

    `family` identifies the code, and `key` the code together with its constants.
    """

    def __init__(self, function: Any) -> None:
        self.family = self.key = self.reason = ""
        self._order: dict[int, int] = {}
        try:
            super().__init__(function)
        except _Stateful as stateful:
            self.reason = str(stateful)
        self._guards = [(slot.read, slot.value) for slot in self.slots]
        self._first_key = self.key
        self._copy: Any = None

    def is_current(self) -> bool:
        for read, value in self._guards:  # noqa: SIM110 (a generator is slower)
            if read() is not value:
                return False
        return True

    def updated(self) -> "Capture":
        """The function as it is now. A float on a schedule costs no new walk."""
        slots, key = self.slots.copy(), self._first_key
        for at, slot in enumerate(slots):
            if type(now := slot.read()) is float and type(slot.value) is float:
                slots[at], key = slot._replace(value=now), f"{key}{now!r};"
            elif now is not slot.value:
                return Capture(self.root)
        twin = object.__new__(Capture)
        vars(twin).update(vars(self), slots=slots, key=key, _copy=None)
        twin._guards = [(slot.read, slot.value) for slot in slots]
        return twin

    @property
    def function(self) -> Callable[..., Any]:
        """A copy that keeps these constants."""
        self._copy = self._copy or Restored(self, always=True).function
        return self._copy

    def visit(self, value: Any, path: str, direct: bool) -> None:
        if is_immutable(value) or value is torch.Tensor:
            self.key += f"{fingerprint(value)};"
        elif type(value) is ModuleType and value.__name__ in pure_names.MODULES:
            self.key += f"{value.__name__};"
        elif value is UNBOUND and path in pure_names.BUILTINS:
            self.key += "builtin;"
        elif library := _library_of(value):
            # torch.special.erf calls itself special_erf.
            if re.sub("^(special|linalg|fft)_", "", name_of(value)) not in pure_names.ATTRIBUTES:
                raise _Stateful(f"uses `{name_of(value)}`, which is not known to be pure")
            self._identify(f"{library}.{name_of(value)};")
        elif type(value) is FunctionType or type(value).__call__ is partial.__call__:
            self.key += f"function{self._order.setdefault(id(value), len(self._order))};"
            if isinstance(value, partial):
                if value.keywords.get("inplace") or "out" in value.keywords:
                    raise _Stateful("writes in place")
                self.key += f"{len(value.args)}{list(value.keywords)};"
            super().visit(value, path, True)
        else:
            is_root = value is self.root
            raise _Stateful(f"is a {type(value).__name__} object" if is_root else f"reads `{path}`")

    def visit_function(self, function: FunctionType, direct: bool) -> None:
        code = scan(function.__code__)
        self._identify(f"code{code.serial};")
        if code.has_side_effects:
            raise _Stateful("has side effects")
        if vars(function):
            raise _Stateful(f"uses `{function.__name__}`, a function with attributes")
        if code.writes_in_place:
            raise _Stateful("may write in place")
        super().visit_function(function, direct)
        unknown = [name for name in code.attributes if name not in pure_names.ATTRIBUTES]
        if unknown or function not in self.functions:
            name = f".{unknown[0]}" if unknown else function.__name__
            raise _Stateful(f"uses `{name}`, which is not known to be pure")

    def _identify(self, code: str) -> None:
        self.family += code
        self.key += code


def fingerprint(value: Any) -> str:
    """Text that is equal only for interchangeable values: 1, 1.0 and True all differ."""
    if isinstance(value, tuple | list):
        return f"{type(value).__name__}({','.join([fingerprint(item) for item in value])})"
    # NumPy's repr follows print options, and may drop digits.
    return f"{type(value)}{value.item()!r}" if isinstance(value, np.generic) else repr(value)


def _library_of(value: Any) -> str | None:
    """The module of one of torch's or math's own functions. A bound method is none of them."""
    if isinstance(value, type) or isinstance(getattr(value, "__self__", None), torch.Tensor):
        return None
    if getattr(value, "__objclass__", None) is torch.Tensor.__base__:
        return "Tensor"
    module = getattr(value, "__module__", None)
    is_routine = type(value) in (FunctionType, type(len)) and not hasattr(value, "__wrapped__")
    return module if is_routine and str(module).partition(".")[0] in ("torch", "math") else None
