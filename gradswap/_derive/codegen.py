"""Turns a graph into a Python function that allocates as little as it can."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from gradswap._derive.trace import WIDE, Meta
from gradswap._runtime import internals

# torch's Python functions parse their arguments faster than `torch.ops` does.
_BINDINGS = frozenset(
    "abs add atan cos div exp ge gt le log lt mul neg pow reciprocal sgn sigmoid sin sqrt sub "
    "tanh where".split()
)


def to_python(graph: fx.Graph) -> tuple[Callable[..., Any], str]:
    """The graph as a function that writes each pointwise result over a temporary that has just died.

    The text beside it is equal only for equal functions.
    """
    space: dict[str, Any] = {}
    names = {node: f"v{index}" for index, node in enumerate(graph.nodes)}
    last_use = {source: node for node in graph.nodes for source in node.all_input_nodes}

    def spell(value: Any) -> str:
        """Only generated names reach the source: every constant goes through `space`."""
        if isinstance(value, fx.Node):
            return names[value]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(spell, value))}]"
        space[name := f"c{len(space)}"] = value
        return name

    lines = [
        f"def derived({', '.join(names[node] for node in graph.find_nodes(op='placeholder'))}):"
    ]
    for node in graph.nodes:
        if node.op == "call_function":
            dying = [source for source in node.all_input_nodes if last_use[source] is node]
            kernel, args, kwargs = _lower(node, dying)
            arguments = [
                *map(spell, args),
                *[f"{key}={spell(value)}" for key, value in kwargs.items()],
            ]
            lines.append(f"{names[node]} = {spell(kernel)}({', '.join(arguments)})")
            lines += [f"del {names[source]}" for source in dying]
        elif node.op == "output":
            lines.append(f"return {spell(node.args[0])}")
    constants = [each.tolist() if isinstance(each, Tensor) else each for each in space.values()]
    exec(source := "\n    ".join(lines), space)
    return space.pop("derived"), f"{source}{constants}"


def _lower(node: fx.Node, dying: list[fx.Node]) -> tuple[Any, Any, dict[str, Any]]:
    """The quickest callable for a node, with its arguments."""
    target: Any = node.target
    args: Any = node.args
    kwargs: dict[str, Any] = dict(node.kwargs)
    if target is operator.getitem:
        return target, args, kwargs
    meta, name = node.meta.get("tensor"), target.overloadpacket.__name__
    if meta is None:  # several results
        return internals.kernel_of(target), args, kwargs
    spare = [each for each in dying if each.meta.get("temporary") and each.meta["tensor"] == meta]
    if name in _BINDINGS:
        if name in ("add", "sub", "mul", "div") and _is_wide_with_number(args, meta):
            # A number would be wrapped and cast on every call.
            args = (args[0], torch.tensor(args[1], dtype=meta.dtype, device="cpu"), *args[2:])
        return getattr(torch, name), args, kwargs | ({"out": spare[0]} if spare else {})
    if spare and (out := _safe_out_argument(target, args, meta)):
        overload = getattr(
            target.overloadpacket, out if out in target.overloadpacket.overloads() else "out"
        )
        return internals.kernel_of(overload), args, kwargs | {out: spare[0]}
    return internals.kernel_of(target), args, kwargs


def _is_wide_with_number(args: Any, meta: Meta) -> bool:
    same = isinstance(args[0], fx.Node) and args[0].meta["tensor"].dtype is meta.dtype
    return (
        same and type(args[1]) in (int, float) and meta.dtype in WIDE and meta.device.type == "cpu"
    )


def _safe_out_argument(target: Any, args: Any, meta: Meta) -> str | None:
    """The keyword through which the operator may write over one of its own inputs."""
    name = target.overloadpacket.__name__
    if name in ("_softmax", "_softmax_backward_data"):  # the CPU kernels finish a row at a time
        by_rows = args[-2] in (-1, len(meta.shape) - 1) and meta.strides[-1:] == (1,)
        out = "out" if name == "_softmax" else "grad_input"
        return out if by_rows and meta.device.type == "cpu" else None
    has_out = "grad_input" in target.overloadpacket.overloads()
    return "grad_input" if has_out and torch.Tag.pointwise in target.tags else None
