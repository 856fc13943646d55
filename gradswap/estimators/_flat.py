"""The wanted arguments of a call as one vector of coordinates, and its outputs as another."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradswap._arguments.arrays import to_array
from gradswap._errors import GradSwapError

from ._differences import colouring
from ._differences.colouring import Colouring
from ._differences.derivatives import Known
from ._differences.problem import Array, Problem, scale_of
from ._prober import Prober, real_parts


class Flat:
    def __init__(self, prober: Prober, bounds: Any, step: Any) -> None:
        self.prober, self.paths = prober, prober.wanted
        self.starts = np.cumsum([0, *[prober.points[path].numel() for path in self.paths]])
        boxes = [prober.box(bounds, path) for path in self.paths]
        self.low, self.high = (self._joined([box[side] for box in boxes]) for side in (0, 1))
        self.point = self._joined([prober.points[path] for path in self.paths]).clip(
            self.low, self.high
        )
        steps = []
        for path in self.paths:
            given = prober.option("step", step, path, None)
            steps.append(prober.spread("step", math.nan if given is None else given, path))
            if given is not None:
                prober.require_movable(path, steps[-1], "step")
        self.steps = self._joined(steps)  # NaN where it is to be chosen
        self.chooses = bool(np.isnan(self.steps).any())

    def _joined(self, parts: list[Tensor]) -> Array:
        return np.concatenate([part.numpy().ravel() for part in parts])

    def _split(self, vectors: Array) -> dict[str, Array]:
        return dict(zip(self.paths, np.split(vectors, self.starts[1:-1], -1), strict=True))

    def inputs(self, tensors: Mapping[str, Tensor]) -> Array:
        leaves = self.prober.leaves
        return self.outputs(
            {path: tensors.get(path, torch.zeros_like(leaves[path])) for path in self.paths}
        )

    def outputs(self, tensors: Mapping[str, Tensor]) -> Array:
        return self._joined([real_parts(each) for each in tensors.values()])

    def by_path(self, vector: Array) -> dict[str, Tensor]:
        prober = self.prober
        return {
            path: prober.as_gradient(
                path, torch.from_numpy(part).reshape(prober.points[path].shape)
            )
            for path, part in self._split(vector).items()
        }

    def by_output(self, vector: Array) -> dict[str, Tensor]:
        outputs = self.prober.call.outputs
        parts = torch.from_numpy(vector).split(
            [each.numel() * (1 + each.is_complex()) for each in outputs.values()]
        )
        return {
            path: self.prober.as_tensors(like, part[None])[0]
            for (path, like), part in zip(outputs.items(), parts, strict=True)
        }

    def problem(self, known: Known, is_central: bool) -> Problem:
        if (
            known.base is None
            and is_central
            and not (np.isnan(self.steps) | np.isfinite([self.low, self.high])).any()
        ):
            # The value at the point cancels, so the call's own will do, in whatever precision.
            known.base, known.eps = self.outputs(self.prober.call.outputs), self.prober.eps
        elif known.base is None:
            known.base = self._evaluate(self.point[None], None)[0]
            self.prober.raise_failure()
            known.eps = self.prober.eps
        scales = [
            scale_of(part, 1.0 if known.eps > 1e-10 else 0.1)
            for part in self._split(self.point).values()
        ]
        return Problem(
            evaluate=self._evaluate,
            rounded=self._rounded,
            name=self.name,
            point=self.point,
            low=self.low,
            high=self.high,
            scale=np.concatenate(scales),
            base=known.base,
            eps=known.eps,
            # Small blocks stay in the cache, and large ones keep workers busy and stack well.
            block=2**20 if self.prober.call.executor or self.prober.batching else 2**15,
        )

    def _rounded(self, point: Array) -> Array:
        return self._joined(
            [
                self.prober.rounded(path, torch.from_numpy(part))
                for path, part in self._split(point).items()
            ]
        )

    def _evaluate(self, points: Array, moved: Array | None) -> Array:
        prober, starts = self.prober, self._split(self.point)
        # Only arguments that move are passed, so that probes of a batched one can be stacked.
        changed = {
            path: torch.from_numpy(part).reshape(len(points), *prober.points[path].shape)
            for path, part in self._split(points).items()
            if len(self.paths) == 1
            or not np.array_equal(part, np.broadcast_to(starts[path], part.shape), True)
        } or {self.paths[0]: torch.from_numpy(starts[self.paths[0]]).expand(len(points), -1)}
        values = prober.evaluate(
            changed,
            lambda at: "everything a little" if moved is None else self.name(moved[at]),
            strict=False,
        )
        parts = [
            each.numpy() if np.iscomplexobj(points) else real_parts(each).numpy() for each in values
        ]
        return np.concatenate([each.reshape(len(points), -1) for each in parts], 1)

    def name(self, coordinate: int) -> str:
        at = int(np.searchsorted(self.starts, coordinate, "right")) - 1
        path, tensor = self.paths[at], self.prober.leaves[self.paths[at]]
        position = np.unravel_index(
            (coordinate - self.starts[at]) // (1 + tensor.is_complex()), tensor.shape
        )
        return f"`{path}[{', '.join(map(str, position))}]`" if position else f"`{path}`"

    def looks_discrete(self, problem: Problem) -> bool:
        """Whether the outputs are those of a sign or a comparison, whose step at 0 no probe crosses."""
        return self.prober.is_discrete or bool(
            problem.base.any() and np.isin(problem.base, (-1, 0, 1)).all()
        )

    def colouring(self, radius: Any, sparsity: Any) -> Colouring:
        prober, outputs = self.prober, list(self.prober.call.outputs.values())
        count = math.prod(prober.groups)
        widths = [each.numel() * (1 + each.is_complex()) for each in outputs]
        parts = []
        for path in self.paths:
            pattern, reach = (
                prober.option("sparsity", sparsity, path, None),
                prober.option("radius", radius, path, None),
            )
            shape = prober.leaves[path].shape
            # A lone radius speaks of the arguments that have the outputs' shape.
            fitting = [
                each
                for each in prober.leaves.values()
                if all(each.shape == other.shape for other in outputs)
            ]
            if pattern is not None:
                parts.append(colouring.patterned(self._pattern(pattern, path, outputs)))
            elif (
                reach is not None
                and shape
                and all(shape == each.shape for each in outputs)
                and np.size(reach) in (1, len(shape))
            ):
                places = np.concatenate(
                    [np.arange(shape.numel()).repeat(1 + each.is_complex()) for each in outputs]
                )
                parts.append(
                    colouring.within(
                        np.broadcast_to(reach, len(shape)).tolist(),
                        shape,
                        1 + prober.leaves[path].is_complex(),
                        places,
                    )
                )
            elif reach is not None and (
                isinstance(radius, Mapping)
                or not fitting
                or any(each.shape == shape for each in fitting if shape)
            ):
                raise GradSwapError(
                    f"{prober.title}: radius={reach} needs outputs of the shape of `{path}`, "
                    f"{tuple(shape)}, and one number, or one for each axis. The outputs have shapes "
                    f"{[tuple(each.shape) for each in outputs]}. Use sparsity= for any other pattern."
                )
            else:
                groups = np.concatenate(
                    [np.arange(count).repeat(width // count) for width in widths]
                )
                parts.append(colouring.grouped(prober.points[path].shape, prober.groups, groups))
        return colouring.joined(parts)

    def _pattern(self, pattern: Any, path: str, outputs: list[Tensor]) -> Any:
        import scipy.sparse

        argument = self.prober.leaves[path]
        if isinstance(pattern, Tensor):
            pattern = to_array(pattern, "sparsity", self.prober.title)
        shape = (sum(each.numel() for each in outputs), argument.numel())
        if np.shape(pattern) != shape:
            raise GradSwapError(
                f"{self.prober.title}: sparsity for `{path}` should have shape {shape}, outputs by inputs, "
                f"but has shape {np.shape(pattern)}. For several arguments, pass a dict by name."
            )
        parts = np.concatenate([np.full(each.numel(), 1 + each.is_complex()) for each in outputs])
        rows, columns = (
            np.arange(shape[0]).repeat(parts),
            np.arange(shape[1]).repeat(1 + argument.is_complex()),
        )
        return (scipy.sparse.csr_array(pattern) != 0)[rows][:, columns].tocsc()
