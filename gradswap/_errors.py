"""The library's error type, and how its messages name things."""

from functools import partial
from typing import Any


class GradSwapError(RuntimeError):
    """Base of every error that gradswap raises itself."""


def name_of(function: Any) -> str:
    """A short name for any callable."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def listing(names: Any) -> str:
    return ", ".join([f"`{name}`" for name in names]) or "none"
