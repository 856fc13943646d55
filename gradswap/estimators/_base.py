"""What the estimators share: their options, and the prober that each backward pass gets."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradswap._arguments.tree import leaves_of
from gradswap._errors import GradSwapError
from gradswap._protocol.call import Call
from gradswap._protocol.rule import Rule

from ._prober import Prober

# A number, an array that broadcasts to the argument, or a dict of those by argument name.
PerArgument = float | Sequence[float] | Tensor | dict[str, Any]
Bounds = tuple[Any, Any] | dict[str, tuple[Any, Any]] | None


@dataclass(frozen=True, eq=False)
class Estimator(Rule):
    _: KW_ONLY
    max_calls: int = 100_000
    retries: int = 0

    def __post_init__(self) -> None:
        self._require(
            "retries", isinstance(self.retries, int) and self.retries >= 0, "a whole number from 0"
        )

    def traits(self) -> Rule.Traits:
        # An array among the options fits one item, and not a stack of them.
        arrays = any(isinstance(each, Tensor | np.ndarray) for each in leaves_of(vars(self)))
        return Rule.Traits(flat=True, batches=not arrays, costly=True)

    def vjp(self, call: Call, grad_output: dict[str, Tensor], wanted: set[str]) -> dict[str, Any]:
        found = self._zeros(call, wanted)
        if any(each.numel() for each in found.values()) and any(
            each.any() for each in grad_output.values()
        ):
            with closing(Prober(call, grad_output, wanted, self, False)) as prober:
                found |= {
                    path: prober.as_gradient(path, each)
                    for path, each in self.estimate(prober).items()
                }
        return found

    def _zeros(self, call: Call, paths: set[str]) -> dict[str, Tensor]:
        return {
            path: torch.zeros_like(tensor) for path, tensor in call.tensors.items() if path in paths
        }

    def estimate(self, prober: Prober) -> dict[str, Tensor]:
        """The gradient of each wanted leaf, in the shape of its coordinates."""
        raise NotImplementedError

    def _require(self, option: str, holds: bool, expected: str) -> None:
        if not holds:
            raise GradSwapError(
                f"{type(self).__name__}: {option} must be {expected}, but is {getattr(self, option)!r}."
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

    def _require_bounds(self) -> None:
        given = getattr(self, "bounds")  # noqa: B009
        pairs = given.values() if isinstance(given, dict) else [given or (None, None)]
        self._require(
            "bounds",
            all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs),
            "(low, high)",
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
