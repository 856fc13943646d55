"""Turns a recorded backward into the one an expert would write: no dead code, and few passes."""

import math
from typing import Any

from torch import fx

from gradswap._derive.trace import WIDE, Meta, aten

_MUL, _DIV = (aten.mul.Tensor, aten.mul.Scalar), (aten.div.Tensor, aten.div.Scalar)
_LINEAR_IN_FIRST = (
    *_MUL,
    *_DIV,
    aten.neg.default,
    aten.sigmoid_backward.default,
    aten.tanh_backward.default,
)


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
    if meta is None or meta.dtype not in WIDE or not isinstance(source, fx.Node):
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
        if source.meta["temporary"] and len(source.users) == 1:
            source.meta["temporary"] = node.meta["temporary"]
            node.replace_all_uses_with(source)
        return
    link = node
    # Without this node the next ones could get other strides, on which a later view may rely.
    while len(link.users) == 1 and _is_row_major(source):
        (user,) = link.users
        linear = user.target in _LINEAR_IN_FIRST and (user.args[0] is link or user.target in _MUL)
        if not linear or user.args.count(link) > 1 or user.meta["tensor"] != node.meta["tensor"]:
            return
        if not all(map(_is_row_major, user.all_input_nodes)):
            return
        if (other := _factor(user)) is not None:
            user.target, user.args = aten.mul.Tensor, (link, factor * other)
        elif user.target in _MUL and user.args[0] is link and _is_scalar(user.args[1], node):
            scalar: Any = user.args[1]
            with node.graph.inserting_before(user):
                product = node.graph.call_function(aten.mul.Tensor, (scalar, factor))
            product.meta.update(scalar.meta, temporary=False)
            user.args = (link, product)
        else:
            link = user
            continue
        node.replace_all_uses_with(source)
        node.graph.erase_node(node)
        return


def _is_scalar(value: Any, beside: fx.Node) -> bool:
    meta = value.meta["tensor"] if isinstance(value, fx.Node) else None
    return meta is not None and not meta.shape and meta.dtype is beside.meta["tensor"].dtype


def _is_row_major(node: fx.Node) -> bool:
    strides = [stride for stride in node.meta["tensor"].strides if stride]
    return strides == sorted(strides, reverse=True)
