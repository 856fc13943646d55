"""The straight-through rule."""

from typing import Any

from torch import Tensor

from gradswap._arguments.outputs import is_live, same_shape
from gradswap._errors import GradSwapError
from gradswap._protocol.call import BaseCall
from gradswap._protocol.rule import Rule


class Identity(Rule):
    """The upstream gradient goes unchanged to the first floating argument, or to those in `wrt`."""

    __module__ = "gradswap"

    def traits(self) -> Rule.Traits:
        return Rule.Traits(
            name="identity",
            first_only=True,
            reads_arguments=False,
            reads_output=False,
            reruns=False,
        )

    def stand_in(self, call: BaseCall) -> Any:
        tensors = [*call.served.values()]
        if len(tensors) == 1 and type(call.output) is Tensor:
            return tensors[0]
        count = len(call.outputs)
        if count == len(tensors):
            return call.like_output(tensors)
        if count > 1:
            raise GradSwapError(
                f"{call.title}: {count} floating outputs cannot pass their gradients to "
                f"{len(tensors)} input(s) unchanged. Say which goes where with an "
                "approximation, such as `lambda x: (x, None)`."
            )
        # A sum passes its gradient to each term. A term of another shape goes alone, to be refused.
        (output,), live = call.outputs.values(), [each for each in tensors if is_live(each)]
        misfits = [each for each in live if not same_shape(each.shape, output.shape)]
        return call.like_output([misfits[0] if misfits else sum(live[1:], live[0])])

    def __reduce__(self) -> str:
        return "identity"

    def __repr__(self) -> str:
        return "gradswap.identity"


identity = Identity()
