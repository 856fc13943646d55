"""Turning the exact function's result into tensors, and lining an approximation's result up with it."""

import warnings
from collections.abc import Sequence
from functools import reduce
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling

from gradswap._arguments.arrays import is_numeric_array, to_tensor
from gradswap._arguments.plan import is_floating
from gradswap._arguments.tree import Tree, align, flatten, leaves_of, paths, unflatten
from gradswap._errors import GradSwapError
from gradswap._runtime import internals

_SMALL_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16)


class Layout(NamedTuple):
    """The structure of a result, and which of its leaves can carry a gradient."""

    tree: Tree
    floating: tuple[int, ...]

    def paths(self) -> list[str]:
        """Of the floating leaves."""
        if self.tree is None:
            return ["output"]
        every = paths(self.tree, "output")
        return [every[at] for at in self.floating]


SINGLE = Layout(None, (0,))

# For each floating output, a tensor whose graph takes its gradient; None where it has none.
StandIns = list[Tensor | None]


def rebuild(layout: Layout, leaves: Sequence[Any], floating: Sequence[Any]) -> Any:
    """The result, with these values in place of its floating leaves."""
    if layout is SINGLE:
        return floating[0]
    merged = list(leaves)
    for position, value in zip(layout.floating, floating, strict=True):
        merged[position] = value
    return unflatten(layout.tree, iter(merged))


def precision(arguments: Sequence[Any]) -> tuple[torch.dtype, torch.device]:
    """The real dtype and the device of a call: its tensors', or else its modules' parameters'."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if len(tensors) == 1 and tensors[0].is_floating_point():
        return tensors[0].dtype, tensors[0].device
    if not any([is_floating(each) for each in tensors]):
        tensors += [
            p for each in arguments if isinstance(each, nn.Module) for p in each.parameters()
        ]
    floating = [each for each in tensors if is_floating(each)]
    # As in torch's own promotion, a 0-d tensor yields to the others.
    leading = [each for each in floating if each.dim()] or floating
    dtypes = [each.real.dtype for each in leading]
    dtype = reduce(torch.promote_types, dtypes) if dtypes else torch.get_default_dtype()
    return dtype, (leading or tensors)[0].device if tensors else torch.device("cpu")


def convert(result: Any, arguments: Sequence[Any], name: str) -> tuple[list[Any], Layout]:
    """The leaves of a result, with numbers as tensors and at least one of them floating."""
    leaves: list[Any] = []
    tree = flatten(result, leaves)
    if not all([is_floating(leaf) for leaf in leaves]):
        dtype, device = precision(arguments)
        leaves = [_as_tensor(leaf, dtype, device) for leaf in leaves]
        if not any([is_floating(leaf) for leaf in leaves]):
            leaves = [
                _as_floating(
                    leaf if isinstance(leaf, Tensor) else torch.tensor(leaf, device=device),
                    dtype,
                    name,
                )
                if isinstance(leaf, (Tensor, int))
                else leaf
                for leaf in leaves
            ]
    floating = tuple([index for index, leaf in enumerate(leaves) if is_floating(leaf)])
    if not floating and leaves:
        raise GradSwapError(
            f"`{name}` returned a {type(result).__name__}, with no number that could carry a gradient. "
            "Return tensors, arrays or floats, alone or in tuples, lists, dicts or dataclasses."
        )
    return leaves, SINGLE if tree is None else Layout(tree, floating)


def has_tensor(value: Any) -> bool:
    return any([isinstance(leaf, (Tensor, fx.Proxy)) for leaf in leaves_of(value)])


def _as_tensor(leaf: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if is_numeric_array(leaf):
        return to_tensor(leaf, dtype, device)
    if isinstance(leaf, complex):
        return torch.tensor(leaf, dtype=torch.promote_types(dtype, torch.complex64), device=device)
    return torch.tensor(leaf, dtype=dtype, device=device) if isinstance(leaf, float) else leaf


def _as_floating(integers: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    if integers.dtype is not torch.bool:
        dtype = torch.promote_types(dtype, torch.float32)
    floating = integers.to(dtype)
    if integers.dtype not in _SMALL_INTEGERS:
        message = (
            f"`{name}` returned an integer that {dtype} cannot hold exactly. Use float64 inputs, "
            "or return it beside a floating output, where it stays an integer."
        )
        require(floating.to(integers.dtype) == integers, message)
    return floating


def require(condition: Tensor, message: str) -> None:
    if (
        is_dynamo_compiling()
        or internals.faking()
        or internals.recording_graph()
        or not condition.is_cpu
    ):
        if not internals.under_functorch():  # the assertion has no vmap rule
            internals.assert_async(condition.all(), message)
    elif not internals.unwrap(condition.all())[0].all():
        raise GradSwapError(message)


def line_up(result: Any, layout: Layout, shapes: Sequence[Any], title: str) -> StandIns:
    """The counterpart of each floating output in a stand-in's result."""
    if layout.tree is None and is_floating(result) and same_shape(result.shape, shapes[0]):
        return [result]
    found = align(layout.tree, result, "output", title)
    lined = [found[position] for position in layout.floating]
    if all([each is None for each in lined]):
        raise GradSwapError(
            f"{title}: the approximation returned only None. Return a tensor like the output."
        )
    for index, each in enumerate(lined):
        if isinstance(each, (int, float)) and not shapes[index]:
            lined[index] = torch.tensor(float(each), device="cpu")
        elif each is not None and not is_floating(each):
            came = (
                f"a {each.dtype} tensor" if isinstance(each, Tensor) else f"a {type(each).__name__}"
            )
            raise GradSwapError(
                f"{title}: `{layout.paths()[index]}` of the approximation should be a floating tensor, "
                f"but is {came}. Compute it with differentiable torch operations"
                + (
                    ". A factory such as `surrogates.atan` must be called first."
                    if callable(each)
                    else "."
                )
            )
        elif each is not None and shapes[index] is not None:
            check_shape(each, shapes[index], layout, index, title)
    return lined


def check_shape(tensor: Tensor, shape: Any, layout: Layout, index: int, title: str) -> None:
    if not same_shape(tensor.shape, shape):
        raise GradSwapError(
            f"{title}: `{layout.paths()[index]}` has shape {tuple(shape)}, but the rule gives shape "
            f"{tuple(tensor.shape)}. Shapes are never broadcast: use an approximation that "
            "returns the exact function's shape."
        )


def same_shape(one: Any, other: Any) -> bool:
    if is_dynamo_compiling() or not internals.jit_tracing():
        return one == other
    with warnings.catch_warnings(action="ignore", category=Warning):
        return one == other  # a check, of which the trace need not know


def cast_like(tensor: Tensor, like: Tensor) -> Tensor:
    if like.is_sparse and not tensor.is_sparse:
        tensor = tensor.to_sparse()
    if tensor.dtype is like.dtype:
        return tensor
    return (tensor if like.is_complex() else tensor.real).to(like.dtype)


def zero_stand_ins(outputs: list[Tensor], tensors: list[Tensor], owners: list[Any]) -> StandIns:
    """For a constant result: these tensors and the owners' parameters get zeros, even from a NaN."""
    live = [tensor for tensor in (*tensors, *module_parameters(owners)) if is_live(tensor)]
    empty_sums = [tensor.unsqueeze(0)[:0].sum().real for tensor in live]
    return [
        torch.stack([each.to(output) for each in empty_sums]).sum().expand(output.shape)
        if live
        else None
        for output in outputs
    ]


def module_parameters(candidates: Sequence[Any]) -> list[Tensor]:
    """The parameters of those that are modules, or methods of one."""
    owners = [each.__self__ if isinstance(each, MethodType) else each for each in candidates]
    modules = [each for each in owners if isinstance(each, nn.Module)]
    return [
        parameter
        for module in modules
        for parameter in module.parameters()
        if is_floating(parameter)
    ]


def is_live(tensor: Tensor) -> bool:
    """Whether a gradient may be asked of this tensor. A transform can ask whatever it says."""
    if tensor.requires_grad or internals.forward_mode() or internals.exporting():
        return True
    if is_dynamo_compiling():
        return internals.under_functorch()
    return (
        bool(internals.jit_tracing())
        or internals.recording_graph()
        or internals.needs_gradient(tensor)
    )
