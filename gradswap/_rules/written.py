"""What the rules share that take a function from the user."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradswap._arguments.parameters import KEYWORD_ONLY, names_in, read_signature
from gradswap._arguments.tree import entries, map_leaves
from gradswap._errors import GradSwapError
from gradswap._names import listing, public
from gradswap._protocol.call import BaseCall


def require_function(function: Any, rule: str, example: str) -> None:
    if not callable(function):
        raise GradSwapError(
            f"{rule} needs a function, but got a {type(function).__name__}. Write {rule}({example})."
        )


def extras_in(function: Any, *offered: str) -> tuple[str, ...]:
    """Those of these names that the function asks for, as keyword-only parameters."""
    return tuple(
        name for name in names_in(read_signature(function)[0], KEYWORD_ONLY) if name in offered
    )


def by_name(call: BaseCall, returned: Any, what: str) -> dict[str, Any]:
    """Sort out one result, a tuple with one for each served argument, or a dict by name."""
    names, items = call.names, entries(returned)
    if items is None or (len(names) == 1 and _mirrors(items, call, names[0])):
        return {names[0]: returned}
    if isinstance(returned, dict) and (
        returned.keys() <= {*names} or returned.keys() <= call.arguments.keys()
    ):
        return returned
    if isinstance(returned, tuple | list) and len(returned) == len(names):
        return dict(zip(names, returned, strict=True))
    raise GradSwapError(
        f"{call.title}: expected one {what} for each of {listing(names)}, but got a "
        f"{type(returned).__name__} with entries {list(items)}. Return them in that order, with "
        "no entry for other arguments, or in a dict by name."
    )


def _mirrors(items: dict[Any, Any], call: BaseCall, name: str) -> bool:
    """Whether these are the entries of the one served argument, and not a wrapper around them."""
    own = None if name in call.served else entries(call.arguments[name])
    if own is None or own.keys() != items.keys():
        return False
    return len(items) > 1 or entries(next(iter(items.values()))) is None


def zeros_like(argument: Any) -> Any:
    def zeros(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return torch.zeros_like(leaf)
        return np.zeros_like(leaf) if isinstance(leaf, np.ndarray) else None

    return map_leaves(zeros, argument)


@public("gradswap.storage")
def load_rule(factory: Callable[..., Any], args: list[Any], keywords: dict[str, Any]) -> Any:
    return factory(*args, **keywords)
