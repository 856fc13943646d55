"""The rule for a solver whose result satisfies an equation."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from gradswap._arguments.arrays import ConversionWatch, to_array, to_tensor
from gradswap._arguments.tree import leaves_of
from gradswap._errors import GradSwapError
from gradswap._names import name_of, public
from gradswap._protocol.call import Call
from gradswap._protocol.rule import Rule
from gradswap._rules.written import load_rule, require_function
from gradswap._state.portable import portable
from gradswap.estimators._differences.problem import scale_of

from .calls import tracked
from .rule import Trace, inputs_of
from .run import Run
from .tape import Array
from .tracked import leaves

# Unknowns up to which a dense solve is the quickest, and up to which it backs up a Krylov one.
_FEW, _MAX_DENSE = 64, 2000
Tensors = dict[str, Tensor]


@public("gradswap")
def implicit(residual: Callable[..., Any]) -> Rule:
    """For a solver whose result satisfies `residual(solution, *args, **kwargs) == 0`.

    >>> import numpy as np, torch, gradswap
    >>> root = gradswap.grad_from(implicit(lambda y, x: y**3 - x))(np.cbrt)
    >>> torch.func.grad(root)(torch.tensor(8.0))
    tensor(0.0833)

    By the implicit function theorem, the gradient is -u' dF/dx where (dF/dy)' u = g. The residual is
    torch or NumPy code, with as many numbers as the solution. The solve is dense up to 64 unknowns,
    and a Krylov one beyond. It gives forward mode and second derivatives too, and never reruns the solver.
    """
    require_function(residual, "implicit", "lambda solution, x: ...")
    return _Implicit(residual)


class _Products(Protocol):
    """The residual's derivative in the solution and the arguments, as one vector in that order.

    With `to_solution`, a pull may leave the arguments out.
    """

    residual: Array

    def pull(self, rows: Array, to_solution: bool = False) -> Array: ...
    def push(self, tangent: Array) -> Array: ...


class _InTorch:
    def __init__(self, call: Call, point: Tensors) -> None:
        self.inputs = {path: each.detach().requires_grad_() for path, each in point.items()}
        solution = call.like_output([self.inputs[path] for path in call.outputs])
        with (
            torch.enable_grad(),
            ConversionWatch() as watch,
            warnings.catch_warnings(action="ignore"),
        ):
            found = call.variant(
                {path: self.inputs.get(path, each) for path, each in call.tensors.items()}
            ).apply(solution)
            self.output = torch.cat([each.reshape(-1) for each in leaves_of(found)])
        if watch.converted or not self.output.requires_grad:
            raise TypeError("its values leave torch")
        self.residual, self.solutions = _vector([self.output]), len(call.outputs)

    def pull(self, rows: Array, to_solution: bool = False) -> Array:
        seeds = torch.from_numpy(rows).to(self.output)
        inputs = list(self.inputs.values())[: self.solutions if to_solution else None]
        found = torch.autograd.grad(
            self.output, inputs, seeds, True, allow_unused=True, is_grads_batched=rows.ndim > 1
        )
        lead = rows.shape[:-1]
        parts = [
            np.zeros((*lead, x.numel()))
            if g is None
            else g.reshape(*lead, -1).double().numpy(force=True)
            for g, x in zip(found, inputs, strict=True)
        ]
        return np.concatenate(parts, -1)

    def push(self, tangent: Array) -> Array:
        """The transpose of the transpose."""
        with torch.enable_grad():
            seed = torch.zeros_like(self.output, requires_grad=True)
            found = torch.autograd.grad(
                self.output, list(self.inputs.values()), seed, True, True, materialize_grads=True
            )
            total = torch.cat([each.reshape(-1) for each in found])
            return _vector(
                torch.autograd.grad(total, seed, torch.from_numpy(tangent).to(total), True)
            )


class _InNumpy:
    def __init__(self, call: Call, point: Tensors, function: Any) -> None:
        run = Run(call.title, function, 100_000)
        inputs, slots = inputs_of(
            run, {path: _vector([each]).reshape(each.shape) for path, each in point.items()}
        )
        constants = {path: to_array(each, path, call.title) for path, each in call.tensors.items()}
        with run.running():
            solution = call.like_output([inputs[path] for path in call.outputs])
            found = call.variant(
                {path: inputs.get(path, each) for path, each in constants.items()}, run.lifted
            ).apply(solution)
            output: Any = np.concatenate([tracked(run, each).ravel() for each in leaves(found)])
        self.residual, every = (
            output.value,
            np.concatenate([each.ravel() for each in slots.values()]),
        )
        self.trace = Trace(run, {"": every}, {"": output.slots})

    def pull(self, rows: Array, to_solution: bool = False) -> Array:
        return (
            np.stack([self.pull(row) for row in rows])
            if rows.ndim > 1
            else self.trace.pull({"": rows})[""].real
        )

    def push(self, tangent: Array) -> Array:
        return self.trace.push({"": tangent})[""].real


class _Equation:
    def __init__(self, call: Call, function: Any, point: Tensors) -> None:
        self.title, self.point, self.size = (
            call.title,
            point,
            sum(each.numel() for each in call.outputs.values()),
        )
        if any(each.is_complex() for each in point.values()):
            raise GradSwapError(
                f"{call.title}: implicit takes real numbers. Pass real and imaginary parts."
            )
        try:
            self.products: _Products = _InTorch(call, point)
        except Exception as error:
            if not call.numpy and not isinstance(error, TypeError) and "numpy" not in str(error):
                raise
            self.products = _InNumpy(call, point, function)
        if (count := len(self.products.residual)) != self.size:
            raise GradSwapError(
                f"{call.title}: the residual has {count} numbers, and the solution {self.size}. Return one "
                "equation for each unknown; for a minimum, those are the objective's gradient."
            )

    @cached_property
    def matrix(self) -> Array:
        return self.products.pull(np.eye(self.size), True)[:, : self.size]

    def require_root(self) -> None:
        """The residual must be small against the terms that cancel in it."""
        if (miss := np.linalg.norm(self.products.residual)) <= 1e-6:
            return
        probes = np.random.default_rng(0).normal(size=(3, self.size))
        terms = np.linalg.norm(self.products.pull(probes) * _vector(self.point.values())) / 3**0.5
        if not miss <= 0.01 * terms:
            raise GradSwapError(
                f"{self.title}: the result is no root, since the residual's norm is {miss:.3g}. "
                "Check the equation, and that the solver converged."
            )

    def _solve(self, right: Array, transposed: bool) -> Array:
        def times(vector: Array) -> Array:
            if transposed:
                return self.products.pull(np.array(vector, float), True)[: self.size]
            return self.products.push(
                np.pad(vector, (0, sum(each.numel() for each in self.point.values()) - self.size))
            )

        if self.size > _FEW:
            from scipy.sparse.linalg import LinearOperator, gcrotmk

            eps = max(torch.finfo(each.dtype).eps for each in self.point.values())
            operator = LinearOperator((self.size, self.size), times, dtype=float)
            rounds = 500 if self.size > _MAX_DENSE else 2 + self.size // 50
            found, failed = gcrotmk(operator, right, rtol=max(1e-8, 100 * eps), maxiter=rounds)
            if not failed or not np.isfinite(right).all():
                return found
        if self.size <= _MAX_DENSE:
            with suppress(np.linalg.LinAlgError):
                return np.linalg.solve(self.matrix.T if transposed else self.matrix, right)
        raise GradSwapError(
            f"{self.title}: the residual's Jacobian in the solution is singular, or too ill-conditioned "
            "for an iterative solve. Scale the equations, or add one that makes the solution unique."
        )

    def vjp(self, upstream: Array) -> Array:
        return -self.products.pull(self._solve(upstream, True))[self.size :]

    def jvp(self, tangent: Array) -> Array:
        return -self._solve(
            self.products.push(np.concatenate([np.zeros(self.size), tangent])), False
        )


class _Implicit(Rule):
    def __init__(self, residual: Callable[..., Any]) -> None:
        self.residual = residual

    def traits(self) -> Rule.Traits:
        return Rule.Traits(
            name=name_of(self.residual),
            function=self.residual,
            leading=1,
            flat=True,
            reruns=False,
            derivative=True,
        )

    def _equation(self, call: Call) -> _Equation:
        if "equation" not in call.cache:
            equation = _Equation(call, self.residual, call.outputs | _variables(call))
            equation.require_root()
            call.cache["equation"] = equation
        return call.cache["equation"]

    def vjp(self, call: Call, grad_output: Tensors, wanted: set[str]) -> Tensors:
        return _shaped(self._equation(call).vjp(_vector(grad_output.values())), _variables(call))

    def jvp(self, call: Call, tangents: Tensors) -> Tensors:
        return _shaped(
            self._equation(call).jvp(_vector(map(tangents.__getitem__, _variables(call)))),
            call.outputs,
        )

    def hvp(self, call: Call, grad_output: Tensors, tangents: Tensors, wanted: set[str]) -> Tensors:
        """A central difference of exact gradients, along the tangent to the set of solutions."""
        equation, tangent = (
            self._equation(call),
            _vector(map(tangents.__getitem__, _variables(call))),
        )
        point, direction = (
            _vector(equation.point.values()),
            np.concatenate([equation.jvp(tangent), tangent]),
        )
        scale = np.concatenate([scale_of(_vector([each]), 0.1) for each in equation.point.values()])
        eps = max(torch.finfo(each.dtype).eps for each in equation.point.values())
        step = eps ** (1 / 3) / (np.abs(direction / scale).max() or 1)
        up, down = (
            _Equation(call, self.residual, _shaped(point + each * direction, equation.point)).vjp(
                _vector(grad_output.values())
            )
            for each in (step, -step)
        )
        return _shaped((up - down) / (2 * step), _variables(call))

    def __reduce__(self) -> tuple[Any, ...]:
        return load_rule, (implicit, [portable(self.residual)], {})

    def __repr__(self) -> str:
        return f"gradswap.implicit({name_of(self.residual)})"


def _variables(call: Call) -> Tensors:
    return {path: each for path, each in call.served.items() if path in call.variables}


def _vector(tensors: Any) -> Array:
    return np.concatenate([each.detach().cpu().double().numpy().ravel() for each in tensors])


def _shaped(vector: Array, like: Tensors) -> Tensors:
    parts = np.split(vector, np.cumsum([each.numel() for each in like.values()])[:-1])
    return {
        path: to_tensor(part, each.dtype, each.device).reshape(each.shape)
        for part, (path, each) in zip(parts, like.items(), strict=True)
    }
