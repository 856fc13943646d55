"""Which passes differ in nothing but their sizes, so that one program may serve them."""

from typing import Any

from gradswap._protocol.flat_call import Gradients

# The distinct lengths of a pass's axes, from the least; None where any length will do.
Sizes = tuple[int | None, ...]


def pattern_of(tensors: Gradients) -> tuple[Sizes, Any]:
    """The sizes, and all else: which axes are equal, which are longer, and the strides."""
    sizes = sorted({1, *[size for each in tensors if each is not None for size in each.shape]})
    pattern: list[Any] = []
    for each in tensors:
        if each is None:
            pattern.append(())
        else:
            strides = None if each.is_contiguous() else each.stride()
            pattern.append((each.dtype, each.device, strides, *map(sizes.index, each.shape)))
    return tuple(sizes), tuple(pattern)


def covers(served: Sizes, sizes: Sizes) -> bool:
    return all([each is None or each == size for each, size in zip(served, sizes, strict=True)])


def merged(served: Sizes, sizes: Sizes) -> Sizes | None:
    """For a program that came out the same at these sizes. Two that changed could have cancelled."""
    found = tuple(
        [each if each == size else None for each, size in zip(served, sizes, strict=True)]
    )
    return found if found.count(None) == served.count(None) + 1 else None
