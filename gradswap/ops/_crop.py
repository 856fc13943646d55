"""A crop whose position can be learned."""

import torch
from torch import Tensor

from gradswap._decoration.decorator import grad_from
from gradswap._errors import GradSwapError


def _axes(
    images: Tensor, position: Tensor, size: int | tuple[int, int], margin: float = 0
) -> list[tuple[Tensor, int, int]]:
    """For rows and columns: the start, held inside the image; the crop's length; the image's."""
    lengths = (size, size) if isinstance(size, int) else size
    position = position.to(torch.promote_types(position.dtype, torch.float32))
    return [
        (
            start.detach().clamp(margin, full - length - margin)
            + (start - start.detach()).nan_to_num(0),
            length,
            full,
        )
        for start, length, full in zip(
            position.split(1, -1), lengths, images.shape[2:], strict=True
        )
    ]


def _bilinear(images: Tensor, position: Tensor, size: int | tuple[int, int]) -> Tensor:
    rows, columns = [
        (start + torch.arange(length, device=start.device)) * (2 / max(full - 1, 1)) - 1
        for start, length, full in _axes(
            images, position, size, 1e-3
        )  # pixels on the very border would get no gradient
    ]
    grid = torch.stack(torch.broadcast_tensors(columns[:, None, :], rows[:, :, None]), -1)
    return torch.nn.functional.grid_sample(
        images.to(grid.dtype), grid, padding_mode="border", align_corners=True
    )


@grad_from(_bilinear, wrt="position")
def crop(images: Tensor, position: Tensor, size: int | tuple[int, int]) -> Tensor:
    """A window of `size` from each of the `images` (N, C, H, W), with its corner at `position` (N, 2).

    A position is the top row and the left column, in pixels; it is rounded, and held inside the
    image. It gets the gradient of bilinear sampling, and the images get the crop's own.
    """
    lengths = (size, size) if isinstance(size, int) else size
    fits = images.dim() == 4 and len(lengths) == 2 and position.shape == (images.shape[0], 2)
    if not fits or not all(
        [0 < n <= full for n, full in zip(lengths, images.shape[2:], strict=True)]
    ):
        raise GradSwapError(
            f"crop needs images (N, C, H, W), a position (N, 2) and a size within (H, W), but got "
            f"{tuple(images.shape)}, {tuple(position.shape)} and {size}."
        )
    rows, columns = [
        start.round().long() + torch.arange(length, device=start.device)
        for start, length, _ in _axes(images, position, size)
    ]
    pixels = (rows[:, :, None] * images.shape[3] + columns[:, None, :]).flatten(1)
    return (
        images.flatten(2)
        .gather(2, pixels[:, None].expand(-1, images.shape[1], -1))
        .unflatten(2, lengths)
    )
