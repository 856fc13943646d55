"""A decorated call inside an approximation, which goes on that one's tape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from gradswap._arguments.outputs import cast_like, convert, line_up
from gradswap._eager import route as eager
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer
from gradswap._protocol.stand_ins import evaluate
from gradswap._tape.placeholders import Placeholder
from gradswap._transforms.graft import Graft


def run(call: FlatCall, layers: Sequence[Layer], values: Sequence[Any]) -> Any:
    plan, enabled = call.plan, torch.is_grad_enabled()
    result = eager.call_exact(call, values, enabled)
    is_simple = (
        len(plan.parts) == 1 and plan.native is None and not plan.observed and not call.watch
    )
    if type(result) is Placeholder and is_simple and layers[plan.parts[0].rule].has_stand_in:
        call.finish(*convert(result, call.leaves, call.exact.name))
        (output,), (part,) = call.outputs, plan.parts
        if not enabled:
            return output.clone()
        found = evaluate(call, layers[part.rule], part)
        (stand_in,) = line_up(found, call.layout, [output.shape], part.title)
        return _tied(output.detach(), cast_like(stand_in, output))  # type: ignore[arg-type]
    for leaf in call.leaves:
        if type(leaf) is Placeholder:
            leaf.recording.settle(f"calls `{call.exact.name}`")
    call.results = [result]
    return eager.run(call, layers, values, done=True)


def _tied(output: Tensor, stand_in: Tensor) -> Tensor:
    if has_torch_function((output, stand_in)):
        return handle_torch_function(_tied, (output, stand_in), output, stand_in)
    return _Tied.apply(output, stand_in)


class _Tied(Graft):
    @staticmethod
    def forward(output: Tensor, stand_in: Tensor) -> Tensor:
        return output.clone()
