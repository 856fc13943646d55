"""Takes a call past Dynamo, which must not look into it, to code that the tracers below can follow."""

import itertools
import weakref
from collections.abc import Sequence
from enum import Enum
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradswap._arguments.outputs import Layout, convert
from gradswap._arguments.plan import Share, share_of
from gradswap._arguments.planner import make_plan
from gradswap._arguments.tree import unflatten
from gradswap._errors import GradSwapError
from gradswap._protocol.call import Call
from gradswap._protocol.exact import Exact
from gradswap._runtime import internals
from gradswap._state.reach import Reach
from gradswap._transforms import exact_job as _evaluation
from gradswap._transforms import rule_job as _attachment
from gradswap._transforms.template import Array, Attribute, held

_LITERALS = (str, bytes, complex, slice, range, Enum, torch.dtype, torch.device)


class _CompileError(GradSwapError, AssertionError):
    """Dynamo wraps every other exception, or falls back without a word."""


@internals.trace_time
def refuse(message: str) -> NoReturn:
    raise _CompileError(message)


def evaluate(call: Call, like: Tensor | None) -> None:
    """Fill in the call's result from an opaque run of the exact function."""
    if is_dynamo_compiling():
        structure, tensors = _cross(call, None, None, call.leaves, like)
    else:
        structure, tensors = _evaluation.evaluate(call.exact, call.plan, call.leaves, like)
    tree, skeleton = structure
    remaining = iter(tensors)
    result = unflatten(tree, iter([next(remaining) if each is ... else each for each in skeleton]))
    call.finish(*convert(result, call.leaves, call.exact.name))


def attach(rule: Any, call: Call, share: Share) -> Sequence[Tensor]:
    if is_dynamo_compiling():
        return _cross(call, rule, share, [*call.leaves, *call.results], None)[1]
    return _attachment.attach(rule, call, share)


def _cross(
    call: Call, rule: Any, share: Share | None, items: Sequence[Any], like: Tensor | None
) -> Any:
    kinds, fixed = "", []
    flowing: list[Any] = []
    for item in items:
        if isinstance(item, np.ndarray):
            kinds += "a"
            flowing.append(torch.from_numpy(item))
        elif isinstance(item, (Tensor, int, float)):
            kinds += "t"
            flowing.append(item)
        else:
            literal = item is None or isinstance(item, _LITERALS)
            kinds += "o"
            fixed.append((item,) if literal else id(item))
    layout = None if rule is None else (call.layout.tree, call.layout.floating)
    part = None if share is None else (share.rule, share.title, share.owned)
    handle = _open(
        id(call.exact),
        0 if rule is None else id(rule),
        call.plan.signature,
        part,
        layout,
        kinds,
        *fixed,
    )
    for index, name in _attributes_read(handle):
        owner = call.exact.owner if index < 0 else items[index]
        flowing.append(getattr(owner, name))
    tensors = _pass(handle, like, *flowing)
    return getattr(call.exact, _outcome(handle)), tensors


class _Crossing:
    def __init__(
        self,
        exact: Exact,
        rule: Any,
        signature: Any,
        part: Any,
        layout: Any,
        kinds: str,
        *fixed: Any,
    ) -> None:
        self.exact, self.rule, self.fixed = (
            held(exact),
            held(rule),
            list(map(held, fixed)),
        )
        self.plan, self.layout, self.kinds = make_plan(exact.sealed.spec, signature), layout, kinds
        self.share = part and share_of(self.plan, *part)
        self.outcome: Any = ()

        objects = dict(
            zip([at for at, kind in enumerate(kinds) if kind == "o"], fixed, strict=True)
        )
        function = getattr(rule, "function", exact.function)
        reach = Reach(function, [("self", each) for each in objects.values()])
        places = {id(each): at for at, each in (objects | {-1: exact.owner}).items()}
        self.attributes = [
            (places[id(owner)], name, held(owner))
            for _, owner, name in reach.read_attributes()
            if id(owner) in places and isinstance(getattr(owner, name), Tensor | int | float)
        ]

    def run(self, like: Tensor | None, flowing: Sequence[Any]) -> Sequence[Tensor]:
        values, fixed = iter(flowing), iter(self.fixed)
        items = [next(fixed)() if kind == "o" else next(values) for kind in self.kinds]
        items = [
            Array(item) if kind == "a" else item
            for kind, item in zip(self.kinds, items, strict=True)
        ]
        attributes = [Attribute(owner, name, next(values)) for _, name, owner in self.attributes]
        if self.share is None:
            self.outcome, tensors = _evaluation.evaluate(
                self.exact(), self.plan, [*items, *attributes], like
            )
            return tensors
        count = len(self.plan.paths)
        call = Call(self.exact(), self.plan, items[:count])
        call.finish(items[count:], Layout(*self.layout))
        return _attachment.attach(self.rule(), call, self.share, attributes)


_crossings: dict[int, _Crossing] = {}
_handles = itertools.count()


@internals.trace_time
def _open(
    exact_id: int, rule_id: int, signature: Any, part: Any, layout: Any, kinds: str, *fixed: Any
) -> int:
    exact, rule = internals.by_id(exact_id), internals.by_id(rule_id) if rule_id else None
    objects = [each[0] if isinstance(each, tuple) else internals.by_id(each) for each in fixed]
    torch.compiler.allow_in_graph(_pass)  # not at import, which would load Dynamo
    handle = next(_handles)
    _crossings[handle] = _Crossing(exact, rule, signature, part, layout, kinds, *objects)
    weakref.finalize(exact, _crossings.pop, handle)
    return handle


@internals.trace_time
def _attributes_read(handle: int) -> tuple[tuple[int, str], ...]:
    return tuple((index, name) for index, name, _ in _crossings[handle].attributes)


def _pass(handle: int, like: Tensor | None, *flowing: Any) -> tuple[Tensor, ...]:
    crossing = _crossings[handle]
    try:
        return tuple(crossing.run(like, flowing))
    except GradSwapError as error:
        if not internals.faking():
            raise
        crossing.outcome = str(error)  # Dynamo would bury it in an error of its own
        return ()


@internals.trace_time
def _outcome(handle: int) -> str:
    """The attribute that now holds the result's structure: Dynamo takes no types from a constant."""
    crossing = _crossings[handle]
    if isinstance(crossing.outcome, str):
        refuse(crossing.outcome)
    setattr(crossing.exact(), name := f"outcome{handle}", crossing.outcome)
    return name
