"""Nested containers as a flat list of leaves and a hashable structure.

torch's pytree leaves out unregistered dataclasses and subclasses, and takes apart containers
that must reach the user's function untouched.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gradswap._errors import GradSwapError

# None for a leaf, else (type, keys, subtrees, extras).
Tree = tuple[type, tuple[Any, ...], tuple[Any, ...], Any] | None

MAX_DEPTH = 100
_BUILTINS = (tuple, list, dict, OrderedDict)
_NEVER_CONTAINERS = (Tensor, nn.Module, np.ndarray, int, float, str, type(None))
_SCALARS = frozenset(
    [bool, int, float, complex, str, bytes, type(None), type(...), range, torch.dtype, torch.device]
)


def is_immutable(value: Any) -> bool:
    if type(value) in _SCALARS:
        return True
    if type(value) in (tuple, torch.Size):  # a subclass could have methods that read anything
        return all([is_immutable(item) for item in value])
    return isinstance(value, np.number | np.bool_)


def frozen(argument: Any) -> Any:
    """A copy of the arrays and containers in an argument; other objects stay as they are."""
    return map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, argument)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    leaves: list[Any] = []
    tree = flatten(value, leaves)
    return unflatten(tree, iter([function(leaf) for leaf in leaves]))


def entries(value: Any) -> dict[Any, Any] | None:
    """A container's items by index, key or field name; None for anything else."""
    if isinstance(value, _NEVER_CONTAINERS):
        return None
    if isinstance(value, dict):
        return value
    if isinstance(value, (tuple, list)):
        items: dict[Any, Any] = dict(enumerate(value))
        if hasattr(type(value), "_extra_fields"):  # SciPy's results carry attributes too
            items.update(vars(value))
        return items
    if hasattr(type(value), "__dataclass_fields__"):
        if is_dynamo_compiling() or not hasattr(value, "__dict__"):
            return {name: getattr(value, name) for name in type(value).__dataclass_fields__}
        return dict(vars(value))
    return None


def flatten(value: Any, leaves: list[Any], whole: bool = False, depth: int = 0) -> Tree:
    """Append the leaves. With `whole`, a container that holds no tensor is one leaf."""
    items = entries(value)
    if items is not None:
        if depth > MAX_DEPTH:
            raise GradSwapError(
                f"A {type(value).__name__} holds itself, or is nested more than {MAX_DEPTH} deep. "
                "Pass its tensors in a container without the cycle."
            )
        start = len(leaves)
        subtrees = tuple([flatten(item, leaves, whole, depth + 1) for item in items.values()])
        if not whole or any([isinstance(leaf, Tensor) for leaf in leaves[start:]]):
            return type(value), tuple(items), subtrees, _extras(value, items)
        del leaves[start:]
    leaves.append(value)
    return None


def _extras(value: Any, items: dict[Any, Any]) -> tuple[Any, dict[str, Any]] | None:
    """A defaultdict's factory and a subclass's own attributes. None if there is nothing unusual.

    A dict with keys other than strings and integers counts as unusual, so that it is never cached.
    """
    factory = value.default_factory if isinstance(value, defaultdict) else None
    attributes = {}
    if type(value) not in _BUILTINS and not is_dynamo_compiling():
        attributes = {
            name: each for name, each in getattr(value, "__dict__", {}).items() if name not in items
        }
    usual = not isinstance(value, dict) or all([type(key) in (str, int) for key in items])
    return None if usual and factory is None and not attributes else (factory, attributes)


def is_shareable(tree: Tree) -> bool:
    """Whether the tree may be a cache key: it holds no object, and no key like 1.0 that equals 1."""
    return tree is None or (tree[3] is None and all(map(is_shareable, tree[2])))


def is_builtin(tree: Tree) -> bool:
    """Whether the containers have no behaviour or state of their own."""
    return tree is None or (
        tree[0] in _BUILTINS and tree[3] is None and all(map(is_builtin, tree[2]))
    )


def leaves_of(value: Any) -> list[Any]:
    leaves: list[Any] = []
    flatten(value, leaves)
    return leaves


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    kind, keys, subtrees, extras = tree
    factory, attributes = extras or (None, None)
    built = _build(kind, keys, [unflatten(subtree, leaves) for subtree in subtrees], factory)
    if attributes:
        vars(built).update(attributes)
    return built


def _build(kind: Any, keys: tuple[Any, ...], items: list[Any], factory: Any) -> Any:
    if issubclass(kind, dict):
        mapping = dict(zip(keys, items, strict=True))
        return kind(factory, mapping) if issubclass(kind, defaultdict) else kind(mapping)
    if issubclass(kind, (tuple, list)) and not hasattr(kind, "_extra_fields"):
        return kind(*items) if hasattr(kind, "_make") else kind(items)
    # Built without __init__, which may validate or transform what it is given.
    count = len([key for key in keys if isinstance(key, int)])
    built = tuple.__new__(kind, items[:count]) if count else object.__new__(kind)
    for key, item in zip(keys[count:], items[count:], strict=True):
        if count:
            vars(built)[key] = item
        else:
            object.__setattr__(built, key, item)
    return built


def unflatten_each(trees: Sequence[Tree], leaves: Sequence[Any]) -> list[Any]:
    remaining = iter(leaves)
    return [unflatten(tree, remaining) for tree in trees]


def paths(tree: Tree, root: str) -> list[str]:
    """How Python code would spell each leaf."""
    if tree is None:
        return [root]
    return [
        path
        for key, subtree in zip(tree[1], tree[2], strict=True)
        for path in paths(subtree, root + _step(tree[0], key))
    ]


def align(tree: Tree, value: Any, root: str, complaint: str) -> list[Any]:
    """The parts of `value` at the tree's leaves. None stands for a whole subtree."""
    if tree is None:
        return [value]
    kind, keys, subtrees, _ = tree
    items = dict.fromkeys(keys) if value is None else entries(value)
    expected = [key for key in keys if isinstance(key, int) or not issubclass(kind, tuple)]
    if items is None or set(items) not in (set(expected), set(keys)):
        came = "" if items is None else f" with entries {list(items)}"
        raise GradSwapError(
            f"{complaint}: `{root}` should be a {kind.__name__} with entries {expected}, but is "
            f"a {type(value).__name__}{came}. Return the same structure."
        )
    return [
        leaf
        for key, subtree in zip(keys, subtrees, strict=True)
        for leaf in align(subtree, items.get(key), root + _step(kind, key), complaint)
    ]


def _step(kind: type, key: Any) -> str:
    return f"[{key!r}]" if issubclass(kind, dict) or isinstance(key, int) else f".{key}"
