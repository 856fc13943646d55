"""What follows from a call's signature alone: which rule serves which tensor, and what it reads.

A plan is plain data. It holds no function and no tensor, so one cache serves the whole program,
and torch.compile takes it as a constant. A call's *values* are its arguments in the order given,
and its *leaves* are what they hold once containers are taken apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gradswap._arguments.parameters import Parameters, Selection
from gradswap._arguments.schemas import Builtin
from gradswap._arguments.tree import Tree, flatten, is_immutable, unflatten_each

PLAIN_TENSORS = (Tensor, nn.Parameter)

# What a leaf is. A subclass may behave differently later, so it counts as mutable.
FLOATING, INTEGER, FLOATING_SUBCLASS, INTEGER_SUBCLASS, CONSTANT, ARRAY, OBJECT = range(7)

# The keywords of a call, the structure of each value, and the kind of each leaf.
Signature = tuple[tuple[str, ...], tuple[Tree, ...], tuple[int, ...]]


class RuleSpec(NamedTuple):
    """One decorator's rule, described without referring to it. See `Traits`."""

    name: str
    wrt: tuple[str | int, ...] | None
    has_function: bool
    parameters: Parameters  # of that function, less those that the rule fills in
    builtin: Builtin
    after_self: bool  # what the rule fills in comes after a first parameter named `self`
    has_stand_in: bool
    observes: bool
    reads_output: bool
    reruns: bool
    native: bool
    first_only: bool
    reads_arguments: bool
    reads_all: bool  # even the arguments that its function does not take


@dataclass(frozen=True, eq=False)
class Spec:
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


# One object for equal specs, so that like blocks of a model share their plans and compilations.
shared_spec = lru_cache(maxsize=1024)(Spec)

UNSERVED = -1  # in place of a rule's index, for the arguments that no rule serves


class RulePlan(NamedTuple):
    """One rule's part in a call. The numbers index the call's leaves, unless a comment differs."""

    rule: int  # an index into the spec's rules
    title: str  # for messages
    served: tuple[int, ...]  # floating tensors whose gradient it supplies
    served_values: tuple[int, ...] = ()  # the values that hold them
    tensors: tuple[int, ...] = ()  # tensors that it reads
    unserved: tuple[int, ...] = ()  # floating tensors that it reads and does not serve
    others: tuple[int, ...] = ()  # other leaves that it reads
    selection: Selection = Selection((), ())  # how its function is called
    in_order: bool = False  # the selection is just the leaves
    mutable: bool = False  # it reads an argument that could change before backward


class Plan(NamedTuple):
    signature: Signature
    key: str  # the signature as text
    names: tuple[str, ...]  # of the values
    default_names: tuple[tuple[str, int], ...]  # arguments left out, and the index of each default
    spans: tuple[tuple[int, int], ...]  # each value's range of leaves
    paths: tuple[str, ...]  # of the leaves
    nested: bool
    selection: Selection  # how the exact function is called
    freezes: bool  # a rule reads mutable arguments in backward
    tensors: tuple[int, ...]
    batched: tuple[int, ...]  # the tensors that `batching` speaks of
    watched: tuple[int, ...]  # tensors that a rule reads after the exact function has run
    parts: tuple[RulePlan, ...]
    observed: tuple[RulePlan, ...]  # those whose rule observes
    saves_outputs: bool
    reruns: bool  # a rule runs the exact function again
    has_objects: bool  # an argument, other than `self`, through which code could reach a tensor
    native: tuple[int, ...] | None  # tensors that keep the function's own gradient, if it is used
    zeros_if_constant: bool  # a native rule asked for that gradient, and not just `wrt`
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
