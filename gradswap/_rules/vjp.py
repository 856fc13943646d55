"""The rule for a gradient that the user has written."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from gradswap._arguments.arrays import ConversionWatch, is_numeric_array, to_array, to_tensor
from gradswap._arguments.outputs import rebuild
from gradswap._arguments.parameters import KEYWORD_ONLY, STAR, names_in, read_signature
from gradswap._arguments.plan import values_from
from gradswap._arguments.tree import align, entries, unflatten
from gradswap._backward.residuals import BackwardRule, Request
from gradswap._errors import GradSwapError, listing, name_of
from gradswap._protocol.exact import Exact
from gradswap._state.capture import Pin, is_immutable
from gradswap._state.portable import portable
from gradswap._state.reach import Reach, may_write
from gradswap._state.snapshot import Snapshot

_EXTRAS = ("wanted", "output")


class Vjp(BackwardRule):
    reads = "matched"

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise GradSwapError(
                f"vjp needs a function, but got a {type(function).__name__}. "
                "Write vjp(lambda grad_output, x: ...)."
            )
        self.function, self.name = function, name_of(function)
        parameters = read_signature(function)[0]
        self.extras = [name for name in names_in(parameters, KEYWORD_ONLY) if name in _EXTRAS]
        self.needs_output = "output" in self.extras
        self.converts = Reach(function).converts()
        self.writes, self.pin = may_write(function), Pin(function)
        # A method takes the upstream gradient after `self`.
        self.slot = int(names_in(parameters)[:1] == ["self"])
        self.parameters = parameters and tuple(
            each
            for index, each in enumerate(parameters)
            if (index != self.slot or each[1] >= STAR) and each[0] not in self.extras
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return vjp, (portable(self.function),)

    def __repr__(self) -> str:
        return f"gradswap.vjp({self.name})"

    def bound_to(self, owner: Any) -> Self:
        return type(self)(partial(self.function, owner)) if self.slot else self

    def remember(self, exact: Exact, arguments: list[tuple[str, Any]]) -> Callable[[str], Any]:
        pin = self.pin
        if pin.function and pin.is_current() and all(is_immutable(each) for _, each in arguments):
            return lambda title: pin.function
        return Snapshot(self.function, arguments).restore

    def is_opaque(self, exact: Exact) -> bool:
        return exact.numpy or exact.converts or self.converts

    def gradients(self, request: Request) -> Sequence[Tensor]:
        if self.is_opaque(request.exact) or not torch.is_grad_enabled():
            return self._sort(request, self._call(request))
        with ConversionWatch() as watch:
            returned = self._call(request)
        gradients = self._sort(request, returned)
        return self.final(request, lambda: gradients) if watch.converted else gradients

    def _call(self, request: Request) -> Any:
        plan, share, layout = request.plan, request.share, request.layout

        def hand_over(leaves: Sequence[Any]) -> list[Any]:
            """Private copies: the upstream gradient and the inputs are shared with other nodes."""
            return [
                (to_array(leaf, "a gradient", share.title) if request.exact.numpy else leaf.clone())
                if isinstance(leaf, Tensor) and (self.writes or self.is_opaque(request.exact))
                else leaf
                for leaf in leaves
            ]

        values = [*values_from(plan, hand_over(request.leaves)), *request.exact.defaults]
        args = [values[source] for source in share.selection.positional]
        args.insert(
            self.slot, rebuild(layout, [None] * len(request.results), hand_over(request.upstream))
        )
        kwargs = {name: values[source] for name, source in share.selection.keywords}
        if self.needs_output:
            kwargs["output"] = unflatten(layout.tree, iter(hand_over(request.results)))
        if "wanted" in self.extras:
            kwargs["wanted"] = {plan.names[source] for source in _wanted_sources(request)}
        return request.function(*args, **kwargs)

    def _sort(self, request: Request, returned: Any) -> list[Tensor]:
        """Pick the wanted gradients out of what the function returned."""
        plan, title = request.plan, request.share.title
        by_name = _by_name(request, returned)
        found: dict[int, Any] = {}
        for source in _wanted_sources(request):
            name = plan.names[source]
            parts = align(plan.signature[1][source], by_name.get(name), name, title)
            found |= zip(range(*plan.spans[source]), parts, strict=True)
        return [
            _checked(found[leaf], request.leaves[leaf], plan.paths[leaf], title)
            for leaf in request.wanted
        ]


def _wanted_sources(request: Request) -> list[int]:
    spans, wanted = request.plan.spans, set(request.wanted)
    return [
        source for source in request.share.sources if not wanted.isdisjoint(range(*spans[source]))
    ]


def _by_name(request: Request, returned: Any) -> dict[str, Any]:
    plan, share = request.plan, request.share
    names = [plan.names[source] for source in share.sources]
    items, first = entries(returned), plan.signature[1][share.sources[0]]
    is_first_alone = (
        len(names) == 1 and first is not None and items is not None and set(items) == set(first[1])
    )
    if items is None or (
        is_first_alone and (len(items) > 1 or entries(next(iter(items.values()))) is None)
    ):
        return {names[0]: returned}
    if isinstance(returned, dict) and set(returned) <= set(plan.names):
        return returned
    if isinstance(returned, tuple | list) and len(returned) == len(names):
        return dict(zip(names, returned, strict=True))
    raise GradSwapError(
        f"{share.title}: expected one gradient for each of {listing(names)}, but got a "
        f"{type(returned).__name__} with entries {list(items)}. Return them in that order, with "
        "no entry for other arguments, or in a dict by name."
    )


def _checked(gradient: Any, tensor: Tensor, path: str, title: str) -> Tensor:
    if is_numeric_array(gradient) or isinstance(gradient, int | float | complex):
        gradient = to_tensor(gradient, tensor.real.dtype, tensor.device)
    if not isinstance(gradient, Tensor):
        raise GradSwapError(
            f"{title}: the gradient of `{path}` is asked for, but came as {gradient!r}. Return a "
            "tensor or array for it (zeros, if that is what you mean), or detach() the argument."
        )
    if gradient.shape != tensor.shape:
        raise GradSwapError(
            f"{title}: `{path}` has shape {tuple(tensor.shape)}, but its gradient has shape "
            f"{tuple(gradient.shape)}. Shapes are never broadcast: sum or reshape it to fit."
        )
    return (gradient if tensor.is_complex() else gradient.real).to(tensor)


def vjp(fn: Callable[..., Any]) -> Vjp:
    """A written gradient: `fn(grad_output, *args, **kwargs)`.

    >>> import numpy as np, torch, gradswap
    >>> cube = gradswap.grad_from(gradswap.vjp(lambda g, x: 3 * x**2 * g), numpy=True)(lambda x: x**3)
    >>> torch.func.grad(cube)(torch.tensor(2.0))
    tensor(12.)

    `fn` returns one gradient, a tuple with one for each floating argument, or a dict by name.
    If it declares a keyword-only `wanted`, that is the set of names that this backward pass asks
    for; `output` is the exact result. It gets arrays when the exact function does.
    """
    return Vjp(fn)
