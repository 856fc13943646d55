"""One name for all the ways to write a torch operation: function, method, operator, in place."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradswap._arguments.parameters import names_in, read_signature

_ALIASES = dict(
    pair.split("=")
    for pair in """absolute=abs and=bitwise_and arccos=acos arccosh=acosh arcsin=asin arcsinh=asinh
    arctan=atan arctan2=atan2 arctanh=atanh clip=clamp concat=cat concatenate=cat data=detach divide=div
    expit=sigmoid fix=trunc floordiv=floor_divide gammaln=lgamma greater=gt greater_equal=ge
    invert=bitwise_not less=lt less_equal=le mod=remainder multiply=mul negative=neg not_equal=ne
    or=bitwise_or psi=digamma sgn=sign subtract=sub true_divide=div truediv=div""".split()
)
_BINARY = ("and", "div", "floordiv", "matmul", "mod", "or", "pow", "sub", "truediv")
_OPERATORS = {"__bool__": "truth", "__float__": "item", "__index__": "item", "__int__": "item"}


class Spelling(NamedTuple):
    name: str
    in_place: bool = False
    reflected: bool = False  # its first two arguments are the other way round


def spelling_of(function: Any) -> Spelling:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):  # a property
        held = getattr(function.__self__, "__name__", "")
        return Spelling(_ALIASES.get(held, held)) if name == "__get__" else Spelling("set", True)
    if name in _OPERATORS:
        return Spelling(_OPERATORS[name])
    name = name.partition(".")[0].removeprefix("special_")
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    reflected = function is Tensor.where
    if name.startswith("__") and name[2] in "ri" and name[3:-2] in _BINARY:
        name, in_place, reflected = name[3:], name[2] == "i", name[2] == "r"
    name = name.strip("_")
    return Spelling(_ALIASES.get(name, name), in_place, reflected)


def plain_form(function: Any) -> Callable[..., Any]:
    """The function out of place, with its arguments in the usual order, and the same bits."""
    name, in_place, reflected = spelling_of(function)
    if reflected:
        return lambda input, other, *rest: function(other, input, *rest)
    if in_place or function.__name__ == "__get__":
        homes = (Tensor, torch, torch.nn.functional)
        function = next((getattr(home, name) for home in homes if hasattr(home, name)), None)
        if function is None:
            return lambda *args, **kwargs: NotImplemented
    # A first parameter named `self` would be taken for an object, and not an argument.
    return partial(function) if names_in(read_signature(function)[0])[:1] == ["self"] else function
