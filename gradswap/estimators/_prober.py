"""Evaluates the exact function at many points, in blocks of bounded memory.

An estimator sees each argument as float64 *coordinates* of shape (*groups, n). The groups are
what `batching` makes independent: none, the rows, or every element. One probe moves all groups
at once, and `score` reads off each group's share of the change.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradswap._arguments.plan import is_floating
from gradswap._errors import GradSwapError
from gradswap._names import listing
from gradswap._protocol.call import Call

Points = dict[str, Tensor]  # by leaf, of shape (probes, *groups, n)
Label = Callable[[int], str]  # says what a probe moved

PROGRESS_DELAY = 3.0  # seconds
_BLOCK_ELEMENTS, _BLOCK_PROBES, _STACK_ELEMENTS = 2**21, 1024, 2**18


class Prober:
    def __init__(
        self,
        call: Call,
        upstream: dict[str, Tensor],
        wanted: set[str],
        max_calls: int,
        widen: bool,
    ) -> None:
        self.call, self.max_calls, self.title = call, max_calls, call.title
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
        tensor = _wide(tensor)
        lead: tuple[int, ...] = ()
        if self.batching and leaf in self.batched:
            lead = self.groups if self.batching == "rows" else tuple(tensor.shape)
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return real.reshape(*[1] * (len(self.groups) - len(lead)), *lead, -1)

    def as_gradient(self, leaf: str, estimate: Tensor) -> Tensor:
        estimate = estimate.sum_to_size(self.points[leaf].shape)
        return self._as_arguments(self.call.tensors[leaf], estimate[None])[0]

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
        tensor, like = torch.as_tensor(value, dtype=torch.float64).detach(), self.leaves[leaf]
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
        if probes > self.max_calls:
            raise GradSwapError(
                f"{self.title}: {what} would take {probes:,.0f} calls, and max_calls is "
                f"{self.max_calls:,}. Declare batching='elementwise' or 'rows' if that is true, "
                "select fewer arguments with wrt=, use estimators.smoothed, or raise max_calls."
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

    def magnitude(self, values: Sequence[Tensor]) -> Tensor:
        """Like `score`, with nothing cancelling."""
        return self.score(
            [each.abs() * g.sgn() for each, g in zip(values, self.upstream, strict=True)]
        )

    def evaluate(self, points: Points, label: Label, finite: bool = True) -> list[Tensor]:
        """Each floating output at each point, in float64, of shape (probes, *output's)."""
        call = self.call
        moved = {leaf: self._as_arguments(self.leaves[leaf], each) for leaf, each in points.items()}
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

        columns: list[list[Any]] = [[] for _ in self.upstream]
        shapes = [tuple(each.shape) for each in self.upstream]
        with closing(call.exact_each(map(change_for, starts), self.size * per_call)) as results:
            for start in starts:
                probes = min(per_call, count - start)
                try:
                    outputs = next(results)
                except Exception as error:
                    others = f", or one of the {probes - 1} stacked with it" if probes > 1 else ""
                    error.add_note(f"{self.title}: raised by {describe(start)}{others}.")
                    raise
                for index, output in enumerate(outputs):
                    expected = (
                        (probes * shapes[index][0], *shapes[index][1:]) if stacks else shapes[index]
                    )
                    if output.shape != expected:
                        raise GradSwapError(
                            f"{self.title}: `{self.outputs[index]}` should have shape "
                            f"{expected}, but has shape {output.shape} for {describe(start)}. "
                            "Return one shape near the point, and check `batching`."
                        )
                    columns[index].append(output)
                if self._bar is not None:
                    self._bar.update(probes)

        values = [
            _wide(
                torch.from_numpy(np.array(column) if not stacks else np.concatenate(column))
            ).reshape(count, *shape)
            for column, shape in zip(columns, shapes, strict=True)
        ]
        for index, (value, upstream) in enumerate(
            zip(values, self.upstream, strict=True) if finite else ()
        ):
            if (
                not np.isfinite(value.numpy()).all()
                and (bad := ~value.isfinite() & (upstream != 0)).any()
            ):
                raise GradSwapError(
                    f"{self.title}: `{self.outputs[index]}` is NaN or infinite for "
                    f"{describe(int(bad.nonzero()[0, 0]))}. Keep the probes inside the function's "
                    "domain, with bounds= or a smaller step."
                )
        return values

    @staticmethod
    def _as_arguments(like: Tensor, coordinates: Tensor) -> Tensor:
        if like.is_complex():
            coordinates = torch.view_as_complex(coordinates.reshape(-1, 2).contiguous()).reshape(
                len(coordinates), -1
            )
        return coordinates.reshape(len(coordinates), *like.shape).to(like.dtype).to(like.device)


def _wide(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.cpu().resolve_conj().to(torch.complex128)
    return tensor.cpu().double()


def _broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)


def _brief(tensor: Tensor) -> str:
    return np.array2string(_wide(tensor).numpy(), threshold=8, precision=9, separator=", ")
