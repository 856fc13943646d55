"""Stand-ins that let `pickle` and `deepcopy` carry lambdas and local functions.

They are written into the caller's own pickle, so a closure over a model stays tied to that model.
The loaders' names and arguments are part of the stored format.
"""

import copy
import importlib
import marshal
import sys
from functools import partial, reduce
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from ._code import UNBOUND, cells, contents, free_values, with_values
from ._errors import GradSwapError
from ._tree import leaves_of


def found_by_name(function: Any) -> Any:
    """Whatever the function's module and qualified name now lead to."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    names = getattr(function, "__qualname__", "<none>").split(".")
    return reduce(lambda owner, name: getattr(owner, name, None), names, module)


def portable(value: Any) -> Any:
    """The value, or a stand-in that turns back into it when loaded or copied."""
    if type(value) is partial:
        return _Recipe(_load_partial, portable(value.func), value.args, value.keywords)
    if type(value) is ModuleType:
        return _Recipe(importlib.import_module, value.__name__)
    if type(value) is not FunctionType or (named := found_by_name(value)) is value:
        return value
    wrapped, depth = named, 0
    while wrapped is not None and wrapped is not value:
        wrapped, depth = getattr(wrapped, "__wrapped__", None), depth + 1
    if wrapped is value:  # a decorator has taken over its name
        return _Recipe(_load_wrapped, named, depth)
    return _Anonymous(value)


class _Recipe:
    def __init__(self, loader: Any, *arguments: Any) -> None:
        self.recipe = loader, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe


class _Anonymous:
    def __init__(self, function: FunctionType) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        function = self.function
        # The script that loads it has other globals than the script that stored it.
        module = sys.modules.get(function.__module__)
        importable = (
            function.__module__ != "__main__"
            and getattr(module, "__dict__", None) is function.__globals__
        )
        values = {
            name: Ellipsis if value is function else portable(value)
            for name, value in free_values(function).items()
            if value is not UNBOUND and (name in cells(function) or not importable)
        }
        return _load_function, (
            sys.version_info[:2],
            marshal.dumps(function.__code__),
            function.__module__ if importable else None,
            values,
            function.__defaults__ and tuple(map(portable, function.__defaults__)),
            function.__kwdefaults__,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> FunctionType:
        function = self.function
        if id(function) not in memo:
            memo[id(function)] = function  # for a function that refers to itself
            values = {
                name: copy.deepcopy(portable(value), memo)
                for name, cell in cells(function).items()
                if _belongs_to_copy(value := contents(cell), memo)
            }
            memo[id(function)] = twin = with_values(function, values, function.__globals__)
            twin.__defaults__, twin.__kwdefaults__ = copy.deepcopy(
                (function.__defaults__, function.__kwdefaults__), memo
            )
            twin.__qualname__, twin.__doc__ = function.__qualname__, function.__doc__
            vars(twin).update(vars(function))
        return memo[id(function)]


def _belongs_to_copy(value: Any, memo: dict[int, Any]) -> bool:
    """Other variables stay shared, so that a schedule still reaches the copy."""
    return any(
        id(leaf) in memo
        or isinstance(leaf, Tensor | nn.Module)
        or (callable(leaf) and not isinstance(leaf, type))
        for leaf in leaves_of(value)
    )


def _load_partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return partial(function, *args, **keywords)


def _load_wrapped(function: Any, depth: int) -> Any:
    return reduce(getattr, ["__wrapped__"] * depth, function)


def _load_function(
    python: tuple[int, int],
    bytecode: bytes,
    module: str | None,
    values: dict[str, Any],
    defaults: tuple[Any, ...] | None,
    keywords: dict[str, Any] | None,
) -> FunctionType:
    if python != sys.version_info[:2]:
        raise GradSwapError(
            f"This file holds a lambda or local function as bytecode of Python {python[0]}.{python[1]}. "
            "Load it with that Python and save a state_dict, or define the function at module level."
        )
    code = marshal.loads(bytecode)
    closure = {
        name: CellType(values.pop(name)) if name in values else CellType()
        for name in code.co_freevars
    }
    space = vars(importlib.import_module(module)) if module else values | {"__name__": "__main__"}
    function = FunctionType(code, space, None, defaults, tuple(closure.values()))
    function.__kwdefaults__ = keywords
    for cell in closure.values():
        if contents(cell) is Ellipsis:
            cell.cell_contents = function
    if not module:
        space.update({name: function for name, value in values.items() if value is Ellipsis})
    return function
