"""How messages and pickles name things."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


def name_of(function: Any) -> str:
    """A short name for any callable."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def listing(names: Any) -> str:
    return ", ".join([f"`{name}`" for name in names]) or "none"


def public(module: str) -> Callable[[T], T]:
    """Have pickles find a function or class in a public module, so that its file is free to move."""

    def publish(thing: T) -> T:
        thing.__module__ = module
        return thing

    return publish
