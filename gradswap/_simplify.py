"""Turns a recorded backward into the one an expert would write: no dead code, few passes, few buffers."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from . import _torch
from ._trace import Meta, aten

_MUL, _DIV = (aten.mul.Tensor, aten.mul.Scalar), (aten.div.Tensor, aten.div.Scalar)
_LINEAR_IN_FIRST = (
    *_MUL,
    *_DIV,
    aten.neg.default,
    aten.sigmoid_backward.default,
    aten.tanh_backward.default,
)
# torch's Python functions parse their arguments faster than `torch.ops` does.
_BINDINGS = frozenset(
    "abs add atan cos div exp ge gt le log lt mul neg pow reciprocal sgn sigmoid sin sqrt sub tanh where".split()
)
_WIDE = (torch.float32, torch.float64)


def simplify(graph: fx.Graph) -> None:
    _prune(graph)
    for node in list(graph.nodes):
        _push_factor(node)
    _prune(graph)


def _prune(graph: fx.Graph) -> None:
    graph.eliminate_dead_code(lambda node: node.op != "call_function")


def _factor(node: fx.Node) -> float | None:
    """The constant that this node multiplies its first argument by, if that is all it does."""
    meta: Meta | None = node.meta.get("tensor")
    source: Any = node.args[0] if node.args else None
    if meta is None or meta.dtype not in _WIDE or not isinstance(source, fx.Node):
        return None
    if "tensor" not in source.meta or source.meta["tensor"].dtype is not meta.dtype:
        return None
    if node.target is aten.neg.default:
        return -1.0
    number: Any = node.args[-1]
    # Moving an extreme factor could overflow where the original did not.
    if (
        node.target in (*_MUL, *_DIV)
        and type(number) in (int, float)
        and 1e-4 <= abs(number) <= 1e4
    ):
        return number if node.target in _MUL else 1 / number
    return None


def _push_factor(node: fx.Node) -> None:
    """Merge a constant factor into the next one down a chain of linear steps: (g / a) * t * a is g * t."""
    if (factor := _factor(node)) is None:
        return
    source: Any = node.args[0]
    if math.isclose(factor, 1, rel_tol=1e-15) and source.meta["tensor"] == node.meta["tensor"]:
        if source.meta["owned"] and len(source.users) == 1:
            source.meta["owned"] = node.meta["owned"]
            node.replace_all_uses_with(source)
        return
    link = node
    # Without this node the next ones could get other strides, on which a later view may rely.
    while len(link.users) == 1 and _is_row_major(source) and _is_row_major(link):
        (user,) = link.users
        linear = user.target in _LINEAR_IN_FIRST and (user.args[0] is link or user.target in _MUL)
        if not linear or user.args.count(link) > 1 or user.meta["tensor"] != node.meta["tensor"]:
            return
        if (other := _factor(user)) is not None:
            user.target, user.args = aten.mul.Tensor, (link, factor * other)
            node.replace_all_uses_with(source)
            node.graph.erase_node(node)
            return
        link = user


def _is_row_major(node: fx.Node) -> bool:
    strides = [stride for stride in node.meta["tensor"].strides if stride]
    return strides == sorted(strides, reverse=True)


def to_python(graph: fx.Graph) -> Callable[..., Any]:
    """The graph as a function that writes each pointwise result over a temporary that has just died."""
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
    exec("\n    ".join(lines), space)
    return space.pop("derived")


def _lower(node: fx.Node, dying: list[fx.Node]) -> tuple[Any, Any, dict[str, Any]]:
    """The quickest callable for a node, with its arguments."""
    target: Any = node.target
    args, kwargs = node.args, dict(node.kwargs)
    if target is operator.getitem:
        return target, args, kwargs
    meta: Meta | None = node.meta.get("tensor")
    spare = [
        source for source in dying if source.meta.get("owned") and source.meta["tensor"] == meta
    ]
    name = target.overloadpacket.__name__
    if name in _BINDINGS and meta is not None:
        first = args[0].meta["tensor"] if isinstance(args[0], fx.Node) else None
        if name in ("add", "sub", "mul", "div") and type(args[1]) in (int, float) and first:
            if (
                first.dtype in _WIDE and first.device.type == "cpu"
            ):  # saves wrapping it on each call
                args = (args[0], torch.tensor(args[1], dtype=first.dtype, device="cpu"), *args[2:])
        return getattr(torch, name), args, kwargs | ({"out": spare[0]} if spare else {})
    if (
        spare
        and name in ("_softmax", "_softmax_backward_data")
        and meta
        and meta.device.type == "cpu"
    ):
        last = args[-2] in (-1, len(meta.shape) - 1) and meta.strides[-1:] == (
            1,
        )  # one row at a time
        if last:
            return (
                _torch.kernel_of(target.overloadpacket.out),
                args,
                {"out" if name == "_softmax" else "grad_input": spare[0]},
            )
    if spare and torch.Tag.pointwise in target.tags and name.endswith("_backward"):
        if "grad_input" in target.overloadpacket.overloads():
            return (
                _torch.kernel_of(target.overloadpacket.grad_input),
                args,
                kwargs | {"grad_input": spare[0]},
            )
    return _torch.kernel_of(target), args, kwargs
