"""A gradient through solvers with a linear objective."""

from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from gradswap._errors import GradSwapError
from gradswap._names import public
from gradswap._protocol.rule import Rule

from ._base import Bounds, Estimator, normal
from ._prober import Prober, real_parts

# The default noise, as a multiple of the costs' root mean square.
_RELATIVE_SIGMA = 1.5


@public("gradswap.estimators")
@dataclass(frozen=True, eq=False)
class combinatorial(Estimator):
    """For y(c) = argmin <c, y>: how the solution changes when the costs move along the gradient.

    >>> import torch, gradswap
    >>> cheapest = lambda c: (c == c.min()).float()
    >>> pick = gradswap.grad_from(combinatorial(lam=2.0, sigma=0))(cheapest)
    >>> torch.func.grad(lambda c: pick(c)[0])(torch.tensor([1.0, 2.0]))
    tensor([-0.5000,  0.5000])

    It is the mean of [y(c + sigma e + lam g) - y(c + sigma e)] / lam over `samples` draws, two
    calls each: a descent direction, not an unbiased derivative. By default lam = |c| / |g|, and
    sigma follows the scale of each row's costs (adaptive I-MLE, after arXiv:2106.01798).
    `sigma=0` with a fixed `lam` is black-box interpolation (arXiv:1912.02175).

    The costs are the first floating argument, or the one in `wrt`, and the solution has their shape.
    The optimal value may be returned beside it. Probes are clipped to `bounds`; by default, costs
    that are all positive stay so.
    """

    _: KW_ONLY
    maximize: bool = False
    lam: float | None = None
    sigma: float | None = None
    samples: int = 3
    bounds: Bounds = None
    generator: torch.Generator | None = None

    def traits(self) -> Rule.Traits:
        # Calls cannot be merged, since lam is taken over a whole call.
        return replace(super().traits(), first_only=True, batches=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_bounds()
        self._require_count("samples")
        self._require("lam", self.lam is None or 0 < self.lam < torch.inf, "positive and finite")
        self._require(
            "sigma", self.sigma is None or 0 <= self.sigma < torch.inf, "zero or positive"
        )

    def estimate(self, prober: Prober) -> dict[str, Tensor]:
        leaf, output = self._costs_and_solution(prober)
        solution = list(prober.call.outputs.values())[output]
        direct = self._from_value(prober, leaf, output, solution)
        if not prober.upstream[output].any():
            return {leaf: direct}
        samples = 1 if self.sigma == 0 else self.samples
        prober.expect(2 * samples, f"{samples:,} samples")
        costs, upstream = prober.points[leaf], prober.coordinates(leaf, prober.upstream[output])
        if not upstream.isfinite().all():
            return {leaf: upstream * torch.nan}  # as loss scaling expects, and no solver could take

        sign = -1 if self.maximize else 1
        usual = _without_forbidden(sign * costs, prober.coordinates(leaf, solution) != 0)
        lam = _size(usual.flatten()) / _size(upstream.flatten()) if self.lam is None else self.lam
        sigma = _RELATIVE_SIGMA * _size(usual) if self.sigma is None else self.sigma
        low, high = prober.box(self.bounds, leaf)
        if (
            self.bounds is None and (costs >= 0).all() and costs.any()
        ):  # as Dijkstra's algorithm needs
            low = costs.minimum(1e-3 * _size(usual))
        total = torch.zeros_like(costs)
        for block in prober.blocks(samples):
            noisy = costs.expand(len(block), *costs.shape)
            if self.sigma != 0:
                noisy = noisy + sigma * normal(noisy.shape, self.generator)
            points = torch.cat([noisy + sign * lam * upstream, noisy]).clamp(low, high)
            solutions = prober.evaluate({leaf: points}, lambda _: f"the costs `{leaf}`")[output]
            total += (solutions[: len(block)] - solutions[len(block) :]).sum(0).reshape(costs.shape)
        return {leaf: direct + sign * total / (samples * lam)}

    def _costs_and_solution(self, prober: Prober) -> tuple[str, int]:
        leaf, *more = prober.call.served
        shape = prober.leaves[leaf].shape
        shapes = [each.shape for each in prober.upstream]
        output = shapes.index(shape) if shape in shapes else None
        if more or output is None:
            raise self._misfit(prober, leaf)
        return leaf, output

    def _from_value(self, prober: Prober, leaf: str, output: int, solution: Tensor) -> Tensor:
        """The gradient of the optimal value <c, y> is the solution y."""
        total, chosen = torch.zeros_like(prober.points[leaf]), real_parts(solution)
        terms = torch.where(chosen != 0, real_parts(prober.leaves[leaf]) * chosen, 0)
        for at, (value, upstream) in enumerate(
            zip(prober.call.outputs.values(), prober.upstream, strict=True)
        ):
            if at != output and upstream.any():
                fits = value.shape == terms.shape[: value.dim()]
                sums = terms.reshape(*value.shape, -1) if fits else None
                slack = 1e-6 + 16 * torch.finfo(value.dtype).eps
                if (
                    sums is None
                    or ((sums.sum(-1) - real_parts(value)).abs() > slack * sums.abs().sum(-1)).any()
                ):
                    raise self._misfit(prober, leaf)
                total += (upstream[..., None] * chosen.reshape(sums.shape)).reshape(total.shape)
        return total

    def _misfit(self, prober: Prober, leaf: str) -> GradSwapError:
        return GradSwapError(
            f"{prober.title}: it needs one tensor of costs, and a gradient only for a solution "
            f"of their shape {tuple(prober.leaves[leaf].shape)} and its optimal value; the outputs "
            f"have shapes {[tuple(each.shape) for each in prober.upstream]}. Select the costs with wrt=, "
            "return the solution as an indicator, and compute anything else outside."
        )


def _without_forbidden(costs: Tensor, chosen: Tensor) -> Tensor:
    """With zeros for costs so far above all that compete that they only stand for infinity."""
    cheapest = costs.flatten().topk(min(int(chosen.sum()) + 1, costs.numel()), largest=False).values
    limit = 1e3 * torch.cat([cheapest, costs[chosen]]).nan_to_num(0, 0, 0).abs().max()
    return costs.masked_fill(costs > limit, 0) if limit else costs


def _size(values: Tensor) -> Tensor:
    """The root mean square of each instance, without forbidden (infinite) entries; 1 for zeros."""
    size = values.nan_to_num(0, 0, 0).square().mean(-1, keepdim=True).sqrt()
    return torch.where(size > 0, size, 1)
