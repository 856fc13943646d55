"""What a Python function's code reads and writes, and copies of it with other free values."""

import dis
import itertools
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

UNBOUND = object()

# These write into their input when a trailing positional argument is True.
_MAYBE_IN_PLACE = frozenset(
    "celu elu hardsigmoid hardswish hardtanh leaky_relu mish relu relu6 selu silu threshold".split()
)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_LOGGING = ("append", "extend", "add_")
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_SIDE_EFFECTS = ("IMPORT_NAME", "LOAD_BUILD_CLASS", "LOAD_SUPER_ATTR", "MATCH_CLASS")


class Code:
    """The names in a code object and in the lambdas and comprehensions inside it."""

    def __init__(self, code: CodeType) -> None:
        instructions = list(instructions_in(code))

        def operands(*operations: str) -> list[Any]:
            return [each.argval for each in instructions if each.opname in operations]

        self.globals = tuple(dict.fromkeys(operands("LOAD_GLOBAL", "LOAD_NAME")))
        self.attributes = tuple(dict.fromkeys(operands(*_ATTRIBUTE_LOADS)))
        # Python 3.12 merged LOAD_METHOD into LOAD_ATTR, and marks it in the text.
        self.methods = frozenset(
            each.argval
            for each in instructions
            if each.opname == "LOAD_METHOD" or "NULL|self" in each.argrepr
        )
        self.stored_attributes = frozenset(operands("STORE_ATTR", "DELETE_ATTR"))
        self.stored_variables = frozenset(operands("STORE_GLOBAL", "DELETE_GLOBAL")) | (
            frozenset(operands("STORE_DEREF", "DELETE_DEREF")) & frozenset(code.co_freevars)
        )
        self.has_side_effects = bool(
            self.stored_attributes or self.stored_variables or operands(*_SIDE_EFFECTS)
        )
        constants = list(_constants(code))
        self.texts = frozenset(each for each in constants if isinstance(each, str))
        self.counts_back = -1 in operands("LOAD_CONST", "LOAD_SMALL_INT")  # as in items[-1]
        self.used = _used(instructions)
        self.own_attributes = None if "super" in self.globals else _first_arguments_attributes(code)
        self.writes_in_place = (
            bool(operands(*_ITEM_STORES))
            or any(map(_is_augmented, instructions))
            or any(name.endswith("_") and not name.endswith("__") for name in self.attributes)
            or not self.texts.isdisjoint(["out", "inplace", "max_norm"])
            or "inplace" in (*code.co_varnames, *code.co_freevars, *self.globals)
            or (
                any(each is True for each in constants)
                and not _MAYBE_IN_PLACE.isdisjoint(
                    [*self.attributes, *self.globals, *code.co_freevars]
                )
            )
        )


scan = lru_cache(maxsize=1024)(Code)


def _used(instructions: list[dis.Instruction]) -> frozenset[str]:
    """The names that are read for more than `name += ...` or `name.append(...)`."""
    reads: Counter[str] = Counter()
    for each, following in itertools.pairwise(instructions):
        if each.opname in (*_ATTRIBUTE_LOADS, "LOAD_GLOBAL", "LOAD_DEREF"):
            reads[each.argval] += following.argval not in _LOGGING
        elif _is_augmented(each) and following.opname.startswith("STORE_"):
            reads[following.argval] -= 1
    for each, _, store in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if _is_augmented(each) and store.opname == "STORE_ATTR":  # a SWAP lies between them
            reads[store.argval] -= 1
    return frozenset(+reads)


def _is_augmented(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_OP" and "=" in instruction.argrepr


def _first_arguments_attributes(code: CodeType) -> tuple[str, ...] | None:
    """What a method reads of `self`; None if it does anything else with it, such as pass it on."""
    if not code.co_argcount or code.co_varnames[0] in code.co_cellvars:
        return None
    names = []
    for each, following in itertools.pairwise(dis.get_instructions(code)):
        # Python 3.13 loads two variables in one instruction.
        variables = each.argval if isinstance(each.argval, tuple) else (each.argval,)
        if "FAST" in each.opname and code.co_varnames[0] in variables:
            if variables[:-1] == code.co_varnames[:1] or following.opname not in (
                *_ATTRIBUTE_LOADS,
                "STORE_ATTR",
            ):
                return None
            names += [following.argval] * (following.opname != "STORE_ATTR")
    return tuple(dict.fromkeys(names))


def instructions_in(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions_in(constant)


def _constants(value: Any) -> Iterator[Any]:
    if isinstance(value, CodeType | tuple):
        for item in value if isinstance(value, tuple) else value.co_consts:
            yield from _constants(item)
    else:
        yield value


def cells(function: FunctionType) -> dict[str, CellType]:
    closure = function.__closure__
    return dict(zip(function.__code__.co_freevars, closure, strict=True)) if closure else {}


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def free_values(function: FunctionType) -> dict[str, Any]:
    """The present value of each global and closure variable that the function reads."""
    space = function.__globals__
    values = {name: space.get(name, UNBOUND) for name in scan(function.__code__).globals}
    return values | {name: contents(cell) for name, cell in cells(function).items()}


def with_values(function: FunctionType, code: CodeType, values: dict[str, Any]) -> FunctionType:
    """A copy of the function, with this code, in which these variables have these values."""
    own, space = cells(function), function.__globals__
    if replaced := {name: value for name, value in values.items() if name not in own}:
        space = space | replaced
    closure = tuple([CellType(values[name]) if name in values else own[name] for name in own])
    return FunctionType(code, space, function.__name__, None, closure)
