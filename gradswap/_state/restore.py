"""Copies of a callable in which its variables have the values that a walk found."""

from functools import partial
from types import FunctionType, MethodType
from typing import Any

from gradswap._state.code import UNBOUND, with_values
from gradswap._state.reach import Reach


class Restored:
    """`function` is the walk's root, copied where something was rebound, or `always`.

    What lies behind an object is left as it is. `covered` holds the ids of the functions that are not.
    """

    def __init__(self, reach: Reach, always: bool = False) -> None:
        self._variables, self._slots, self._always = reach.variables, reach.slots, always
        self._assigned = set().union(*[code.stored_variables for code in reach.functions.values()])
        self._rebound = {id(slot.owner) for slot in reach.slots if slot.read() is not slot.value}
        self.covered: dict[int, Any] = {}
        self.function = self._restore(reach.root)

    def _restore(self, value: Any) -> Any:
        if isinstance(value, MethodType):
            inner = self._restore(value.__func__)
            return value if inner is value.__func__ else MethodType(inner, value.__self__)
        if id(value) not in self._variables or id(value) in self.covered:
            return self.covered.get(id(value), value)
        self.covered[id(value)] = value  # it may call itself
        was = {name: self._slots[at].value for name, at in self._variables[id(value)].items()}
        then = {name: self._restore(item) for name, item in was.items()}
        differs = (
            self._always or id(value) in self._rebound or any(then[n] is not was[n] for n in was)
        )
        if isinstance(value, partial):
            inner = self._restore(value.func)
            if differs or inner is not value.func:
                self.covered[id(value)] = partial(inner, *map(self._restore, value.args), **then)
        elif differs:
            self.covered[id(value)] = self._copy(value, then)
        return self.covered[id(value)]

    def _copy(self, function: FunctionType, then: dict[str, Any]) -> FunctionType:
        code = then.pop("__code__", function.__code__)
        defaults = then.pop("__defaults__", function.__defaults__)
        keywords = {
            name: then.pop(name, now) for name, now in (function.__kwdefaults__ or {}).items()
        }
        # A variable that the code assigns stays shared, as a counter must.
        kept = {
            name: each
            for name, each in then.items()
            if name not in self._assigned and each is not UNBOUND
        }
        copy = with_values(function, code, kept)
        copy.__defaults__, copy.__kwdefaults__ = (
            defaults and tuple(map(self._restore, defaults)),
            keywords,
        )
        return copy
