"""Everything that follows from a call's signature alone: which rule owns which tensor, and gets what.

A plan is plain data. It holds no function and no tensor, so one cache serves the whole program,
and torch.compile takes it as a constant.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gradswap._arguments.parameters import (
    Parameters,
    Selection,
    call_with,
)
from gradswap._arguments.schemas import Builtin
from gradswap._arguments.tree import Tree, flatten, unflatten_each
from gradswap._state.capture import is_immutable

PLAIN_TENSORS = (Tensor, nn.Parameter)

# What a leaf is. A subclass may behave differently later, so it counts as mutable.
FLOATING, INTEGER, FLOATING_SUBCLASS, INTEGER_SUBCLASS, CONSTANT, ARRAY, OBJECT = range(7)

# The keywords of a call, the structure of each value, and the kind of each leaf.
Signature = tuple[tuple[str, ...], tuple[Tree, ...], tuple[int, ...]]


class RuleSpec(NamedTuple):
    name: str
    owns: str  # without wrt: the arguments it "receives", the "first" floating one, "all", or "native"
    reads: str  # what it needs: the arguments "matched" to it, "all", or "none"
    parameters: Parameters
    builtin: Builtin
    wrt: tuple[str | int, ...] | None


class Spec(NamedTuple):
    """A decorated function, described without referring to it. Rules run from outer to inner."""

    name: str
    parameters: Parameters
    builtin: tuple[str, ...]  # its positional names, if it is a torch builtin
    unset: tuple[str, ...]  # parameters whose default is None
    documented: tuple[str, ...]  # the rules' parameter names that a builtin's docstring mentions
    hidden: tuple[str, ...]  # NumPy's own defaults, such as `out`, which mean nothing to torch code
    mutable_defaults: tuple[str, ...]
    method: bool
    numpy: bool
    batched: tuple[str, ...] | None
    rules: tuple[RuleSpec, ...]


class Share(NamedTuple):
    """One rule's part in a call. All numbers index the call's leaves."""

    rule: int  # -1 stands for the arguments that no rule receives
    title: str
    owned: tuple[int, ...]  # floating tensors whose gradient it supplies
    tensors: tuple[int, ...]  # tensors that it reads
    foreign: tuple[int, ...]  # floating tensors that it reads and does not own
    others: tuple[int, ...]  # other leaves that it reads
    defaults: tuple[int, ...]  # the exact function's defaults that it reads
    sources: tuple[int, ...]  # the values that hold `owned`
    selection: Selection
    in_order: bool  # the selection is just the leaves
    mutable: str  # an argument that it reads and that could change before backward
    description: str  # equal for shares that call a rule's function in the same way


class Plan(NamedTuple):
    signature: Signature
    description: str
    names: tuple[str, ...]  # of the values
    spans: tuple[tuple[int, int], ...]  # each value's range of leaves
    paths: tuple[str, ...]  # of the leaves
    nested: bool
    selection: Selection  # the exact function's
    freezes: bool  # a rule reads mutable arguments in backward
    tensors: tuple[int, ...]
    batched: tuple[int, ...]
    watched: tuple[int, ...]  # tensors that a rule reads after the exact function has run
    shares: tuple[Share, ...]
    own: (
        tuple[int, ...] | None
    )  # tensors that keep the function's own gradient, if it is differentiated
    native: bool
    tensorless: bool  # a call on arrays or numbers alone


def is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def describe(
    values: Sequence[Any], keywords: tuple[str, ...], method: bool
) -> tuple[list[Any], Signature]:
    """The leaves of a call, and its signature."""
    leaves: list[Any] = []
    trees: list[Tree] = []
    for value in values:
        if method and not trees:  # `self` may be a dataclass, and its fields are not arguments
            leaves.append(value)
            trees.append(None)
        else:
            trees.append(flatten(value, leaves, whole=not is_dynamo_compiling()))
    return leaves, (keywords, tuple(trees), tuple([_kind(leaf) for leaf in leaves]))


def _kind(leaf: Any) -> int:
    if isinstance(leaf, Tensor):
        plain = is_dynamo_compiling() or type(leaf) in PLAIN_TENSORS
        return (FLOATING if is_floating(leaf) else INTEGER) + (0 if plain else 2)
    if isinstance(leaf, np.ndarray):
        return ARRAY
    if is_dynamo_compiling():
        return CONSTANT if leaf is None or isinstance(leaf, (int, float, str)) else OBJECT
    return CONSTANT if is_immutable(leaf) else OBJECT


def values_from(plan: Plan, leaves: Sequence[Any]) -> Sequence[Any]:
    return unflatten_each(plan.signature[1], leaves) if plan.nested else leaves


def call_rule(
    function: Any, plan: Plan, share: Share, leaves: Sequence[Any], defaults: Sequence[Any]
) -> Any:
    if share.in_order:
        return function(*leaves)
    return call_with(function, share.selection, [*values_from(plan, leaves), *defaults])


def refusal(title: str, leaves: tuple[int, ...]) -> Share:
    """The share that answers a request for these tensors' gradients with an error."""
    return Share(-1, title, leaves, (), (), (), (), (), Selection((), ()), False, "", "")


def share_of(plan: Plan, rule: int, title: str, owned: tuple[int, ...]) -> Share:
    """A share from its plain parts, which are all that Dynamo can pass on as constants."""
    return refusal(title, owned) if rule < 0 else next(s for s in plan.shares if s.rule == rule)


class Sealed:
    """A spec that Dynamo knows by identity, and does not look into."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec


# One object for equal specs, so that like blocks of a model share one compilation.
seal = lru_cache(maxsize=1024)(Sealed)
