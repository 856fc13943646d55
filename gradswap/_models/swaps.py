"""A torch function or a module's forward under a rule, with the dtypes that it has without one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradswap._arguments.outputs import is_live
from gradswap._arguments.plan import is_floating
from gradswap._arguments.tree import leaves_of, map_leaves
from gradswap._decoration.decorator import grad_from
from gradswap._errors import GradSwapError
from gradswap._state.undisturbed import undisturbed

from .carriers import carrying
from .spellings import plain_form, spelling_of

CHOICES = ("argmax", "argmin")


class FunctionSwap:
    def __init__(self, function: Any, rule: Any) -> None:
        self.function, self.exact = function, plain_form(function)
        self.name, self.in_place, self.reflected = spelling_of(function)
        self.swapped = grad_from(rule)(_marked(self.exact) if self.name in CHOICES else self.exact)
        self.dtypes: dict[Any, list[Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in leaves_of((args, kwargs)) if is_floating(each)]
        if not torch.is_grad_enabled() or not any(map(is_live, tensors)):
            return self.function(*args, **kwargs)
        if kwargs.pop("out", None) is not None:
            raise GradSwapError(f"`{self.name}` has no gradient with out=. Assign its result.")
        if self.reflected:
            args = (args[1], args[0], *args[2:])
        if kwargs.pop("inplace", False) or self.in_place:
            return tensors[0].copy_(self._call((tensors[0].clone(), *args[1:]), kwargs))
        return self._call(args, kwargs)

    def _call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.name in CHOICES:
            return self._choose(*args, **kwargs)
        key = tuple([_dtype_of(each) for each in (*args, *kwargs.values())])
        if key not in self.dtypes:  # a decorated function turns integers into floats
            with undisturbed(None, (args, kwargs)) as copies, torch.no_grad():
                self.dtypes[key] = _dtypes_of(self.exact(*copies[0], **copies[1]))
        return _as_they_were(self.swapped(*args, **kwargs), self.dtypes[key])

    def _choose(
        self, input: Tensor, dim: int | None = None, keepdim: bool = False, **more: Any
    ) -> Tensor:
        """The rule stands for the one-hot form, which says more than an index."""
        dim, keepdim = more.get("axis", dim), more.get("keepdims", keepdim)
        index = self.exact(input, dim, keepdim)
        scores, dim = (input.flatten(), 0) if dim is None else (input, dim)
        choice = self.swapped(scores, dim).movedim(dim, -1).reshape(*index.shape, -1)
        places = torch.arange(choice.shape[-1], device=choice.device, dtype=torch.float32)
        return carrying(index, (choice * places).sum(-1), choice)


def _marked(choose: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def one_hot(input: Tensor, dim: int) -> Tensor:
        return torch.zeros_like(input).scatter(dim, choose(input, dim, True), 1.0)

    return one_hot


def module_swap(forward: Callable[..., Any], rule: Any) -> Callable[..., Any]:
    """A replacement for a class's `forward`."""
    dtypes: list[Any] = []

    @grad_from(rule)
    @functools.wraps(forward)
    def swapped(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "inplace", False) is True:  # the rule needs the input as it was
            args, kwargs = map_leaves(_copy, (args, kwargs))
        result = forward(self, *args, **kwargs)
        dtypes[:] = _dtypes_of(result)
        return result

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(self, *args, **kwargs)
        if getattr(self, "inplace", False) is True and args:
            return args[0].copy_(swapped(self, args[0].clone(), *args[1:], **kwargs))
        return _as_they_were(swapped(self, *args, **kwargs), dtypes)

    return call


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _dtype_of(value: Any) -> Any:
    """All that an argument may tell about the result's dtype."""
    if isinstance(value, Tensor):
        return value.dtype
    return value if isinstance(value, torch.dtype | str | type) else type(value)


def _dtypes_of(result: Any) -> list[Any]:
    return [each.dtype if isinstance(each, Tensor) else None for each in leaves_of(result)]


def _as_they_were(result: Any, dtypes: list[Any]) -> Any:
    if any(each and (each.is_floating_point or each.is_complex) for each in dtypes):
        return result
    given = iter(dtypes)
    return map_leaves(
        lambda each: carrying(each.detach().to(dtype), each) if (dtype := next(given)) else each,
        result,
    )
