"""The gradient of the function blurred by noise."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor

from gradswap._names import listing, public

from ._base import Bounds, Estimator, PerArgument, normal
from ._prober import Prober


@public("gradswap.estimators")
@dataclass(frozen=True, eq=False)
class smoothed(Estimator):
    """The gradient of E f(x + sigma z), for steps and noisy functions.

    >>> import torch, gradswap
    >>> _ = torch.manual_seed(0)
    >>> stairs = gradswap.grad_from(smoothed(sigma=1.0, samples=4000), batching="elementwise")(torch.floor)
    >>> torch.func.grad(stairs)(torch.tensor(0.5)).round(decimals=1)
    tensor(1.)

    It is the mean of z <g, f(x + sigma z) - f(x - sigma z)> / (2 sigma) over `samples` draws,
    two calls each, whatever the size of x. Gaussian noise is unbiased for the blurred function
    (perturbed optimizers, arXiv:2002.08676); "rademacher" noise of +-1 gives SPSA. Its noise is
    about sqrt(n / samples) times its size for n coordinates, which `batching` makes those of one row
    or element. Probes are clipped to `bounds`. The noise follows `torch.manual_seed`, or `generator`.
    """

    sigma: PerArgument = 0.1
    samples: int = 16
    _: KW_ONLY
    noise: Literal["gaussian", "rademacher"] = "gaussian"
    bounds: Bounds = None
    generator: torch.Generator | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_bounds()
        self._require_positive("sigma")
        self._require_count("samples")
        self._require(
            "noise", self.noise in ("gaussian", "rademacher"), "'gaussian' or 'rademacher'"
        )

    def estimate(self, prober: Prober) -> dict[str, Tensor]:
        leaves = prober.variables
        names = listing(leaves)
        prober.expect(2 * self.samples, f"{self.samples:,} samples")
        points = {leaf: prober.points[leaf] for leaf in leaves}
        sigmas = {
            leaf: prober.spread("sigma", prober.option("sigma", self.sigma, leaf), leaf)
            for leaf in leaves
        }
        for leaf in leaves:
            prober.require_movable(leaf, sigmas[leaf], "sigma")
        boxes = {leaf: prober.box(self.bounds, leaf) for leaf in leaves}
        totals = {leaf: torch.zeros_like(points[leaf]) for leaf in prober.wanted}
        for block in prober.blocks(self.samples):
            noise = {leaf: self._draw((len(block), *points[leaf].shape)) for leaf in leaves}
            values = prober.evaluate(
                {
                    leaf: (points[leaf] + sigmas[leaf] * torch.cat([z, -z])).clamp(*boxes[leaf])
                    for leaf, z in noise.items()
                },
                lambda _: f"{names} by noise",
            )
            scores = prober.score([value[: len(block)] - value[len(block) :] for value in values])
            for leaf, total in totals.items():
                total += (scores.sum_to_size(noise[leaf].shape[:-1])[..., None] * noise[leaf]).sum(
                    0
                )
        return {leaf: total / (2 * self.samples * sigmas[leaf]) for leaf, total in totals.items()}

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        noise = normal(shape, self.generator)
        return noise if self.noise == "gaussian" else torch.ones_like(noise).copysign(noise)
