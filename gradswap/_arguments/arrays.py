"""The boundary between tensors and arrays. Data is copied both ways, so neither corrupts the other."""

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradswap._errors import GradSwapError
from gradswap._runtime import internals

ARRAYS = (np.ndarray, np.generic)
_PACKAGES = ("numpy", "scipy")
_NATIVE_FLOATS = (torch.float16, torch.float32, torch.float64)


def is_numpy_callable(function: Any) -> bool:
    """Whether this is one of NumPy's or SciPy's own functions, methods or objects."""
    while isinstance(function, partial):
        function = function.func
    owners = function, type(function), type(getattr(function, "__self__", None))
    return any(_in_numpy(getattr(owner, "__module__", None)) for owner in owners)


def _in_numpy(module: str | None) -> bool:
    return str(module).partition(".")[0] in _PACKAGES


def to_array(tensor: Tensor, path: str, title: str) -> np.ndarray:
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise GradSwapError(
            f"{title}: NumPy cannot take `{path}`, a sparse, quantized or nested tensor. "
            "Pass a dense one (`.to_dense()`, `.dequantize()`), or convert it inside the "
            "function and leave out numpy=True."
        )
    if tensor.is_floating_point() and tensor.dtype not in _NATIVE_FLOATS:
        tensor = tensor.detach().float()
    return tensor.numpy(force=True).copy()


def is_numeric_array(value: Any) -> bool:
    return isinstance(value, ARRAYS) and (
        torch.compiler.is_dynamo_compiling() or value.dtype.kind in "biufc"
    )


def to_tensor(array: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A private copy, with real and complex numbers at the precision of `dtype`."""
    array = np.asarray(array)
    supported = {"g": np.float64, "G": np.complex128}.get(array.dtype.char)
    tensor = torch.from_numpy(np.array(array, supported or array.dtype.type, order="C"))
    if tensor.is_complex():
        return tensor.to(device, torch.promote_types(dtype, torch.complex64))
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


def suggest_numpy(error: Exception, name: str) -> None:
    """Add a note to an exception that looks like NumPy code meeting a tensor."""
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    message = str(error)
    if any(map(_in_numpy, modules)) or "numpy" in message.lower() or "'Tensor'" in message:
        error.add_note(
            f"`{name}` was given tensors. If it needs arrays, pass numpy=True to grad_from."
        )


class BatchedConversion(BaseException):
    """Code under vmap asked for a tensor's values, which only a call per item can give."""


class ConversionWatch(TorchFunctionMode):
    """Notices code that takes values out of tensors, and lets it do so under torch.func."""

    _READERS = frozenset(["numpy", "__array__", "tolist", "item", "__float__"])
    _BUILDERS = frozenset(["tensor", "as_tensor", "new_tensor"])
    converted = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", None)
        if name in self._BUILDERS:
            given = [*args, *(kwargs or {}).values()]
            self.converted |= any(
                _holds_tensor(item) for item in given if not torch.is_tensor(item)
            )
        if name not in self._READERS:
            return func(*args, **(kwargs or {}))
        self.converted = True
        plain, batched = internals.unwrap(args[0])
        if batched:
            raise BatchedConversion
        with internals.without_functorch():
            return func(plain.detach(), *args[1:], **(kwargs or {}))


def _holds_tensor(item: Any) -> bool:
    return (
        any(map(_holds_tensor, item)) if isinstance(item, list | tuple) else torch.is_tensor(item)
    )
