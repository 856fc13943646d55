"""The straight-through rule."""

from torch import Tensor

from gradswap._arguments.outputs import cast_like, check_shape, is_live, require_tensor_argument
from gradswap._arguments.plan import Share
from gradswap._errors import GradSwapError
from gradswap._protocol.call import Call, Carrier, Link, Rule, link_directly, link_to, unchanged


class Identity(Rule):
    """The upstream gradient goes unchanged to the first floating argument, or to those in `wrt`."""

    name = "identity"
    owns = "first"
    reads = "none"

    def carriers(self, call: Call, share: Share) -> list[Carrier]:
        require_tensor_argument(call.plan, call.leaves, share.title)
        count = len(call.outputs)
        carriers = []
        for position, leaf in enumerate(share.owned):
            tensor: Tensor = call.leaves[leaf]
            if is_live(tensor):
                if count not in (1, len(share.owned)):
                    raise GradSwapError(
                        f"{share.title}: {count} floating outputs cannot pass their gradients to "
                        f"{len(share.owned)} input(s) unchanged. Say which goes where with an "
                        "approximation, such as `lambda x: (x, None)`."
                    )
                index = position % count
                check_shape(tensor, call.outputs[index].shape, call.layout, index, share.title)
                carriers.append((index, cast_like(tensor, call.outputs[index])))
        return carriers

    def link(self, call: Call, share: Share) -> Link | None:
        if len(share.owned) == 1 and (link := link_directly(call, call.leaves[share.owned[0]])):
            call.repeats = unchanged, None
            return link
        return link_to(self.carriers(call, share))

    def __reduce__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return "gradswap.identity"


identity = Identity()
