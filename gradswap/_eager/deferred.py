"""Stand-ins whose torch calls wait for backward, so that a call saves only their inputs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, get_default_dtype, strided

from gradswap._arguments.outputs import StandIns
from gradswap._arguments.plan import PLAIN_TENSORS, RulePlan
from gradswap._eager.function import Node
from gradswap._eager.recorded import record
from gradswap._eager.replay import Replay
from gradswap._eager.taped import TapedRun
from gradswap._errors import GradSwapError
from gradswap._protocol.flat_call import Backward, FlatCall
from gradswap._protocol.layer import Layer
from gradswap._runtime import internals
from gradswap._runtime.context import PLAIN, Context, is_unusual
from gradswap._runtime.internals import saved_tensor_hooks
from gradswap._runtime.witness import SMALL
from gradswap._state.code import scan
from gradswap._state.reach import Reach
from gradswap._tape.placeholders import Unseen
from gradswap._tape.recording import Recording
from gradswap._tape.steps import Step, Verdict, roots

_PAUSE = 31  # calls that are recorded outright after one that ended in doubt
_MAX_OUTCOMES = 64
_OPAQUE = "uses a hand-written Function, a transform or compiled code"

_idle: list[Recording] = []


class _History:
    """What one layer's calls have shown."""

    def __init__(self, call: FlatCall, layer: Layer) -> None:
        function, self.pause, self.doubt = layer.function, 0, ""
        self.doubted: Step | None = None  # the root of the run that began the pause
        # Tapes are shared by all closures of one code, and by all modules of one class.
        inner = function.func if isinstance(function, partial) else function
        code = getattr(inner, "__code__", None)
        self.family = scan(code) if code else type(inner)
        # Seen now, such code saves starting a run again, which would repeat its side effects.
        reach = Reach(function, call.objects())
        found = [slot.value for slot in reach.slots] + [each for _, each in reach.objects.values()]
        self.is_opaque = any(map(_is_opaque, (function, *found)))
        self.outcomes: dict[Any, tuple[Replay, Backward, list[Tensor]]] = {}

    def remember(self, key: Any, replay: Replay, backward: Backward, made: list[Tensor]) -> None:
        """A repeatable stand-in need not run again for a call with this key."""
        if not any([each.requires_grad or each.numel() > SMALL for each in made]):
            if len(self.outcomes) >= _MAX_OUTCOMES:
                self.outcomes.clear()
            self.outcomes[key] = replay, backward, made


def _is_opaque(value: Any) -> bool:
    is_function = isinstance(value, type) and issubclass(value, torch.autograd.Function)
    return is_function or internals.is_compiled(value)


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
    kind: tuple[Any, ...] = (
        history.family,
        layer.traits.fuse,
        part.title,
        part.served,
        part.tensors,
        context,
        get_default_dtype(),
    )
    arguments = []
    for leaf in part.tensors:
        arguments.append(tensor := leaves[leaf])
        if type(tensor) not in PLAIN_TENSORS or tensor.layout is not strided or tensor.is_nested:
            history.doubt = f"takes a sparse tensor or a subclass as `{call.plan.paths[leaf]}`"
            return record(call, layer, part)
        kind += tensor.dtype, tensor.device, tensor.requires_grad
    root = roots.get(kind) or roots.setdefault(kind, Step(None, (), Verdict()))

    run = TapedRun(call, layer, part)
    key: tuple[Any, ...] = ()
    if (
        not part.mutable
        and not layer.spec.reads_output
        and (capture := layer.capture()).is_repeatable
    ):
        key = root, capture, call.exact, call.plan.key
        for tensor in arguments:
            key += tensor.shape, tensor.stride()
        for leaf in part.others:
            key += leaves[leaf], repr(leaves[leaf])  # since 0 == False == -0.0
        if (outcome := history.outcomes.get(key)) is not None:
            replay, backward, constants = outcome
            return run.node(replay, backward, arguments, [*map(run.keep, arguments), *constants])

    # Under a checkpoint, the second run must save what the first did, whatever came between.
    run.hooks = saved_tensor_hooks(True)
    if history.pause and history.doubted is root and not run.hooks:
        history.pause -= 1
        return record(call, layer, part)
    try:
        recording = _idle.pop()
    except IndexError:
        recording = Recording()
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
        elif key and type(source) is tuple:
            history.remember(key, run.replay, source[2], recording.inputs[len(part.tensors) :])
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
