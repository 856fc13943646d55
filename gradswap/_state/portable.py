"""Stand-ins that let `pickle` and `deepcopy` carry lambdas and local functions.

They are written into the caller's own pickle, so a closure over a model stays tied to that model.
The loaders' names and arguments are a part of the stored format.
"""

import copy
import importlib
import marshal
import sys
from functools import partial, reduce
from pathlib import Path
from types import CellType, FunctionType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from gradswap._arguments.tree import leaves_of
from gradswap._errors import GradSwapError
from gradswap._names import public
from gradswap._state.code import UNBOUND, cells, contents, free_values


def found_by_name(function: Any) -> Any:
    """Whatever the function's module and qualified name now lead to."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    names = getattr(function, "__qualname__", "<none>").split(".")
    return reduce(lambda owner, name: getattr(owner, name, None), names, module)


def portable(value: Any) -> Any:
    """The value, or a stand-in that turns back into it when loaded or copied."""
    if type(value) is partial:
        return _Recipe(load_partial, portable(value.func), value.args, value.keywords)
    if type(value) is ModuleType:
        return _Recipe(importlib.import_module, value.__name__)
    if type(value) is not FunctionType or (named := found_by_name(value)) is value:
        return value
    wrapped, depth = named, 0
    while wrapped is not None and wrapped is not value:
        wrapped, depth = getattr(wrapped, "__wrapped__", None), depth + 1
    if wrapped is value:  # a decorator has taken over its name
        return _Recipe(load_wrapped, named, depth)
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
        function, own = self.function, cells(self.function)
        name = function.__globals__.get("__name__", "")
        importable = (
            name != "__main__"
            and getattr(sys.modules.get(name), "__dict__", None) is function.__globals__
        )
        # Another script has other globals, so a script's functions take theirs along.
        values = {
            key: portable(value)
            for key, value in free_values(function).items()
            if not importable and key not in own and value is not UNBOUND and value is not function
        }
        attributes = {
            key: getattr(function, key) for key in ("__name__", "__qualname__", "__kwdefaults__")
        }
        attributes |= {key: portable(value) for key, value in vars(function).items()}
        return load_function, (
            sys.version_info[:2],
            marshal.dumps(function.__code__),
            name if importable else ("__main__", _script()) if name == "__main__" else None,
            values,
            tuple(_cells.setdefault(id(cell), _Cell(cell)) for cell in own.values()),
            function.__defaults__ and tuple(map(portable, function.__defaults__)),
            attributes,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> FunctionType:
        function = self.function
        if id(function) not in memo:
            closure = tuple(_copy_cell(cell, memo) for cell in cells(function).values())
            twin = FunctionType(
                function.__code__, function.__globals__, function.__name__, None, closure
            )
            twin.__defaults__, twin.__kwdefaults__ = copy.deepcopy(
                (function.__defaults__, function.__kwdefaults__), memo
            )
            twin.__qualname__, twin.__doc__ = function.__qualname__, function.__doc__
            vars(twin).update(vars(function))
            memo[id(function)] = twin
        return memo[id(function)]


class _Cell:
    """One stand-in for each cell, so that functions which share a variable still do."""

    def __init__(self, cell: CellType) -> None:
        self.cell = cell

    def __reduce__(self) -> tuple[Any, ...]:
        value = contents(self.cell)
        return (
            load_cell,
            (),
            None if value is UNBOUND else [portable(value)],
            None,
            None,
            fill_cell,
        )


_cells: WeakValueDictionary[int, _Cell] = WeakValueDictionary()


def _copy_cell(cell: CellType, memo: dict[int, Any]) -> CellType:
    if id(cell) not in memo and _belongs_to_copy(value := contents(cell), memo):
        memo[id(cell)] = twin = CellType()
        twin.cell_contents = copy.deepcopy(portable(value), memo)
    return memo.get(id(cell), cell)


def _script() -> str:
    return Path(getattr(sys.modules["__main__"], "__file__", "")).name


@public("gradswap.storage")
def load_cell() -> CellType:
    return CellType()


@public("gradswap.storage")
def fill_cell(cell: CellType, state: list[Any]) -> None:
    (cell.cell_contents,) = state


def _belongs_to_copy(value: Any, memo: dict[int, Any]) -> bool:
    """Other variables stay shared, so that a schedule still reaches the copy."""
    return any(
        id(leaf) in memo
        or isinstance(leaf, Tensor | nn.Module)
        or (callable(leaf) and not isinstance(leaf, type))
        for leaf in leaves_of(value)
    )


@public("gradswap.storage")
def load_partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return partial(function, *args, **keywords)


@public("gradswap.storage")
def load_wrapped(function: Any, depth: int) -> Any:
    return reduce(getattr, ["__wrapped__"] * depth, function)


@public("gradswap.storage")
def load_function(
    python: tuple[int, int],
    bytecode: bytes,
    home: str | tuple[str, str] | None,
    values: dict[str, Any],
    closure: tuple[CellType, ...],
    defaults: tuple[Any, ...] | None,
    attributes: dict[str, Any],
) -> FunctionType:
    if python != sys.version_info[:2]:
        raise GradSwapError(
            f"This file holds a lambda or local function as bytecode of Python {python[0]}.{python[1]}. "
            "Load it with that Python and save a state_dict, or define the function at module level."
        )
    main = vars(sys.modules["__main__"])
    if isinstance(home, str):
        space = vars(importlib.import_module(home))
    elif home == ("__main__", _script()) and values.keys() <= main.keys():
        space = main  # back in its own script, where a schedule still reaches it
    else:
        space = values
    function = FunctionType(marshal.loads(bytecode), space, None, defaults, closure)
    for name, value in attributes.items():
        setattr(function, name, value)
    values.setdefault(function.__name__, function)  # it may call itself
    return function
