"""The boundary between tensors and arrays. Data is copied both ways, so neither corrupts the other."""

import traceback
from collections.abc import Callable, Sequence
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


_NARROWED = {"g": np.float64, "G": np.complex128}  # torch has no long double


def is_numpy_callable(function: Any) -> bool:
    """Whether this is one of NumPy's or SciPy's own functions, methods or objects."""
    while isinstance(function, partial):
        function = function.func
    owners = function, type(function), type(getattr(function, "__self__", None))
    return any(_in_numpy(getattr(owner, "__module__", None)) for owner in owners)


def _in_numpy(module: str | None) -> bool:
    return str(module).partition(".")[0] in _PACKAGES


def to_array(tensor: Tensor, path: str, title: str) -> Any:
    """A private copy: an array, or a SciPy sparse array for a sparse tensor."""
    if tensor.is_quantized or tensor.is_nested:
        raise GradSwapError(
            f"{title}: NumPy cannot take `{path}`, a quantized or nested tensor. Pass a plain one "
            "(`.dequantize()`), or convert it inside the function and leave out numpy=True."
        )
    if tensor.layout is not torch.strided:
        import scipy.sparse

        entries = tensor.detach().to_sparse_coo().coalesce()
        values, indices = (
            to_array(each, path, title) for each in (entries.values(), entries.indices())
        )
        array = scipy.sparse.coo_array((values, tuple(indices)), tuple(tensor.shape))
        return array.tocsr() if array.ndim == 2 else array
    if tensor.is_floating_point() and tensor.dtype not in _NATIVE_FLOATS:
        tensor = tensor.detach().float()
    return tensor.numpy(force=True).copy()


def is_numeric_array(value: Any) -> bool:
    """Also for a SciPy sparse matrix, and for pandas' Series and DataFrame."""
    if torch.compiler.is_dynamo_compiling():
        return isinstance(value, ARRAYS)
    if not isinstance(value, ARRAYS) and hasattr(type(value), "iloc"):
        kinds = value.dtypes if value.ndim == 2 else [value.dtype]
        return all(getattr(each, "kind", "O") in "biufc" for each in kinds)
    return (isinstance(value, ARRAYS) or is_sparse(value)) and value.dtype.kind in "biufc"


def dense(tensor: Tensor) -> Tensor:
    return (
        tensor if tensor.layout is torch.strided else tensor.to_dense()
    )  # which vmap cannot batch


def is_sparse(value: Any) -> bool:
    return hasattr(type(value), "tocoo")


def to_tensor(array: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A private copy, with real and complex numbers at the precision of `dtype`."""
    if is_sparse(array):
        entries = array.tocoo()
        indices, values = (
            to_tensor(each, dtype, device) for each in (entries.coords, entries.data)
        )
        return torch.sparse_coo_tensor(
            indices, values, entries.shape, check_invariants=False
        ).coalesce()
    array = np.asarray(array)
    if array.dtype == object:  # a DataFrame with columns of several types
        array = array.astype(float)
    tensor = torch.from_numpy(
        np.array(array, _NARROWED.get(array.dtype.char, array.dtype.type), order="C")
    )
    if tensor.dtype is dtype and device.type == "cpu":
        return tensor
    if tensor.is_complex():
        return tensor.to(device, torch.promote_types(dtype, torch.complex64))
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


def add_hint(error: Exception, name: str, arrays: Sequence[Any] | None) -> None:
    """Add a note where the exception may come from the form of the arguments, arrays or not."""
    if arrays is not None:
        if isinstance(error, TypeError) and any(
            getattr(each, "shape", None) == () for each in arrays
        ):
            error.add_note(
                f"`{name}` was given a 0-d array. If it needs a number, decorate "
                f"`lambda x: {name}(x.item())`."
            )
        return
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
