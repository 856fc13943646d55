"""Which modules of a model read a weight: its owner, and those whose code reaches into the owner."""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import FunctionType
from typing import Any

from torch import nn

from gradswap._state.code import free_values, instructions_in, scan
from gradswap._state.reach import Reach

_DESCRIPTIONS = frozenset("device dim dtype ndim numel requires_grad shape size".split())
_CONTAINERS = (nn.ParameterList, nn.ParameterDict)


def readers(model: nn.Module, path: str) -> Iterator[nn.Module]:
    """For the full name of a parameter. `nn.MultiheadAttention` reads `out_proj.weight`, say."""
    *steps, name = path.split(".")
    line = [model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps) + 1)]
    ancestors = [each for each in line if type(each).forward is not nn.Module.forward]
    if ancestors and (ancestors[-1] is line[-1] or isinstance(line[-1], _CONTAINERS)):
        yield ancestors.pop()
    for each in ancestors:
        kind: Any = type(each)
        # The encoder looks at its first layer's weights, and computes nothing with them.
        if kind is not nn.TransformerEncoder and not {
            (steps[-1], name),
            (None, name),
        }.isdisjoint(_reads(kind)):
            yield each


def is_idle(reader: nn.Module) -> bool:
    """torch's encoder layer reads its children's weights only on its fused path, in evaluation."""
    return type(reader) is nn.TransformerEncoderLayer and reader.training


def may_checkpoint(reader: nn.Module) -> bool:
    """Whether a part of its forward may run again in backward."""
    kind: Any = type(reader)
    codes = [scan(each.__code__) for each in _functions(kind)]
    names = [name for code in codes for name in (*code.globals, *code.attributes)]
    names += [
        getattr(each, "__name__", "")
        for f in _functions(kind)
        for each in free_values(f).values()
        if inspect.isfunction(each)
    ]
    return any("checkpoint" in name.lower() for name in names)


def writes_through_data(reader: nn.Module, name: str) -> bool:
    """As in `self.weight.data.clamp_(-1, 1)`, which leaves no trace to check for."""
    kind: Any = type(reader)
    for function in _functions(kind):
        words = [each.argval for each in instructions_in(function.__code__)]
        for first, second, third in zip(words, words[1:], words[2:], strict=False):
            is_write = (
                str(third).endswith("_") or "data" in scan(function.__code__).stored_attributes
            )
            if (first, second) == (name, "data") and is_write:
                return True
    return False


@lru_cache(maxsize=256)
def _reads(kind: Any) -> frozenset[tuple[str | None, str]]:
    """(the attribute before it, or None if that could be any) for each one that `forward` reads."""
    return frozenset(read for each in _functions(kind) for read in _attributes(each))


@lru_cache(maxsize=256)
def _functions(kind: Any) -> frozenset[FunctionType]:
    """A class's `forward`, and the methods and helpers that it may call."""
    functions, pending = set[FunctionType](), [kind.forward]
    while pending:
        start = pending.pop()
        reach = Reach(start)
        new = {inspect.unwrap(start), *reach.functions} - functions
        functions |= {each for each in new if inspect.isfunction(each)}
        names = {name for each in new & functions for name in each.__code__.co_names}
        methods = [
            vars(base)[name]
            for base in kind.__mro__
            if base is not nn.Module
            for name in names & set(vars(base))
        ]
        methods = [each.fget if isinstance(each, property) else each for each in methods]
        pending += [
            each
            for each in methods
            if inspect.isfunction(each) and inspect.unwrap(each) not in functions
        ]
    return frozenset(functions)


def _attributes(function: FunctionType) -> Iterator[tuple[str | None, str]]:
    code: list[dis.Instruction] = list(instructions_in(function.__code__))
    for before, each, after in zip(code, code[1:], code[2:], strict=False):
        if each.opname == "LOAD_CONST" and isinstance(each.argval, str):  # for getattr
            yield None, each.argval
        elif each.opname == "LOAD_ATTR" and str(after.argval) not in _DESCRIPTIONS:
            if before.opname == "LOAD_ATTR":
                yield before.argval, each.argval
            elif before.argval != "self":
                yield None, each.argval
