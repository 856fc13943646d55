"""Takes a call past Dynamo, which must not look into it, to code that the tracers below can follow.

The call is split in two: tensors and numbers flow through the graph, and the rest waits in a
`_Crossing`, which the graph knows by a number.
"""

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
from gradswap._arguments.plan import PLAIN_TENSORS, RulePlan
from gradswap._arguments.planner import make_plan
from gradswap._arguments.tree import unflatten
from gradswap._errors import GradSwapError
from gradswap._protocol.exact import Exact
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer
from gradswap._runtime import dynamo, internals
from gradswap._state.reach import Reach
from gradswap._transforms import exact_job, rule_job
from gradswap._transforms.template import TracedArray, held

_LITERALS = (str, bytes, complex, slice, range, Enum, torch.dtype, torch.device)
_FLOWS, _ARRAY, _WAITS = range(3)


class _CompileError(GradSwapError, AssertionError):
    """Dynamo wraps every other exception, or falls back without a word."""


@internals.trace_time
def refuse(message: str) -> NoReturn:
    raise _CompileError(message)


@internals.trace_time
def mark() -> str:
    """Where the trace stands now."""
    return dynamo.last_node()


@internals.trace_time
def imitated_numpy(mark: str) -> bool:
    """Whether, since the mark, Dynamo has run its own NumPy on anything but constants."""
    constants: set[Any] = set()
    for node in reversed(dynamo.nodes_since(mark)):
        if constants.issuperset(node.all_input_nodes):
            constants.add(node)
        elif dynamo.imitates_numpy(node):
            return True
    return False


def evaluate(call: FlatCall, like: Tensor | None) -> None:
    """Fill in the call's result from an opaque run of the exact function."""
    if is_dynamo_compiling():
        handle, tensors = _cross("evaluate", call, None, None, like)
        structure = getattr(call.exact, _leave_structure(handle))
    else:
        structure, tensors = exact_job.evaluate(call, like)
    tree, skeleton = structure
    remaining = iter(tensors)
    result = unflatten(tree, iter([next(remaining) if each is ... else each for each in skeleton]))
    call.finish(*convert(result, call.leaves, call.exact.name))


def attach(call: FlatCall, layer: Layer, part: RulePlan) -> Sequence[Tensor]:
    if is_dynamo_compiling():
        return _cross("attach", call, layer, part, None)[1]
    return rule_job.attach(call, layer, part)


def observe(call: FlatCall, layer: Layer, part: RulePlan) -> None:
    if is_dynamo_compiling():
        _cross("observe", call, layer, part, None)
    else:
        rule_job.observe(call, layer, part)


def _cross(
    task: str, call: FlatCall, layer: Layer | None, part: RulePlan | None, like: Tensor | None
) -> tuple[int, Sequence[Tensor]]:
    kinds, waiting = [], []
    flowing: list[Any] = []
    for item in call.leaves if part is None else [*call.leaves, *call.results]:
        if isinstance(item, np.ndarray):
            kinds.append(_ARRAY)
            flowing.append(torch.from_numpy(item))
        elif isinstance(item, (Tensor, int, float)):
            kinds.append(_FLOWS)
            flowing.append(item)
        else:
            kinds.append(_WAITS)
            waiting.append((item,) if item is None or isinstance(item, _LITERALS) else id(item))
    # Dynamo passes on only plain tuples as constants.
    rule = None if part is None else (id(layer), part.rule, part.title, part.served)
    layout = None if part is None else (call.layout.tree, call.layout.floating)
    handle = _open(task, id(call.exact), call.plan.signature, rule, layout, tuple(kinds), *waiting)
    tensors = _pass(handle, like, *flowing)
    _raise_failure(handle)
    return handle, tensors


class _Crossing:
    structure: Any = None  # of the exact result, once the tracers below have found it
    failure = ""

    def __init__(
        self,
        task: str,
        exact: Exact,
        signature: Any,
        rule: Any,
        layout: Any,
        kinds: Any,
        waiting: Any,
    ) -> None:
        self.task, self.exact, self.waiting = task, held(exact), list(map(held, waiting))
        self.plan, self.layout, self.kinds = make_plan(exact.spec, signature), layout, kinds
        functions = [exact.function]
        if rule is not None:
            layer, part = internals.by_id(rule[0]), RulePlan(*rule[1:])
            self.layer = held(layer)
            self.part = next((each for each in self.plan.parts if each[:3] == part[:3]), part)
            functions = [layer.function, *functions[: layer.traits.reruns]]
        paths = [path for path, kind in zip(self.plan.paths, kinds, strict=False) if kind == _WAITS]
        _require_settled(Reach(tuple(functions), zip(paths, waiting, strict=False)), exact.name)

    def run(self, like: Tensor | None, flowing: Sequence[Any]) -> Sequence[Tensor]:
        values, waiting = iter(flowing), iter(self.waiting)
        items = [
            next(waiting)()
            if kind == _WAITS
            else TracedArray(next(values))
            if kind == _ARRAY
            else next(values)
            for kind in self.kinds
        ]
        count = len(self.plan.paths)
        call = FlatCall(self.exact(), self.plan, items[:count])
        if self.task == "evaluate":
            self.structure, tensors = exact_job.evaluate(call, like)
            return tensors
        call.finish(items[count:], Layout(*self.layout))
        return getattr(rule_job, self.task)(call, self.layer(), self.part)


def _require_settled(reach: Reach, name: str) -> None:
    """A compiled graph applies its changes to Python's state only when it has finished."""
    assigned = dynamo.pending_assignments()
    written = {tensor.untyped_storage().data_ptr() for tensor in dynamo.pending_writes()}
    for slot in reach.slots:
        value, holder = slot.value, id(slot.holder)
        memory = value.untyped_storage().data_ptr() if type(value) in PLAIN_TENSORS else None
        memory = value.ctypes.data if isinstance(value, np.ndarray) else memory
        if (holder, slot.key) in assigned or (holder, ...) in assigned or memory in written:
            refuse(
                f"`{name}`: `{slot.path}` is changed inside the compiled code, where this function "
                "would still see its old value. Pass it as an argument."
            )


_crossings: dict[int, _Crossing] = {}
_handles = itertools.count()


@internals.trace_time
def _open(
    task: str, exact_id: int, signature: Any, rule: Any, layout: Any, kinds: Any, *waiting: Any
) -> int:
    exact = internals.by_id(exact_id)
    objects = [each[0] if isinstance(each, tuple) else internals.by_id(each) for each in waiting]
    torch.compiler.allow_in_graph(_pass)  # not at import, which would load Dynamo
    handle = next(_handles)
    _crossings[handle] = _Crossing(task, exact, signature, rule, layout, kinds, objects)
    weakref.finalize(exact, _crossings.pop, handle)
    return handle


def _pass(handle: int, like: Tensor | None, *flowing: Any) -> tuple[Tensor, ...]:
    crossing = _crossings[handle]
    try:
        return tuple(crossing.run(like, flowing))
    except GradSwapError as error:
        if not internals.faking():
            raise
        crossing.failure = str(error)  # Dynamo would bury it in an error of its own
        return ()


@internals.trace_time
def _raise_failure(handle: int) -> None:
    if failure := _crossings[handle].failure:
        refuse(failure)


@internals.trace_time
def _leave_structure(handle: int) -> str:
    """Put the result's structure in an attribute, and name it.

    It holds types, which Dynamo can read from an object and cannot take from a constant.
    """
    crossing = _crossings[handle]
    setattr(crossing.exact(), name := f"structure{handle}", crossing.structure)
    return name
