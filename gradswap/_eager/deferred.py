"""Stand-ins whose torch calls wait for backward, so that a call saves only their inputs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, get_default_dtype

from gradswap._arguments.outputs import SINGLE, StandIns, rebuild, zero_stand_ins
from gradswap._arguments.plan import RulePlan
from gradswap._arguments.tree import align
from gradswap._eager.function import Copies, Node
from gradswap._eager.recorded import attached, may_change, record, wrote_into_argument
from gradswap._eager.replay import Replay
from gradswap._errors import GradSwapError
from gradswap._protocol.call import BaseCall
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer
from gradswap._protocol.stand_ins import isolated
from gradswap._runtime import internals
from gradswap._runtime.context import PLAIN, Context, is_unusual
from gradswap._runtime.internals import copy_on_write, saved_tensor_hooks
from gradswap._runtime.witness import SMALL
from gradswap._state.reach import Reach
from gradswap._tape.placeholders import Placeholder, Unseen
from gradswap._tape.recording import Recording
from gradswap._tape.steps import Step, Tape, Verdict, roots
from gradswap._tape.trial import is_ordinary

_PAUSE = 31  # calls that are recorded outright after one that ended in doubt
_OPAQUE = "uses a hand-written Function, a transform or compiled code"

_idle: list[Recording] = []


class _History:
    """What one layer's calls have shown."""

    def __init__(self, call: FlatCall, layer: Layer) -> None:
        function, self.pause, self.doubt = layer.function, 0, ""
        self.doubted: Step | None = None  # the root of the run that began the pause
        # Tapes are shared by all closures of one code, and by all modules of one class.
        inner = function.func if isinstance(function, partial) else function
        self.family = getattr(inner, "__code__", type(inner)), layer.traits.fuse
        # Seen now, such code saves starting a run again, which would repeat its side effects.
        reach = Reach(function, call.objects())
        self.is_opaque = any(
            internals.is_compiled(each)
            or (isinstance(each, type) and issubclass(each, torch.autograd.Function))
            for each in (
                function,
                *[slot.value for slot in reach.slots],
                *[each for _, each in reach.objects.values()],
            )
        )


def defer(call: FlatCall, layer: Layer, part: RulePlan) -> Node | StandIns | None:
    leaves = call.leaves
    for leaf in part.served:
        if leaves[leaf].requires_grad:
            break
    else:
        if layer.is_closed(part.mutable):
            return None
    if (history := layer.deferral) is None:
        history = layer.deferral = _History(call, layer)
    if history.is_opaque:
        return record(call, layer, part)

    context = Context.current(variables=False) if is_unusual() else PLAIN
    key: tuple[Any, ...] = (
        history.family,
        part.title,
        part.served,
        part.tensors,
        context,
        get_default_dtype(),
    )
    arguments = []
    for leaf in part.tensors:
        if not is_ordinary(tensor := leaves[leaf]):
            history.doubt = f"takes a sparse tensor or a subclass as `{call.plan.paths[leaf]}`"
            return record(call, layer, part)
        arguments.append(tensor)
        key += tensor.dtype, tensor.device, tensor.requires_grad
    root = roots.get(key) or roots.setdefault(key, Step(None, (), Verdict()))
    # Under a checkpoint, the second run must save what the first did, whatever came between.
    hooks = saved_tensor_hooks(True)
    if history.pause and history.doubted is root and not hooks:
        history.pause -= 1
        return record(call, layer, part)

    try:
        recording = _idle.pop()
    except IndexError:
        recording = Recording()
    run = _Run(call, layer, part, hooks)
    try:
        source = run.on(recording, recording.start(root, context, arguments, run))
    except (Unseen, Exception) as error:
        is_own = recording.doubt or isinstance(error, GradSwapError)
        recording.end()
        if is_own:  # no placeholder is to blame
            raise
    else:
        if recording.doubt:
            history.doubt, history.doubted, history.pause = recording.doubt, root, _PAUSE
        recording.end()
        _idle.append(recording)
        return source
    source = record(call, layer, part)
    history.is_opaque = True
    return source


def why_recorded(call: FlatCall, layer: Layer, part: RulePlan) -> str:
    """Why a call like this one runs its stand-in at once; empty if it does not."""
    history = layer.deferral = _History(call, layer)
    defer(call, layer, part)
    history.pause, reason = 0, _OPAQUE if history.is_opaque else history.doubt
    return reason and f"the approximation {reason}"


class _Run:
    """A stand-in's run on placeholders, and the source of gradients that comes of it."""

    __slots__ = ("call", "hooks", "is_private", "is_small", "layer", "part")

    def __init__(self, call: FlatCall, layer: Layer, part: RulePlan, hooks: object) -> None:
        self.call, self.layer, self.part, self.hooks = call, layer, part, hooks
        self.is_private = self.is_small = True

    def keep(self, tensor: Tensor) -> Tensor:
        if tensor.numel() <= SMALL:
            return tensor.clone()
        self.is_small = False
        if may_change(tensor, self.call, self.layer):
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
        if not recording.doubt:
            slots = self._slots(recording, result)
            replay = slots and (recording.step.next.get(slots) or self._replay(recording, slots))
            if not replay:
                recording.settle("returns a constant, None or another shape for an output")
            elif recording.has_changed():
                recording.settle("changes a tensor that it has used")
            else:
                del result
                if not recording.has_leaked():
                    return self._node(recording, replay)
                values = recording.settle("stores a value that it computes")
                return attached(
                    call,
                    layer,
                    part,
                    rebuild(call.layout, [None] * len(call.results), [values[at] for at in slots]),
                )
        arguments = slice(len(part.tensors))
        if recording.versions[arguments] != [
            *map(internals.version_of, recording.originals[arguments])
        ]:
            raise wrote_into_argument(part)
        return attached(call, layer, part, result)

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
        return recording.step.next.setdefault(slots, replay)

    def _node(self, recording: Recording, replay: Replay) -> Node | StandIns | None:
        call, saved = self.call, recording.inputs
        if not replay.variables:
            readers = [self.layer.function, *[call.leaves[leaf] for leaf in self.part.others]]
            return zero_stand_ins(call.outputs, [], readers)
        if self.is_private:
            saved = Copies(saved)
            saved.is_cheap = self.is_small and replay.has_served_all
        inputs = [*map(recording.originals.__getitem__, replay.variables)]
        return inputs, saved, partial(replay.backward, recording.numbers)
