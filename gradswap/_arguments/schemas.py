"""What ATen's schemas tell about torch's builtin functions, which have no Python signature."""

from typing import Any, NamedTuple

import torch

from gradswap._names import name_of
from gradswap._runtime import internals

_NUMPY_NAMES = {"dim": "axis", "keepdim": "keepdims"}  # which torch accepts too


class Builtin(NamedTuple):
    positional: tuple[str, ...] = ()  # of the longest overload
    keywords: tuple[str, ...] = ()  # of any overload
    required: int = 0  # positional arguments of the shortest overload
    unary: bool = False  # like `tanh` and unlike `mul`


def describe_builtin(function: Any) -> Builtin:
    operator: Any = getattr(torch.ops.aten, name_of(function).lstrip("_"), None)
    owner = (
        getattr(function, "__module__", None) or getattr(function, "__objclass__", type).__module__
    )
    if not owner.startswith("torch") or not callable(getattr(operator, "overloads", None)):
        return Builtin()
    schemas = [internals.schema_of(getattr(operator, name)) for name in operator.overloads()]
    overloads = [
        schema.arguments
        for schema in schemas
        if any("Tensor" in str(each.type) for each in schema.arguments)
        and not any(each.is_out for each in schema.arguments)
    ]
    positional = [[each for each in overload if not each.kwarg_only] for overload in overloads]
    names = {each.name for overload in overloads for each in overload[1:]}
    return Builtin(
        tuple(
            "input" if each.name == "self" else each.name
            for each in max(positional, key=len, default=())
        ),
        tuple(sorted(names | {_NUMPY_NAMES.get(name, name) for name in names})),
        min(
            (sum(not each.has_default_value() for each in overload) for overload in positional),
            default=0,
        ),
        all(sum("Tensor" in str(each.type) for each in overload) == 1 for overload in overloads),
    )
