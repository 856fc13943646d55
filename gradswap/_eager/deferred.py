"""Stand-ins whose torch calls wait for backward, so that a call saves only their inputs."""

from functools import partial
from typing import Any

import torch
from torch import get_default_dtype, strided

from gradswap._arguments.outputs import StandIns
from gradswap._arguments.plan import PLAIN_TENSORS, RulePlan
from gradswap._eager.function import Node
from gradswap._eager.outcomes import Outcomes
from gradswap._eager.recorded import record
from gradswap._eager.taped import TapedRun
from gradswap._errors import GradSwapError
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer
from gradswap._runtime import internals
from gradswap._runtime.context import PLAIN, Context, is_unusual
from gradswap._runtime.internals import saved_tensor_hooks
from gradswap._state.code import scan
from gradswap._state.reach import Reach
from gradswap._state.streams import Streams
from gradswap._tape.placeholders import Unseen
from gradswap._tape.recording import Recording
from gradswap._tape.steps import Step, Verdict, roots

_PAUSE = 31  # calls that are recorded outright after one that ended in doubt
_MAY_RESTART = frozenset("as_tensor asarray func map submit tensor vmap".split())
_OPAQUE = "uses a hand-written Function, a transform, a conversion or compiled code"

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
        acts = any(
            each.has_side_effects or each.writes_in_place for each in reach.functions.values()
        )
        may_restart = not _MAY_RESTART.isdisjoint(reach.names)
        self.is_opaque = (acts and may_restart) or any(map(_is_opaque, (function, *found)))
        self.is_new = True
        self.outcomes = Outcomes()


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

    run, outcomes = TapedRun(call, layer, part), history.outcomes
    key: tuple[Any, ...] = ()
    if outcomes.rest:
        outcomes.rest -= 1
    elif (
        not (part.mutable or layer.spec.reads_output) and (capture := layer.capture()).is_arithmetic
    ):
        key = root, capture, call.exact, call.plan.key
        for tensor in arguments:
            key += tensor.shape, tensor.stride()
        for leaf in part.others:
            key += leaves[leaf], repr(leaves[leaf])  # since 0 == False == -0.0
        if (outcome := outcomes.known.get(key)) is not None:
            return run.node(outcome, arguments, [*map(run.keep, arguments), *outcome.constants])

    # A checkpoint's second run must take the route of its first, whatever state has changed since.
    run.hooks = saved_tensor_hooks(True)
    in_checkpoint = run.hooks and internals.is_checkpoints(run.hooks)
    if in_checkpoint and (part.mutable or not layer.capture().is_arithmetic):
        return record(call, layer, part)
    if history.pause and history.doubted is root and not run.hooks:
        history.pause -= 1
        return record(call, layer, part)

    watches = history.is_new or in_checkpoint or (key and key in outcomes.seen_once)
    streams, history.is_new = Streams(layer.capture()) if watches else None, False
    try:
        recording = _idle.pop()
    except IndexError:
        recording = Recording()
    try:
        source = run.on(recording, recording.start(root, context, arguments, run))
    except (Unseen, Exception) as error:
        is_own = not recording.is_lost and (recording.doubt or isinstance(error, GradSwapError))
        recording.end()
        if is_own:  # no placeholder is to blame
            raise
    else:
        if recording.doubt:
            history.doubt, history.doubted, history.pause = recording.doubt, root, _PAUSE
        elif key and not recording.read_attribute:
            outcomes.add(key, run.outcome, bool(streams and streams.moved()))
        recording.end()
        _idle.append(recording)
        return source
    if streams is not None:
        streams.rewind()
    source = record(call, layer, part)
    history.is_opaque = True
    return source


def why_recorded(call: FlatCall, layer: Layer, part: RulePlan) -> str:
    """Why a call like this one runs its stand-in at once; empty if it does not."""
    history = layer.deferral = _History(call, layer)
    defer(call, layer, part)
    history.pause, reason = 0, _OPAQUE if history.is_opaque else history.doubt
    return reason and f"the approximation {reason}"
