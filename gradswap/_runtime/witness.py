"""Evidence of a tensor's values, since some writes leave its version as it was.

Batch norm, fused optimizers and observers, `.data` and NumPy all write in that way.
"""

import torch
from torch import Tensor

from gradswap._runtime import internals

SMALL = 4096  # elements, up to which a copy costs about as little as a sample
_SAMPLED = 61


def sample(tensor: Tensor) -> Tensor:
    """A view of a few elements from all over a large tensor; a small one as it is."""
    size = tensor.numel()
    if size <= SMALL:
        return tensor
    if tensor.is_contiguous():
        return tensor.as_strided((_SAMPLED,), ((size - 1) // (_SAMPLED - 1),))
    per_axis = _SAMPLED ** (1 / sum(length > 1 for length in tensor.shape))
    return tensor[tuple([slice(None, None, 1 + int(length / per_axis)) for length in tensor.shape])]


def can_sample(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested)
    )


def witness_of(large: Tensor) -> Tensor | None:
    # A hook may give a saved tensor back changed on purpose, as compression does.
    watched = can_sample(large) and not internals.saved_tensor_hooks(True)
    return sample(large).clone() if watched else None


def agrees(tensor: Tensor, witness: Tensor | None, message: str) -> bool:
    """On an accelerator it is an assertion with this message, so that the host need not wait."""
    if witness is None or not can_sample(tensor):
        return True
    now = sample(tensor)
    if now.is_cpu and torch.equal(now, witness):
        return True
    if now.shape != witness.shape:
        return False
    same = ((now == witness) | ((now != now) & (witness != witness))).all()
    if not now.is_cpu:
        internals.assert_async(same, message)
    return not now.is_cpu or bool(same)
