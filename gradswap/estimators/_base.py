"""What the estimators share: their options, and the prober that each backward pass gets."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradswap._arguments.tree import leaves_of
from gradswap._backward.residuals import BackwardRule, Request
from gradswap._errors import GradSwapError

from ._prober import Prober

# A number, an array that broadcasts to the argument, or a dict of those by argument name.
PerArgument = float | Sequence[float] | Tensor | dict[str, Any]


@dataclass(frozen=True, eq=False)
class Estimator(BackwardRule):
    _: KW_ONLY
    max_calls: int = 100_000

    @property
    def follows_batching(self) -> bool:  # type: ignore[override]
        """Not with an array among the options: it fits one item, and not a stack of them."""
        return not any(isinstance(each, Tensor | np.ndarray) for each in leaves_of(vars(self)))

    @property
    def name(self) -> str:  # type: ignore[override]
        return type(self).__name__

    def gradients(self, request: Request) -> Sequence[Tensor]:
        leaves = request.leaves
        estimates = {}
        if any(leaves[leaf].numel() for leaf in request.wanted) and any(
            not each.is_meta and each.any() for each in request.upstream
        ):
            with closing(Prober(request, self.max_calls, self.widens())) as prober:
                # It speeds up the many small steps; torch code might keep what it makes there.
                with torch.inference_mode(request.exact.numpy), torch.no_grad():
                    found = self.estimate(prober)
                estimates = {
                    leaf: prober.as_gradient(leaf, each.clone()) for leaf, each in found.items()
                }
        return [
            estimates[leaf] if leaf in estimates else torch.zeros_like(leaves[leaf])
            for leaf in request.wanted
        ]

    def widens(self) -> bool:
        """Whether NumPy code is probed in float64."""
        return False

    def estimate(self, prober: Prober) -> dict[int, Tensor]:
        """The gradient of each wanted leaf, in the shape of its coordinates."""
        raise NotImplementedError

    def _require(self, option: str, holds: bool, expected: str) -> None:
        if not holds:
            raise GradSwapError(
                f"{self.name}: {option} must be {expected}, but is {getattr(self, option)!r}."
            )

    def _require_positive(self, option: str) -> None:
        given = getattr(self, option)
        values = [
            torch.as_tensor(each)
            for each in (given.values() if isinstance(given, dict) else [given])
        ]
        self._require(
            option,
            all(((each > 0) & each.isfinite()).all() for each in values),
            "positive and finite",
        )

    def _require_count(self, option: str) -> None:
        count = getattr(self, option)
        self._require(option, isinstance(count, int) and count > 0, "a positive integer")


def normal(shape: Sequence[int], generator: torch.Generator | None) -> Tensor:
    device = "cpu" if generator is None else generator.device
    return (
        torch.randn(tuple(shape), generator=generator, device=device, dtype=torch.float32)
        .cpu()
        .double()
    )
