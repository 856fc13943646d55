"""One run of a stand-in on placeholders, and the source of gradients that comes of it."""

from functools import partial
from typing import Any

from torch import Tensor

from gradswap._arguments.outputs import SINGLE, StandIns, rebuild, zero_stand_ins
from gradswap._arguments.plan import RulePlan
from gradswap._arguments.tree import align
from gradswap._eager.function import CheapCopies, Copies, Node
from gradswap._eager.outcomes import Outcome
from gradswap._eager.recorded import attached, may_change, wrote_into_argument
from gradswap._eager.replay import Replay
from gradswap._protocol.call import BaseCall
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer
from gradswap._protocol.stand_ins import isolated
from gradswap._runtime.internals import copy_on_write
from gradswap._runtime.witness import SMALL
from gradswap._tape.placeholders import Placeholder, Unseen
from gradswap._tape.recording import Recording
from gradswap._tape.steps import Tape


class TapedRun:
    __slots__ = ("call", "hooks", "is_private", "is_small", "layer", "outcome", "part")

    hooks: object
    outcome: Outcome

    def __init__(self, call: FlatCall, layer: Layer, part: RulePlan) -> None:
        self.call, self.layer, self.part = call, layer, part
        self.is_private = self.is_small = True

    def keep(self, tensor: Tensor) -> Tensor:
        if tensor.numel() <= SMALL:
            return tensor.clone()
        self.is_small = False
        # Beside a function that reads no state, large data is left to torch's check.
        is_data = not tensor.requires_grad and self.layer.is_closed(self.part.mutable)
        if not is_data and may_change(tensor, self.call, self.layer):
            return copy_on_write(tensor)
        self.is_private = False
        return tensor

    def prepare(self, kept: list[Tensor]) -> list[Tensor]:
        call, tensors = self._with(kept), self.part.tensors
        shared = [at for at in tensors if call.leaves[at] is self.call.leaves[at]]
        leaves = isolated(call, self.part, shared if self.layer.writes or self.hooks else ()).leaves
        return [leaves[at] for at in tensors]

    def _with(self, tensors: list[Tensor]) -> FlatCall:
        call, leaves = self.call, tensors
        if len(leaves) != len(call.leaves):
            leaves = list(call.leaves)
            for at, leaf in enumerate(self.part.tensors):
                leaves[leaf] = tensors[at]
        twin = FlatCall(call.exact, call.plan, leaves)
        twin.results, twin.layout, twin.outputs = call.results, call.layout, call.outputs
        return twin

    def on(self, recording: Recording, placeholders: list[Any]) -> Node | StandIns | None:
        call, layer, part = self.call, self.layer, self.part
        result = layer.rule.stand_in(BaseCall(self._with(placeholders), part, layer.function))
        placeholders.clear()
        if recording.is_lost:  # and the stand-in caught the exception
            raise Unseen
        if not recording.doubt:
            slots = self._slots(recording, result)
            replay = slots and (recording.step.ends.get(slots) or self._replay(recording, slots))
            if not replay:
                recording.settle("returns a constant, None or another shape for an output")
            elif (changed := recording.changed()) and not self._are_spare(recording, changed):
                recording.settle("changes a tensor that it has used")
            else:
                del result  # so that whatever still holds a placeholder is the user's
                if not recording.has_leaked():
                    self.outcome = Outcome(
                        replay, recording.numbers, recording.inputs[len(part.tensors) :]
                    )
                    return self.node(self.outcome, recording.originals, recording.inputs)
                values = recording.settle("stores a value that it computes")
                result = rebuild(
                    call.layout, [None] * len(call.results), [values[at] for at in slots]
                )
        if any(at < len(part.tensors) for at in recording.changed()):
            raise wrote_into_argument(part)
        return attached(call, layer, part, result)

    def _are_spare(self, recording: Recording, changed: list[int]) -> bool:
        """Whether these inputs, such as running statistics, are fully served by their copies."""
        pairs = [(recording.originals[at], recording.inputs[at]) for at in changed]
        is_copied = all(
            kept is not original and not original.requires_grad for original, kept in pairs
        )
        return is_copied and min(changed) >= len(self.part.tensors)

    def _slots(self, recording: Recording, result: Any) -> tuple[int, ...]:
        """Those of the outputs' stand-ins, if all have one."""
        layout = self.call.layout
        if layout is SINGLE and type(result) is Placeholder and result.recording is recording:
            return (result.slot,)
        found = align(layout.tree, result, "output", self.part.title)
        lined = [found[at] for at in layout.floating]
        is_taped = all(type(each) is Placeholder and each.recording is recording for each in lined)
        return tuple([each.slot for each in lined]) if is_taped else ()

    def _replay(self, recording: Recording, slots: tuple[int, ...]) -> Replay | None:
        trial, part = recording.tried(), self.part
        is_live = any(each.requires_grad for each in recording.originals)
        for slot, output in zip(slots, self.call.outputs, strict=True):
            value = trial.values[slot]
            is_floating = value.is_floating_point() or value.is_complex()
            if value.shape != output.shape or not is_floating or value.requires_grad != is_live:
                return None
        served = [
            at
            for at, leaf in enumerate(part.tensors)
            if leaf in part.served and recording.originals[at].requires_grad
        ]
        read = [
            at
            for at in trial.reached(slots)
            if at >= len(part.tensors) and recording.inputs[at].requires_grad
        ]
        tape = Tape(recording.step, len(part.tensors), slots)
        replay = Replay(
            tape,
            recording.context,
            served,
            read,
            self.call.layout,
            part.title,
            self.layer.traits.fuse,
        )
        return recording.step.ends.setdefault(slots, replay)

    def node(
        self, outcome: Outcome, originals: list[Tensor], saved: list[Tensor]
    ) -> Node | StandIns:
        replay = outcome.replay
        if not replay.variables:
            readers = [self.layer.function, *[self.call.leaves[leaf] for leaf in self.part.others]]
            return zero_stand_ins(self.call.outputs, [], readers)
        if self.is_private:
            saved = (CheapCopies if self.is_small and replay.has_served_all else Copies)(saved)
        return (
            [*map(originals.__getitem__, replay.variables)],
            saved,
            partial(replay.backward, outcome.numbers),
        )
