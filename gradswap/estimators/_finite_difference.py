"""The finite-difference rule: its options, and the way from a call's tensors to flat arrays and back."""

import math
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import closing, suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np
from torch import Tensor

from gradswap._errors import GradSwapError
from gradswap._names import listing, public
from gradswap._protocol.call import Call
from gradswap._protocol.rule import Rule

from ._base import Bounds, Estimator, PerArgument
from ._differences.colouring import Colouring
from ._differences.derivatives import Derivatives, Known
from ._differences.jacobian import Untrusted
from ._flat import Flat
from ._prober import Prober

_SIDES = {"central": 0, "forward": 1, "backward": -1, "complex": 0}
_SURVEY_CALLS = 12
_INSIST = "or insist with finite_difference(step=...)."
_CAUSES = {
    "steps": "is flat between steps in {}, so differences would be zero. Use "
    f"estimators.smoothed(sigma=...), {_INSIST}",
    "noise": "has no steady slope in {} at any step. If a solver inside makes that noise, tighten its "
    f"tolerance (rtol=1e-9, say). If the function has steps, use estimators.smoothed(sigma=...), {_INSIST}",
    "random": "is random in a way that cannot be replayed, so differences in {} would be noise. Let it "
    f"draw from a Generator that it takes as an argument, use estimators.smoothed(sigma=...), {_INSIST}",
    "undefined": "is NaN or infinite next to the point in {}. Keep the probes "
    "inside its domain, with bounds=.",
    "declaration": "has an output that depends on {}, which radius=, sparsity= or batching= rules "
    "out. Widen that declaration, or leave it out.",
    "complex": "does not carry an imaginary part through {}, as abs, real and casts do not. Leave out "
    "method='complex'.",
}


@public("gradswap.estimators")
@dataclass(frozen=True, eq=False)
class finite_difference(Estimator):
    """<g, f(x + h e) - f(x - h e)> / 2h for each coordinate e, for smooth functions.

    >>> import numpy as np, torch, gradswap
    >>> log = gradswap.grad_from(finite_difference())(np.log)
    >>> torch.func.grad(log)(torch.tensor(0.25))
    tensor(4.)

    With no `step`, each coordinate gets an error estimate, and a step that shrinks under curvature
    and grows under noise (after Moré and Wild, "Estimating derivatives of noisy simulations"). A
    slope that cannot be trusted raises. It costs two calls per coordinate and about a dozen more;
    `method="forward"`, `"backward"` and `"complex"` cost one. It also gives forward mode and second
    derivatives.

    With `radius`, an output depends only on inputs within that many places along each axis; with
    `sparsity`, on those that a matrix of outputs by inputs marks. Inputs that share no output are
    then probed together. No probe crosses `bounds`, a pair (low, high) with None for no bound. These
    and `step` may be dicts by argument name. NumPy code is probed in float64 unless `float64` is False.
    """

    step: PerArgument | None = None
    _: KW_ONLY
    method: Literal["central", "forward", "backward", "complex"] = "central"
    bounds: Bounds = None
    radius: int | tuple[int, ...] | dict[str, Any] | None = None
    sparsity: Any = None
    float64: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step is not None:
            self._require_positive("step")
        self._require("method", self.method in _SIDES, f"one of {listing(_SIDES)}")
        self._require_bounds()
        radii = self.radius.values() if isinstance(self.radius, Mapping) else [self.radius or 0]
        whole = all(np.asarray(each).dtype.kind in "iu" and np.min(each) >= 0 for each in radii)
        self._require("radius", whole, "a whole number from 0, or one for each axis")

    def traits(self) -> Rule.Traits:
        declares = self.radius is not None or self.sparsity is not None  # which speak of one item
        traits = super().traits()
        return replace(traits, derivative=True, batches=traits.batches and not declares)

    def vjp(self, call: Call, grad_output: dict[str, Tensor], wanted: set[str]) -> dict[str, Any]:
        if not any(each.any() for each in grad_output.values()):
            return self._zeros(call, wanted)
        found = self._derive(
            call, wanted, lambda flat, of: flat.by_path(of.vjp(flat.outputs(grad_output)))
        )
        return self._zeros(call, wanted) | found

    def jvp(self, call: Call, tangents: dict[str, Tensor]) -> dict[str, Any]:
        moved = {path for path, tangent in tangents.items() if tangent.any()}
        found = self._derive(
            call, moved, lambda flat, of: flat.by_output(of.jvp(flat.inputs(tangents)))
        )
        return {path: each.new_zeros(each.shape) for path, each in call.outputs.items()} | found

    def hvp(
        self,
        call: Call,
        grad_output: dict[str, Tensor],
        tangents: dict[str, Tensor],
        wanted: set[str],
    ) -> dict[str, Any]:
        moved = {path for path, tangent in tangents.items() if tangent.any()}

        def product(flat: Flat, of: Derivatives) -> dict[str, Tensor]:
            return flat.by_path(of.hvp(flat.outputs(grad_output), flat.inputs(tangents)))

        return self._zeros(call, wanted) | self._derive(call, wanted | moved, product)

    def _derive(
        self,
        call: Call,
        paths: Collection[str],
        product: Callable[[Flat, Derivatives], dict[str, Tensor]],
    ) -> dict[str, Tensor]:
        prober = Prober(call, None, paths, self, self.float64)
        if not prober.wanted or not any(each.numel() for each in call.outputs.values()):
            return {}
        flat = Flat(prober, self.bounds, self.step)
        colouring = flat.colouring(self.radius, self.sparsity)
        probes = colouring.size * (1 + (self.method == "central")) + flat.chooses * _SURVEY_CALLS
        prober.expect(probes, f"the {len(flat.steps):,} coordinates of {listing(prober.wanted)}")
        try:
            with closing(prober), np.errstate(all="ignore"):
                return product(flat, self._derivatives(flat, colouring))
        except (Untrusted, GradSwapError) as error:
            coordinate, cause = error.args if isinstance(error, Untrusted) else (0, "")
            if cause in ("", "noise", "random") and _has_diverged(call):
                # A sampler or a line search can step back from a NaN, and not from an error.
                return {
                    path: each * math.nan for path, each in (call.tensors | call.outputs).items()
                }
            if not cause:
                raise
            if cause == "undefined":
                prober.raise_failure()
            hint = " A `batching` that is not true does this too." * (
                cause == "noise" and bool(prober.batching)
            )
            message = _CAUSES[cause].format(flat.name(coordinate))
            raise GradSwapError(f"{call.title}: the function {message}{hint}") from None

    def _derivatives(self, flat: Flat, colouring: Colouring) -> Derivatives:
        prober = flat.prober
        known = prober.call.cache.setdefault((id(self), *prober.wanted), Known())
        if known.base is None and flat.chooses and not prober.repeats():
            raise Untrusted(0, "random")
        problem = flat.problem(known, self.method == "central")
        declared = (
            self.radius is not None
            or self.sparsity is not None
            or (flat.chooses and bool(prober.batching))
        )
        derivatives = Derivatives(
            problem=problem,
            colouring=colouring,
            steps=flat.steps,
            side=_SIDES[self.method],
            tests_colouring=declared and colouring.size < len(flat.steps),
            looks_discrete=flat.chooses and flat.looks_discrete(problem),
            known=known,
        )
        if self.method == "complex" and known.blocks is None:
            derivatives.take_complex_steps()
        return derivatives


def _has_diverged(call: Call) -> bool:
    """Whether the call itself failed: it holds a NaN or an infinity, or a solver in it warns."""
    if not all(each.isfinite().all() for each in (call.served | call.outputs).values()):
        return True
    with warnings.catch_warnings(record=True, action="always") as raised, suppress(Exception):
        call.exact()
    return any(
        issubclass(each.category, RuntimeWarning) or "ODEint" in each.category.__name__
        for each in raised
    )
