"""Evaluates the exact function at many points, in blocks of bounded memory.

An estimator sees each argument as float64 *coordinates* of shape (*groups, n). The groups are
what `batching` makes independent: none, the rows, or every element. One probe moves all groups
at once, and `score` reads off each group's share of the change.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from gradswap._arguments.arrays import dense
from gradswap._arguments.plan import is_floating
from gradswap._errors import GradSwapError
from gradswap._names import listing
from gradswap._protocol.call import Call

Points = dict[str, Tensor]  # by leaf, of shape (probes, *groups, n)
Label = Callable[[int], str]  # says what a probe moved

PROGRESS_DELAY = 3.0  # seconds
_BLOCK_ELEMENTS, _BLOCK_PROBES, _STACK_ELEMENTS = 2**21, 1024, 2**18


class Limits(Protocol):
    @property
    def max_calls(self) -> int: ...
    @property
    def retries(self) -> int: ...


class Prober:
    def __init__(
        self,
        call: Call,
        upstream: dict[str, Tensor] | None,
        wanted: Collection[str],
        limits: Limits,
        widen: bool,
    ) -> None:
        """With `widen`, NumPy code is probed in float64."""
        self.call, self.limits, self.title = call, limits, call.title
        upstream = upstream or {
            path: torch.ones(each.shape, device="cpu") for path, each in call.outputs.items()
        }
        self.leaves = {leaf: each.detach() for leaf, each in call.tensors.items()}
        for leaf, tensor in self.leaves.items() if call.numpy else ():
            if is_floating(tensor):
                narrowest = torch.float32 if tensor.dtype is torch.bfloat16 else tensor.dtype
                dtype = torch.promote_types(tensor.dtype, torch.float64 if widen else narrowest)
                self.leaves[leaf] = tensor.cpu().to(dtype)
        self.handed = {leaf: call.hand_over(each) for leaf, each in self.leaves.items()}
        self.outputs, self.upstream = (
            list(upstream),
            [_wide(each.detach()) for each in upstream.values()],
        )
        self.wanted = [
            leaf for leaf, each in self.leaves.items() if leaf in wanted and each.numel()
        ]
        self.variables = [leaf for leaf in call.variables if self.leaves[leaf].numel()]
        self.batched = call.batching
        self.batching = next(iter(self.batched.values()), None)
        self.groups = self._find_groups()
        self.size = max(1, sum(each.numel() for each in (*self.leaves.values(), *self.upstream)))
        self.points = {
            leaf: self.coordinates(leaf, self.leaves[leaf])
            for leaf in {*self.wanted, *self.variables}
        }
        self._bar: Any = None
        self._failure: Exception | None = None
        # What the probes' results have shown: their precision, and whether they are integers.
        self.eps = max((torch.finfo(self.precision(leaf)).eps for leaf in self.wanted), default=0.0)
        self.is_discrete = False

    def repeats(self) -> bool:
        """`call.repeats`, whose rerun may fail as any probe may."""
        for _ in range(self.limits.retries):
            with suppress(Exception):
                return self.call.repeats
        return self.call.repeats

    def _find_groups(self) -> tuple[int, ...]:
        if self.batching is None:
            return ()
        given = [tuple(self.leaves[leaf].shape) for leaf in self.batched]
        made = [tuple(each.shape) for each in self.upstream]
        if self.batching == "rows":
            fits = len({shape[:1] for shape in given + made}) == 1 and bool(made[0])
        else:
            fits = len(set(made)) == 1 and all(_broadcasts(shape, made[0]) for shape in given)
        if not fits:
            raise GradSwapError(
                f"{self.title}: batching={self.batching!r} does not fit arguments of shapes {given} "
                f"and outputs of shapes {made}. Name the batched arguments, as in "
                f"batching={{'x': {self.batching!r}}}, or leave it out."
            )
        return made[0][:1] if self.batching == "rows" else made[0]

    def coordinates(self, leaf: str, tensor: Tensor) -> Tensor:
        """A tensor of the argument's shape, as coordinates."""
        lead: tuple[int, ...] = ()
        if self.batching and leaf in self.batched:
            lead = self.groups if self.batching == "rows" else tuple(tensor.shape)
        return real_parts(tensor).reshape(*[1] * (len(self.groups) - len(lead)), *lead, -1)

    def as_gradient(self, leaf: str, estimate: Tensor) -> Tensor:
        estimate = estimate.sum_to_size(self.points[leaf].shape)
        return self.as_tensors(self.call.tensors[leaf], estimate[None])[0]

    def rounded(self, leaf: str, coordinates: Tensor) -> Tensor:
        """What the function will really get."""
        return coordinates.to(self.precision(leaf)).double()

    def require_movable(self, leaf: str, step: Tensor, option: str) -> None:
        point = self.points[leaf]
        if (
            (self.rounded(leaf, point + step) == self.rounded(leaf, point)) & point.isfinite()
        ).any():
            raise GradSwapError(
                f"{self.title}: {option} is too small to change `{leaf}` in "
                f"{self.precision(leaf)}. Use a larger one, or a wider dtype."
            )

    def box(self, bounds: Any, leaf: str) -> tuple[Tensor, Tensor]:
        """The lower and the upper bound of each coordinate."""
        point = self.points[leaf]
        low, high = self.option("bounds", bounds, leaf, None) or (None, None)
        if low is None and high is None:
            return torch.full_like(point, -torch.inf), torch.full_like(point, torch.inf)
        low = self.spread("bounds", -torch.inf if low is None else low, leaf)
        high = self.spread("bounds", torch.inf if high is None else high, leaf)
        # A value that was clamped to a bound may lie past it by rounding.
        dtype = self.call.tensors[leaf].real.dtype
        outside = (point < low.to(dtype).minimum(low)) | (point > high.to(dtype).maximum(high))
        if (outside | (low >= high)).any():
            raise GradSwapError(
                f"{self.title}: `{leaf}` lies outside its bounds, or they leave no room. "
                "Clamp the argument, or widen the bounds."
            )
        return low, high

    def precision(self, leaf: str) -> torch.dtype:
        return self.leaves[leaf].real.dtype

    def option(self, option: str, given: Any, leaf: str, default: Any = ...) -> Any:
        """This leaf's entry in an option that may be a dict by argument name."""
        if not isinstance(given, Mapping):
            return given
        names = list(self.call.arguments)
        name = max((name for name in names if leaf.startswith(name)), key=len)
        found = given.get(leaf, given.get(name, default))
        if found is ... or set(given) - {*names, *self.leaves}:
            raise GradSwapError(
                f"{self.title}: {option} has entries for {listing(given)}, but the arguments are "
                f"{listing(names)}, and `{name}` needs one. Use those names."
            )
        return found

    def spread(self, option: str, value: Any, leaf: str) -> Tensor:
        """A number or array, for each of the leaf's coordinates."""
        tensor, like = (
            torch.as_tensor(
                value.cpu() if isinstance(value, Tensor) else value,
                dtype=torch.float64,
                device="cpu",
            ).detach(),
            self.leaves[leaf],
        )
        if not _broadcasts(tensor.shape, like.shape):
            raise GradSwapError(
                f"{self.title}: {option} has shape {tuple(tensor.shape)}, which does not broadcast "
                f"to `{leaf}` of shape {tuple(like.shape)}. Pass a number, or a dict by name."
            )
        tensor = tensor.expand(like.shape)
        return self.coordinates(
            leaf, torch.complex(tensor, tensor) if like.is_complex() else tensor
        )

    def expect(self, probes: float, what: str) -> None:
        """Announce the pass's probes, before the first."""
        if probes > self.limits.max_calls:
            raise GradSwapError(
                f"{self.title}: {what} would take {probes:,.0f} calls, and max_calls is "
                f"{self.limits.max_calls:,}. Declare batching=, or finite_difference's radius= or "
                "sparsity=, if they are true; use gradswap.autodiff for NumPy code; select fewer "
                "arguments with wrt=; or raise max_calls. estimators.smoothed helps only with about as "
                "many samples as coordinates."
            )
        if "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty()):
            from tqdm.auto import tqdm

            self._bar = tqdm(
                total=probes,
                desc=self.title.split("`")[1],
                unit="probe",
                delay=PROGRESS_DELAY,
                leave=False,
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def blocks(self, count: int) -> Iterator[range]:
        """Consecutive ranges, each small enough to hold two probes per entry."""
        length = max(1, min(_BLOCK_PROBES, _BLOCK_ELEMENTS // self.size) // 2)
        return (range(start, min(start + length, count)) for start in range(0, count, length))

    def score(self, changes: Sequence[Tensor]) -> Tensor:
        """The inner product of the upstream gradient with each change, of shape (probes, *groups)."""
        total: Any = 0
        for change, upstream in zip(changes, self.upstream, strict=True):
            product = torch.where(upstream == 0, 0, (change * upstream.conj()).real)
            total = total + product.reshape(len(change), *self.groups, -1).sum(-1)
        return total

    def evaluate(self, points: Points, label: Label, strict: bool = True) -> list[Tensor]:
        """Each floating output at each point, in float64, of shape (probes, *output's).

        Unless `strict`, a probe that fails gives NaN, and `raise_failure` tells of it until the next
        evaluation.
        """
        call, self._failure = self.call, None
        self.repeats()
        moved = {leaf: self.as_tensors(self.leaves[leaf], each) for leaf, each in points.items()}
        count = len(next(iter(moved.values())))
        stacks = self.batching == "rows" and all(leaf in self.batched for leaf in moved)
        per_call = max(1, _STACK_ELEMENTS // self.size) if stacks else 1
        starts = range(0, count, per_call)

        varying = {leaf: call.hand_over(each) for leaf, each in moved.items()}
        for leaf in self.batched.keys() - moved.keys() if stacks else ():
            varying[leaf] = call.hand_over(
                self.leaves[leaf].expand(count, *self.leaves[leaf].shape)
            )

        def change_for(start: int) -> dict[str, Any]:
            handed = self.handed.copy()
            for leaf, block in varying.items():
                if stacks:
                    part = block[start : start + per_call]
                    handed[leaf] = part.reshape(len(part) * self.groups[0], *part.shape[2:])
                else:
                    handed[leaf] = block[start, ...]
            return handed

        def describe(probe: int) -> str:
            where = [f"{leaf} = {_brief(each[probe])}" for leaf, each in moved.items()]
            return f"the probe that moved {label(probe)}, at {', '.join(where)}"

        shapes = [tuple(each.shape) for each in self.upstream]
        columns: list[list[np.ndarray]] = [[] for _ in shapes]
        size = self.size * per_call
        with closing(
            call.exact_each(map(change_for, starts), size, return_exceptions=True)
        ) as results:
            for start, outputs in zip(starts, results, strict=True):
                for _ in range(self.limits.retries):
                    if isinstance(outputs, Exception) or any(
                        np.isnan(each).any() for each in outputs
                    ):
                        (outputs,) = call.exact_each(
                            [change_for(start)], size, return_exceptions=True
                        )
                probes = min(per_call, count - start)
                expected = (
                    [(probes * shape[0], *shape[1:]) for shape in shapes] if stacks else shapes
                )
                if isinstance(outputs, Exception) or [each.shape for each in outputs] != expected:
                    self._note_failure(outputs, expected, describe(start), probes)
                    if strict:
                        self.raise_failure()
                    outputs = [np.full(shape, np.nan) for shape in expected]
                for column, output in zip(columns, outputs, strict=True):
                    column.append(output)
                if self._bar is not None:
                    self._bar.update(probes)

        values = []
        for at, (column, like) in enumerate(zip(columns, call.outputs.values(), strict=True)):
            stacked = np.concatenate(column) if stacks else np.array(column)
            self.is_discrete = stacked.dtype.kind in "biu"
            self.eps = max(self.eps, 0 if self.is_discrete else float(np.finfo(stacked.dtype).eps))
            value = _wide(torch.from_numpy(stacked.astype(np.result_type(stacked, float)))).reshape(
                count, *shapes[at]
            )
            values.append(value.to(torch.complex128) if like.is_complex() else value)
            # What was NaN at the call itself gives a NaN gradient, as it would in torch.
            if (
                not np.isfinite(stacked).all()
                and (
                    bad := ~value.isfinite() & (self.upstream[at] != 0) & _wide(like).isfinite()
                ).any()
            ):
                self._failure = self._failure or GradSwapError(
                    f"{self.title}: `{self.outputs[at]}` is NaN or infinite for "
                    f"{describe(int(bad.nonzero()[0, 0]))}. Keep the probes inside the function's "
                    "domain, with bounds= or a smaller step."
                )
        if strict:
            self.raise_failure()
        return values

    def _note_failure(self, outputs: Any, shapes: list[Any], probe: str, probes: int) -> None:
        if isinstance(outputs, Exception):
            others = f", or one of the {probes - 1} stacked with it" if probes > 1 else ""
            outputs.add_note(
                f"{self.title}: raised by {probe}{others}. If it fails at random, pass retries=."
            )
            self._failure = self._failure or outputs
            return
        at = next(at for at, each in enumerate(outputs) if each.shape != shapes[at])
        self._failure = self._failure or GradSwapError(
            f"{self.title}: `{self.outputs[at]}` should have shape {shapes[at]}, but has shape "
            f"{outputs[at].shape} for {probe}. Return one shape near the point, and check `batching`."
        )

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    @staticmethod
    def as_tensors(like: Tensor, coordinates: Tensor) -> Tensor:
        if like.is_complex():
            coordinates = torch.view_as_complex(coordinates.reshape(-1, 2).contiguous()).reshape(
                len(coordinates), -1
            )
        dtype = (
            torch.promote_types(like.dtype, torch.complex64)
            if coordinates.is_complex()
            else like.dtype
        )
        return coordinates.reshape(len(coordinates), *like.shape).to(dtype).to(like.device)


def _wide(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.cpu().resolve_conj().to(torch.complex128)
    return dense(tensor).cpu().double()


def real_parts(tensor: Tensor) -> Tensor:
    """In float64 on the CPU, with a last axis of two for a complex tensor."""
    tensor = _wide(tensor.detach())
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)


def _brief(tensor: Tensor) -> str:
    return np.array2string(_wide(tensor).numpy(), threshold=8, precision=9, separator=", ")
