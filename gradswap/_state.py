"""The state that a function reads besides its arguments, for rules that must run in backward."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from . import _torch
from ._code import UNBOUND, Code, free_values, scan, with_values
from ._errors import GradSwapError, name_of
from ._purity import is_immutable
from ._tree import flatten, unflatten


class Reach:
    """The Python functions that calling something runs, and the objects that they start from.

    It follows partials, methods, and helpers in the same module. Deeper state is out of reach.
    """

    def __init__(self, function: Any, arguments: Iterable[tuple[str, Any]] = ()) -> None:
        self.functions: dict[FunctionType, dict[str, Any]] = {}
        self.objects: dict[int, tuple[str, Any]] = {}
        self._visit(function, "self", None)
        for name, argument in arguments:
            self._add(name, argument)
        known = 0
        while known != len(self.functions):
            known = len(self.functions)
            for _, owner in list(self.objects.values()):
                for name in self.attributes():
                    self._visit_method(owner, name)

    def codes(self) -> list[Code]:
        return [scan(function.__code__) for function in self.functions]

    def attributes(self) -> set[str]:
        return {name for code in self.codes() for name in code.attributes}

    def read_attributes(self) -> Iterator[tuple[str, Any, str]]:
        """(owner's name, owner, attribute) for what is read and not also assigned, as counters are."""
        names = self.attributes().difference(*[code.stored_attributes for code in self.codes()])
        for owner_name, owner in self.objects.values():
            if not isinstance(owner, Tensor):
                for name in sorted(names - {"__dict__"}):
                    if stored_attribute(owner, name) is not UNBOUND:
                        yield owner_name, owner, name

    def modules(self) -> dict[str, nn.Module]:
        return {name: each for name, each in self.objects.values() if isinstance(each, nn.Module)}

    def loose_tensors(self) -> dict[str, Tensor]:
        """Tensors held in a variable or an attribute that the code names."""
        found = list(self.objects.values())
        found += [
            (f"{a}.{name}", stored_attribute(owner, name))
            for a, owner, name in self.read_attributes()
        ]
        return {name: each for name, each in found if isinstance(each, Tensor)}

    def tensors(self) -> dict[str, Tensor]:
        """The loose tensors, and the parameters of every module within reach."""
        found = self.loose_tensors()
        for name, module in self.modules().items():
            found.update(module.named_parameters(name))
        return {name: each for name, each in {id(t): (n, t) for n, t in found.items()}.values()}

    def _visit(self, value: Any, name: str, space: dict[str, Any] | None) -> None:
        if type(value) is FunctionType:
            if value not in self.functions and (space is None or space is value.__globals__):
                self.functions[value] = values = free_values(value)
                for key, item in values.items():
                    self._visit(item, key, value.__globals__)
                for item in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()):
                    self._add("default", item)
        elif isinstance(value, partial):
            self._visit(value.func, name, space)
            for key, item in (*[("self", each) for each in value.args], *value.keywords.items()):
                self._add(key, item)
        elif isinstance(value, MethodType):
            self._visit(value.__func__, name, space)
            self._add("self", value.__self__)
        else:
            self._add(name, value)
            if space is None:
                self._visit_method(value, "forward" if isinstance(value, nn.Module) else "__call__")

    def _visit_method(self, owner: Any, name: str) -> None:
        method = getattr(type(owner), name, None)
        method = method.fget if isinstance(method, property) else method
        is_library = isinstance(owner, Tensor) or (
            hasattr(nn.Module, name) and name not in ("forward", "__call__")
        )
        if isinstance(method, FunctionType) and not is_library:
            self._visit(method, name, None)

    def _add(self, name: str, value: Any) -> None:
        has_state = hasattr(value, "__dict__") and not isinstance(value, ModuleType | FunctionType)
        if has_state and id(value) not in self.objects:
            taken = any(name == other for other, _ in self.objects.values())
            self.objects[id(value)] = (f"{name}{len(self.objects)}" if taken else name), value


def may_write(function: Any) -> bool:
    """Whether the code within reach shows any sign of changing a tensor in place."""
    reach = Reach(function)
    modules = [
        each
        for module in reach.modules().values()
        for each in vars(module).get("_modules", {}).values()
    ]
    return (
        any(code.writes_in_place for code in reach.codes())
        or any(getattr(module, "inplace", False) for module in modules)
        or name_of(function).endswith("_")
        or "inplace" in getattr(function, "keywords", ())
    )


def stored_attribute(owner: Any, name: str) -> Any:
    """An attribute that is data; properties and methods are never run."""
    space = vars(owner)
    for table in (
        space,
        space.get("_parameters", ()),
        space.get("_buffers", ()),
        space.get("_modules", ()),
    ):
        if name in table:
            return table[name]
    shared = getattr(type(owner), name, UNBOUND)
    return UNBOUND if hasattr(type(shared), "__get__") else shared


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
        # Buffers and counters may be updated by the function itself; parameters are not.
        writes = any(code.writes_in_place for code in reach.codes())
        self._tensors = {
            name: tensor
            for name, tensor in reach.loose_tensors().items()
            if not tensor.is_inference() and (tensor.requires_grad or not writes)
        }
        self._versions = self._read_versions()

    def _read_versions(self) -> dict[str, int]:
        return {name: _torch.versions([tensor], [0]) for name, tensor in self._tensors.items()}

    def verify(self, title: str) -> None:
        changed = [
            path
            for path, owner, name, was in self._attributes
            if _differs(stored_attribute(owner, name), was)
        ]
        changed += [
            name for name, now in self._read_versions().items() if now != self._versions[name]
        ]
        if changed:
            raise GradSwapError(
                f"{title}: `{changed[0]}` changed between the call and backward, and this rule can "
                "only run in backward. Pass it as an argument, or change it after backward."
            )

    def restore(self) -> Callable[..., Any]:
        return self._restored(self._function, ())

    def _restored(self, value: Any, callers: tuple[Any, ...]) -> Any:
        """The callable itself if nothing was rebound, else a copy with the old values."""
        if isinstance(value, partial):
            inner = self._restored(value.func, callers)
            return value if inner is value.func else partial(inner, *value.args, **value.keywords)
        if isinstance(value, MethodType):
            inner = self._restored(value.__func__, callers)
            return value if inner is value.__func__ else MethodType(inner, value.__self__)
        if type(value) is not FunctionType or value not in self.reach.functions or value in callers:
            return value
        now = free_values(value)
        then = {
            name: self._restored(item, (*callers, value))
            for name, item in self.reach.functions[value].items()
            if name not in self._assigned and item is not UNBOUND
        }
        rebound = {name: item for name, item in then.items() if item is not now[name]}
        return with_values(value, rebound, value.__globals__) if rebound else value


def _differs(now: Any, was: Any) -> bool:
    return now is not was and not (is_immutable(now) and is_immutable(was) and now == was)


def frozen(argument: Any) -> Any:
    """A copy of the arrays and containers in an argument; other objects stay as they are."""
    if isinstance(argument, Tensor):
        return argument
    leaves: list[Any] = []
    tree = flatten(argument, leaves)
    return unflatten(
        tree, (leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves)
    )
