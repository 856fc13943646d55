"""Calls whose gradient torch gives: dense linear algebra, transforms, and decorated functions."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, linalg

from gradswap._arguments.arrays import to_array
from gradswap._arguments.tree import map_leaves

from .calls import LibraryCall, handles, is_number
from .tape import Array, Linear
from .tracked import as_tracked, each_leaf, is_active, leaves, moved, plain


def through_torch(
    run: Any, function: Callable[..., Any], args: Any, kwargs: Any, converts: bool
) -> Any:
    """The function's result on tensors, tracked. With `converts`, constant arrays become tensors too."""
    active = [each for each in leaves((args, kwargs)) if is_active(each)]

    def on(*tensors: Tensor) -> Any:
        given = iter(tensors)

        def tensor_for(leaf: Any) -> Any:
            if is_active(leaf):
                return next(given)
            leaf = plain(leaf)
            return torch.tensor(leaf) if converts and isinstance(leaf, Array) else leaf

        return function(*each_leaf(tensor_for, args), **each_leaf(tensor_for, kwargs))

    def flat(result: Any) -> Tensor:
        found: list[Tensor] = []
        map_leaves(
            lambda each: found.append(each.reshape(-1)) if _is_floating(each) else None, result
        )
        return torch.cat(found)

    inputs = [
        torch.tensor(np.array(each.value), device="cpu", requires_grad=True) for each in active
    ]
    with torch.enable_grad():
        result = on(*inputs)
        output = flat(result)
    ends = np.cumsum([each.numel() for each in inputs])[:-1]

    def push(tangent: Array) -> Array:
        parts = [
            torch.tensor(part if each.is_complex() else part.real, dtype=each.dtype).reshape(
                each.shape
            )
            for part, each in zip(np.split(tangent, ends), inputs, strict=True)
        ]
        return torch.func.jvp(
            lambda *each: flat(on(*each)), tuple(each.detach() for each in inputs), tuple(parts)
        )[1].numpy(force=True)

    def pull(upstream: Array) -> Array:
        found = torch.autograd.grad(
            output,
            inputs,
            torch.tensor(upstream, dtype=output.dtype),
            retain_graph=True,
            materialize_grads=True,
        )
        return np.concatenate([each.numpy(force=True).ravel() for each in found])

    sources = np.concatenate([np.ravel(each.slots) for each in active])
    slots, start = (
        run.tape.record(output.numpy(force=True), [Linear(sources, push, pull, False)]),
        0,
    )

    def tracked(leaf: Any) -> Any:
        nonlocal start
        if not _is_floating(leaf):
            return run.constant(leaf.numpy(force=True)) if isinstance(leaf, Tensor) else leaf
        start += leaf.numel()
        return moved(
            run,
            to_array(leaf, "a result", "")[()],
            slots[start - leaf.numel() : start].reshape(leaf.shape),
            [],
        )

    return map_leaves(
        tracked, tuple(result) if type(result).__module__ == "torch.return_types" else result
    )


def _is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def twin(names: str, module: str, function: Callable[..., Any], aligned: Any = None) -> None:
    """It serves the calls that fit its signature, and on which it gives the real value.

    `aligned(ours, real)` makes the choices that the mathematics leaves open as the real call did.
    """

    def widened(*args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in args if isinstance(each, Tensor)]
        dtype = torch.complex128 if any(each.is_complex() for each in tensors) else torch.float64
        return function(
            *[each.to(dtype) if isinstance(each, Tensor) else each for each in args], **kwargs
        )

    def handle(call: LibraryCall) -> Any:
        args = [
            np.array(each) if isinstance(each, list) and is_number(np.array(each)) else each
            for each in map(as_tracked, call.args)
        ]
        kwargs = {name: each for name, each in call.kwargs.items() if name not in _IMMATERIAL}
        try:
            inspect.signature(function).bind(*args, **kwargs)
            found = through_torch(call.run, widened, args, kwargs, True)
        except (TypeError, RuntimeError):  # a form of the call that torch does not have
            return NotImplemented
        if aligned and isinstance(found, tuple):
            found = aligned(found, call.value)
        return call.with_gradient_of(found)

    handles(names, module)(handle)


_IMMATERIAL = ("check_finite", "optimize", "workers")


def _hermitian(a: Tensor, lower: bool) -> Tensor:
    """LAPACK reads one triangle, whereas torch's gradients speak of both."""
    half = a.tril(-1) if lower else a.triu(1)
    return half + half.mH + torch.diag_embed(a.diagonal(0, -2, -1).real)


def _product(a: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    return a.prod() if axis is None else a.prod(axis, keepdims)


def _solve(a: Tensor, b: Tensor, lower: bool = False, *, assume_a: str | None = None) -> Tensor:
    return linalg.solve(_hermitian(a, lower) if assume_a in ("pos", "sym", "her") else a, b)


def _triangular(a: Tensor, b: Tensor, trans: Any = 0, lower: bool = False) -> Tensor:
    a, upper = (a.mT, lower) if trans in (1, "T") else (a, not lower)
    return linalg.solve_triangular(a, b.reshape(len(b), -1), upper=upper).reshape(b.shape)


def _same_signs(ours: tuple[Any, ...], real: tuple[Array, ...]) -> tuple[Any, ...]:
    """Of the vectors from `eigh` or `svd`."""
    at = 1 if len(ours) == 2 else 0
    if np.iscomplexobj(real[at]) or (at == 0 and real[0].shape[-1] != real[2].shape[-2]):
        return ours
    signs = np.sign(np.sum(plain(ours[at]) * real[at], -2, keepdims=True))
    return (ours[0], ours[1] * signs) if at else (ours[0] * signs, ours[1], ours[2] * signs.mT)


twin("einsum", "numpy", lambda equation, *operands: torch.einsum(equation, *operands))
twin("prod", "numpy", _product)
twin(
    "cumprod",
    "numpy",
    lambda a, axis=None: a.flatten().cumprod(0) if axis is None else a.cumprod(axis),
)
twin("cholesky", "numpy.linalg", lambda a: linalg.cholesky(_hermitian(a, True)))
twin(
    "cholesky",
    "scipy.linalg",
    lambda a, lower=False: linalg.cholesky(_hermitian(a, lower), upper=not lower),
)
twin(
    "eigh",
    "numpy.linalg",
    lambda a, UPLO="L": tuple(linalg.eigh(_hermitian(a, UPLO == "L"), UPLO)),
    _same_signs,
)
twin(
    "eigh",
    "scipy.linalg",
    lambda a, *, eigvals_only=False: (linalg.eigvalsh if eigvals_only else linalg.eigh)(
        _hermitian(a, True)
    ),
    _same_signs,
)
twin("expm", "scipy.linalg", lambda A: linalg.matrix_exp(A))
twin("solve_triangular", "scipy.linalg", _triangular)
twin("slogdet", "numpy.linalg", lambda a: linalg.slogdet(a))
twin("matrix_power", "numpy.linalg", lambda a, n: linalg.matrix_power(a, n))
twin("qr", "numpy.linalg", lambda a: linalg.qr(a))
for _module in ("numpy.linalg", "scipy.linalg"):
    twin("solve", _module, _solve)
    twin("inv", _module, lambda a: linalg.inv(a))
    twin("pinv", _module, lambda a: linalg.pinv(a))
    twin("det", _module, lambda a: linalg.det(a))
    twin("eigvalsh", _module, lambda a: linalg.eigvalsh(_hermitian(a, True)))
    twin("svdvals", _module, lambda a: linalg.svdvals(a))
    twin(
        "svd",
        _module,
        lambda a, full_matrices=True, compute_uv=True: (
            linalg.svd(a, full_matrices) if compute_uv else linalg.svdvals(a)
        ),
        _same_signs,
    )


def _transform(
    name: str,
    axes: Any,
    x: Tensor,
    n: Any = None,
    axis: Any = ...,
    norm: Any = None,
    **spelled: Any,
) -> Tensor:
    axis = spelled.pop("axes", axes if axis is ... else axis)
    return getattr(torch.fft, name)(x, spelled.pop("s", n), axis, norm, **spelled)


for _module in ("numpy.fft", "scipy.fft"):
    for _suffix, _axes in {"": -1, "2": (-2, -1), "n": None}.items():
        for _name in ("fft", "ifft", "rfft", "irfft"):
            twin(_name + _suffix, _module, partial(_transform, _name + _suffix, _axes))
