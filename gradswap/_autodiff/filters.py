"""Linear filters. One that is the same everywhere has a transpose for free: itself, run backwards."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .calls import LibraryCall, handles, tracked
from .differences import by_differences
from .tape import Array
from .tracked import as_tracked, is_active, leaves, plain
from .ufuncs import linear

# How `numpy.pad` names each of ndimage's ways to extend an image.
_PADDING: dict[str, Any] = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
}


def _shift_invariant(apply: Callable[[Array], Array], x: Any) -> Any:
    def pull(g: Array) -> Array:
        return np.flip(apply(np.flip(g).conj())).conj()

    return linear(apply(x.value), (x, apply, pull))


def _and_its_settings(
    call: LibraryCall, name: str, through_data: Callable[[Any, dict[str, Any]], Any]
) -> Any:
    """The gradient of the data by `through_data`, plus that of any coefficients by differences."""
    settings = dict(call.arguments)
    data = tracked(call.run, settings.pop(name))
    settings |= settings.pop("kwargs", {})
    if not data.is_active or (twin := through_data(data, plain(settings))) is NotImplemented:
        return NotImplemented
    if any(map(is_active, leaves(settings))):
        rest = by_differences(
            LibraryCall(call.run, call.function, (), settings | {name: data.value})
        )
        twin = twin + (rest - plain(rest))
    return call.with_gradient_of(twin)


@handles(
    """convolve convolve1d correlate correlate1d gaussian_filter gaussian_filter1d gaussian_laplace
    laplace prewitt sobel uniform_filter uniform_filter1d""",
    "scipy.ndimage",
)
def _image_filter(call: LibraryCall) -> Any:
    def through_data(image: Any, settings: dict[str, Any]) -> Any:
        if (
            not isinstance(settings["mode"], str)
            or settings["mode"] not in _PADDING
            or settings["output"] is not None
        ):
            return NotImplemented

        def apply(array: Array) -> Array:
            return call.function(array, **settings | {"mode": "constant", "cval": 0.0})

        reach, mode = _reach(apply, image.ndim), _PADDING[settings["mode"]]
        values = {"constant_values": settings["cval"]} if mode == "constant" else {}
        padded = np.pad(image, [(each, each) for each in reach], mode, **values)
        return _shift_invariant(apply, padded)[
            tuple(slice(each, each + size) for each, size in zip(reach, image.shape, strict=True))
        ]

    return _and_its_settings(call, "input", through_data)


def _reach(apply: Callable[[Array], Array], axes: int) -> list[int]:
    """How far the filter looks along each axis."""
    half = np.full(axes, 4)
    while True:
        impulse = np.zeros(2 * half + 1)
        impulse[tuple(half)] = 1
        reach = np.abs(np.argwhere(np.abs(apply(impulse)) > 1e-300) - half).max(0, initial=0)
        if (2 * reach < half).all():
            return reach.tolist()
        half = np.where(2 * reach < half, half, 3 * half)


@handles("lfilter sosfilt", "scipy.signal")
def _recursive_filter(call: LibraryCall) -> Any:
    def through_data(signal: Any, settings: dict[str, Any]) -> Any:
        if settings["zi"] is not None:
            return NotImplemented
        axis = settings["axis"]

        def apply(array: Array) -> Array:
            return call.function(x=array, **settings)

        return linear(
            apply(signal.value),
            (signal, apply, lambda g: np.flip(apply(np.flip(g, axis).conj()), axis).conj()),
        )

    return _and_its_settings(call, "x", through_data)


@handles("convolve correlate")
@handles("convolve convolve2d correlate correlate2d fftconvolve oaconvolve", "scipy.signal")
def _convolution(call: LibraryCall) -> Any:
    """The middle of the full convolution, with the second array reversed for a correlation."""
    from scipy.signal import convolve, correlate

    first, second = (tracked(call.run, each) for each in list(call.arguments.values())[:2])
    if call.arguments.get("boundary", "fill") != "fill" or call.arguments.get("axes") is not None:
        return NotImplemented
    second = np.flip(second).conj() if "correlate" in call.function.__name__ else second
    a, b = first.value.copy(), second.value.copy()
    full = linear(
        convolve(a, b),
        (first, lambda t: convolve(t, b), lambda g: correlate(g, b, "valid")),
        (second, lambda t: convolve(a, t), lambda g: correlate(g, a, "valid")),
    )
    spare = np.subtract(full.shape, np.shape(call.value))
    for starts in (spare // 2, (spare + 1) // 2):
        middle = full[
            tuple(
                slice(start, start + size)
                for start, size in zip(starts, np.shape(call.value), strict=True)
            )
        ]
        if (found := call.with_gradient_of(middle)) is not NotImplemented:
            # Where both ways to centre it fit the values, they say nothing.
            return found if not (spare % 2).any() or np.ptp(np.abs(call.value)) else NotImplemented
    return NotImplemented


@handles("dct idct dst idst", "scipy.fft")
@handles("detrend filtfilt hilbert resample savgol_filter sosfiltfilt", "scipy.signal")
def _along_an_axis(call: LibraryCall) -> Any:
    """A linear map of each short row, whose matrix is its result for the identity."""
    name = "data" if "data" in call.arguments else "x"

    def through_data(data: Any, settings: dict[str, Any]) -> Any:
        axis = settings["axis"]
        if data.shape[axis] > 4096 or data.dtype.kind == "c":
            return NotImplemented
        matrix = call.function(**settings | {name: np.eye(data.shape[axis]), "axis": -1})
        return np.moveaxis(np.moveaxis(as_tracked(data), axis, -1) @ matrix, -1, axis)

    return _and_its_settings(call, name, through_data)
