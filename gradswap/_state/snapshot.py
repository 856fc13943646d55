"""The state that a function reads besides its arguments, for rules that must run in backward."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from gradswap._arguments.tree import flatten, unflatten
from gradswap._errors import GradSwapError
from gradswap._runtime import internals
from gradswap._state.capture import is_immutable
from gradswap._state.code import UNBOUND, free_values, with_values
from gradswap._state.reach import Reach, stored_attribute


class Snapshot:
    """A function with its free variables as they are now, and a record of the attributes it reads."""

    def __init__(self, function: Any, arguments: Iterable[tuple[str, Any]] = ()) -> None:
        self._function = function
        self.reach = reach = Reach(function, arguments)
        self._assigned = frozenset().union(*[code.stored_variables for code in reach.codes()])
        self._attributes = [
            (f"{owner_name}.{name}", owner, name, stored_attribute(owner, name))
            for owner_name, owner, name in reach.read_attributes()
        ]
        # A function may keep counters and statistics of its own.
        updated = frozenset().union(*[code.updated for code in reach.codes()])
        self._tensors = {
            name: tensor
            for name, tensor in reach.loose_tensors().items()
            if not tensor.is_inference() and name.rpartition(".")[2] not in updated
        }
        self._versions = self._read_versions()

    def _read_versions(self) -> dict[str, int]:
        return {name: internals.versions([tensor], [0]) for name, tensor in self._tensors.items()}

    def restore(self, title: str) -> Callable[..., Any]:
        """The function as it was. It raises for a change that cannot be undone."""
        restorable: set[FunctionType] = set()
        function = self._restored(self._function, (), restorable)
        changed = [
            path
            for path, owner, name, was in self._attributes
            if _differs(stored_attribute(owner, name), was)
        ]
        changed += [
            name for name, now in self._read_versions().items() if now != self._versions[name]
        ]
        for other in (
            self.reach.functions.keys() - restorable
        ):  # behind an object, which is not copied
            then = self.reach.functions[other]
            changed += [
                name
                for name, now in free_values(other).items()
                if name not in self._assigned
                and then[name] is not UNBOUND
                and _differs(now, then[name])
            ]
        if changed:
            raise GradSwapError(
                f"{title}: `{changed[0]}` changed between the call and backward, and this rule can "
                "only run in backward. Pass it as an argument, or change it after backward."
            )
        return function

    def _restored(self, value: Any, callers: tuple[Any, ...], seen: set[FunctionType]) -> Any:
        """The callable itself if nothing was rebound, else a copy with the old values."""
        if isinstance(value, partial):
            inner = self._restored(value.func, callers, seen)
            return value if inner is value.func else partial(inner, *value.args, **value.keywords)
        if isinstance(value, MethodType):
            inner = self._restored(value.__func__, callers, seen)
            return value if inner is value.__func__ else MethodType(inner, value.__self__)
        if type(value) is not FunctionType or value not in self.reach.functions or value in callers:
            return value
        seen.add(value)
        now = free_values(value)
        then = {
            name: self._restored(item, (*callers, value), seen)
            for name, item in self.reach.functions[value].items()
            if name not in self._assigned and item is not UNBOUND
        }
        rebound = {name: item for name, item in then.items() if item is not now[name]}
        return with_values(value, rebound, value.__globals__) if rebound else value


def _differs(now: Any, was: Any) -> bool:
    return now is not was and not (is_immutable(now) and is_immutable(was) and now == was)


def frozen_leaves(leaves: Sequence[Any], method: bool) -> list[Any]:
    return [*leaves[:method], *map(frozen, leaves[method:])]


def frozen(argument: Any) -> Any:
    """A copy of the arrays and containers in an argument; other objects stay as they are."""
    leaves: list[Any] = []
    tree = flatten(argument, leaves)
    return unflatten(
        tree, (leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves)
    )
