"""The rule for a Jacobian that the user has written."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradswap._arguments.arrays import to_array
from gradswap._arguments.tree import map_leaves
from gradswap._errors import GradSwapError
from gradswap._names import name_of, public
from gradswap._protocol.call import Call
from gradswap._protocol.rule import Rule
from gradswap._rules.written import by_name, extras_in, load_rule, require_function
from gradswap._runtime.context import PLAIN
from gradswap._state.portable import portable


@public("gradswap")
def jacobian(fn: Callable[..., Any]) -> Rule:
    """A written Jacobian: `fn(*args, **kwargs)`, of shape `output.shape + input.shape`.

    >>> import numpy as np, torch, gradswap
    >>> square = gradswap.grad_from(jacobian(lambda x: np.diag(2 * x)), numpy=True)(lambda x: x**2)
    >>> torch.func.jacfwd(square)(torch.tensor([1.0, 3.0]))
    tensor([[2., 0.],
            [0., 6.]])

    It may also be a matrix over the flattened output and input: dense, sparse, or a SciPy
    `LinearOperator`. For several arguments, return a tuple or a dict by name. `fn` runs at most
    once per call, and serves reverse and forward mode.
    """
    require_function(fn, "jacobian", "lambda x: ...")
    return _Jacobian(fn)


class _Jacobian(Rule):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.extras = extras_in(function, "output")

    def traits(self) -> Rule.Traits:
        return Rule.Traits(
            name=name_of(self.function),
            function=self.function,
            extras=self.extras,
            flat=True,
            reruns=False,
            derivative=True,
        )

    def vjp(self, call: Call, grad_output: dict[str, Tensor], wanted: set[str]) -> dict[str, Any]:
        matrices = {name: self._matrix(call, name) for name in wanted}
        (upstream,) = grad_output.values()
        return {
            name: _times(matrix.T, upstream.conj()).conj().reshape(call.tensors[name].shape)
            for name, matrix in matrices.items()
        }

    def jvp(self, call: Call, tangents: dict[str, Tensor]) -> dict[str, Any]:
        terms = [_times(self._matrix(call, name), each) for name, each in tangents.items()]
        return {
            path: sum(terms[1:], terms[0]).reshape(output.shape)
            for path, output in call.outputs.items()
        }

    def _matrix(self, call: Call, name: str) -> Any:
        if len(call.outputs) != 1 or name not in call.names:
            raise GradSwapError(
                f"{call.title}: a Jacobian needs one floating output, and arguments that are plain "
                "tensors. Stack the outputs and unpack the containers, or use `vjp`."
            )
        if "matrices" not in call.cache:
            returned = map_leaves(
                _private, call.apply(**{name: call.output for name in self.extras})
            )  # the function may fill one buffer on every call
            # Nested lists are one matrix, as in SciPy's `jac`.
            alone = len(call.names) == 1 and isinstance(returned, list)
            call.cache["matrices"] = (
                {name: returned} if alone else by_name(call, returned, "Jacobian")
            )
        matrix = call.cache["matrices"].get(name)
        if isinstance(matrix, list | int | float | complex):
            matrix = np.asarray(matrix)
        (output,), argument = call.outputs.values(), call.tensors[name]
        full, flat = (*output.shape, *argument.shape), (output.numel(), argument.numel())
        if (shape := getattr(matrix, "shape", None)) not in (full, flat):
            raise GradSwapError(
                f"{call.title}: the Jacobian for `{name}` should have shape {full} or {flat}, but "
                f"{'is missing' if shape is None else f'has shape {tuple(shape)}'}. Put the "
                "output's axes first."
            )
        return matrix if shape == flat else matrix.reshape(flat)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_rule, (jacobian, [portable(self.function)], {})

    def __repr__(self) -> str:
        return f"gradswap.jacobian({name_of(self.function)})"


def _private(leaf: Any) -> Any:
    return (
        leaf.detach().clone()
        if isinstance(leaf, Tensor)
        else leaf.copy()
        if hasattr(leaf, "copy")
        else leaf
    )


def _times(matrix: Any, vector: Tensor) -> Any:
    if isinstance(matrix, Tensor):
        dtype = torch.promote_types(matrix.dtype, vector.dtype)
        # Autocast would round a gradient that was computed in full.
        return PLAIN.run(
            torch.matmul, matrix.to(dtype), vector.reshape(-1).to(matrix.device, dtype)
        )
    return torch.as_tensor(np.asarray(matrix @ to_array(vector, "a vector", "").reshape(-1)))
