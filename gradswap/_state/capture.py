"""A function with the variables that it reads, kept from one call to the next."""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from gradswap._state.reach import Reach, Slot, is_foundations
from gradswap._state.restore import Restored

_WAYS_OUT = frozenset(["__import__", "eval", "exec", "globals", "vars"])
_INPUT_AND_OUTPUT = ("input", "open", "print")
_LIBRARIES = ("functools", "math", "numpy", "operator", "torch")


class Capture(Reach):
    """The function is *closed* if it reads nothing but other functions and immutable values.

    It is *arithmetic* if those also lead to no clock, file or generator of its own.
    """

    def __init__(self, function: Any) -> None:
        self._is_all_read = True
        super().__init__(function)
        self.is_closed = (
            self._is_all_read
            and not self.objects
            and all(
                not code.has_side_effects and _WAYS_OUT.isdisjoint(code.globals)
                for code in self.functions.values()
            )
        )
        self.is_arithmetic = self.is_closed and all(map(_is_arithmetic, self.slots))
        self.is_arithmetic &= "random" not in self.names
        self._pin()

    def _pin(self) -> None:
        self.is_current = self.guard() if self.is_closed else _always
        self._copy: Any = None

    def visit_function(self, function: FunctionType, direct: bool) -> None:
        super().visit_function(function, direct)
        self._is_all_read &= function in self.functions or is_foundations(function.__module__)

    def updated(self) -> "Capture":
        """The function as it is now. A float on a schedule costs no new walk."""
        slots = self.slots.copy()
        for at, slot in enumerate(slots):
            if type(now := slot.read()) is float and type(slot.value) is float:
                slots[at] = slot._replace(value=now)
            elif now is not slot.value:
                return Capture(self.root)
        twin = object.__new__(Capture)
        vars(twin).update(vars(self), slots=slots)
        twin._pin()
        return twin

    @property
    def function(self) -> Callable[..., Any]:
        """A copy of a closed function that keeps these values."""
        self._copy = self._copy or Restored(self, always=True).function
        return self._copy


def _always() -> bool:
    return True


def _is_arithmetic(slot: Slot) -> bool:
    value = slot.value
    if not isinstance(value, ModuleType) and not callable(value):
        return slot.path not in _INPUT_AND_OUTPUT  # a builtin has no value here
    home = (
        value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "numpy")
    )
    if type(value) is FunctionType and not is_foundations(home):
        return True  # its own slots tell
    return str(home).partition(".")[0] in _LIBRARIES and "random" not in str(home)
