"""What a callable reaches besides its arguments: functions, objects and tensors."""

from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from gradswap._errors import name_of
from gradswap._state.code import UNBOUND, Code, free_values, scan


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

    def converts(self) -> bool:
        """Whether the code turns tensors into arrays itself."""
        return "numpy" in self.attributes()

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
        if (
            type(value) is FunctionType
            and "swap_of" in value.__globals__
        ):
            self._visit(value.__wrapped__, name, space)  # type: ignore[attr-defined]
        elif type(value) is FunctionType:
            if value not in self.functions and (space is None or space is value.__globals__):
                self.functions[value] = values = free_values(value)
                for key, item in values.items():
                    # A decorator's closure leads to the function that it wraps, in any module.
                    enclosed = key in value.__code__.co_freevars
                    self._visit(item, key, None if enclosed else value.__globals__)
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
            if callable(value) and not isinstance(value, type):
                wrapped = (
                    value.pyfunc
                    if isinstance(value, np.vectorize)
                    else getattr(value, "__wrapped__", None)
                )
                if wrapped is not None:
                    self._visit(wrapped, name, space)
                else:
                    self._visit_method(
                        value, "forward" if isinstance(value, nn.Module) else "__call__"
                    )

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
