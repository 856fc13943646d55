"""A function with the variables that it reads, kept from one call to the next."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from gradswap._state.reach import Reach, is_foundations
from gradswap._state.restore import Restored

_WAYS_OUT = frozenset(["__import__", "eval", "exec", "globals", "vars"])


class Capture(Reach):
    """The function is *closed* if it reads nothing but other functions and immutable values."""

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
        self._pin()

    def _pin(self) -> None:
        self._guards = [(slot.read, slot.value) for slot in self.slots] if self.is_closed else []
        self._copy: Any = None

    def visit_function(self, function: FunctionType, direct: bool) -> None:
        super().visit_function(function, direct)
        self._is_all_read &= function in self.functions or is_foundations(function.__module__)

    def is_current(self) -> bool:
        for read, value in self._guards:  # noqa: SIM110 (a generator is slower)
            if read() is not value:
                return False
        return True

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
