"""What gradswap assumes of each private torch name."""

import numpy as np
import pytest
import torch
from helpers import leaf, require_torchscript
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _python_dispatch
from torch.utils.checkpoint import checkpoint

from gradswap._runtime import internals


def inside(transform, probe):
    """What the probe sees of the argument, when a transform calls it."""
    seen = []
    transform(lambda x: seen.append(probe(x)) or x * 2)(torch.ones(2))
    return seen[0]


def within(make_context):
    def transform(function):
        def run(x):
            with make_context():
                return function(x)

        return run

    return transform


STATES = {
    "plain": (lambda f: f, ""),
    "vmap": (torch.vmap, "functorch_active under_functorch intercepted backward_is_watched"),
    "functionalize": (
        torch.func.functionalize,
        "functionalizing functorch_active under_functorch intercepted backward_is_watched",
    ),
    "dual": (within(forward_ad.dual_level), "forward_mode intercepted backward_is_watched"),
    "fake": (
        within(lambda: FakeTensorMode(allow_non_fake_inputs=True)),
        "faking count_dispatch_modes intercepted backward_is_watched",
    ),
    "make_fx": (make_fx, "recording_graph count_dispatch_modes intercepted backward_is_watched"),
    "jit": (lambda f: lambda x: torch.jit.trace(f, x), "jit_tracing intercepted"),
    "autocast": (within(lambda: torch.autocast("cpu")), "any_autocast backward_is_watched"),
}
FLAGS = sorted({name for _, names in STATES.values() for name in names.split()})


@pytest.mark.parametrize("state", STATES)
def test_flags(state):
    if state == "jit":
        require_torchscript()
    transform, names = STATES[state]
    assert inside(
        transform, lambda x: {name for name in FLAGS if getattr(internals, name)()}
    ) == set(names.split())


def test_dynamo_watches():
    seen = []

    @torch.compiler.disable(recursive=False)
    def after_a_break():
        seen.append(internals.dynamo_watches())

    torch.compile(lambda: after_a_break(), backend="eager")()
    after_a_break()
    assert seen == [True, False]


def test_trace_time():
    calls = []
    constant = internals.trace_time(lambda: calls.append(1) or 3)
    f = torch.compile(lambda x: x * constant(), fullgraph=True, backend="eager")
    assert f(torch.ones(())) + f(torch.ones(())) == 6 and calls == [1]


def test_by_id():
    class Box:
        def __init__(self, value):
            self.value = value

    read = internals.trace_time(lambda address: internals.by_id(address).value)
    f = torch.compile(lambda x, box: x * read(id(box)), fullgraph=True, backend="eager")
    assert [f(torch.ones(()), box) for box in (Box(2), Box(3))] == [2, 3]


def test_unwrapping():
    plain, batched = inside(torch.vmap, internals.unwrap)
    assert plain.shape == (2,) and batched and not inside(torch.func.jacrev, internals.unwrap)[1]
    assert inside(
        lambda f: torch.func.jacrev(torch.vmap(f)), internals.needs_gradient
    ) and not inside(torch.vmap, internals.needs_gradient)


def test_modes_can_be_left():
    def values(x):
        with internals.without_functorch():
            return internals.unwrap(x)[0].detach().numpy().tolist()

    assert inside(torch.func.jacrev, values) == [1, 1]
    with FakeTensorMode(), internals.without_dispatch_modes():
        assert type(torch.ones(1)) is torch.Tensor


def test_zero_tensor_and_fx():
    (zero,) = torch.autograd.grad((x := leaf(1.0)).sgn(), x)
    assert (
        zero == 0
        and internals.is_zero_tensor(torch._efficientzerotensor(1))
        and not internals.is_zero_tensor(x)
    )
    seen = [internals.fx_tracing(), internals.exporting()]
    torch.fx.symbolic_trace(lambda x: seen.append(internals.fx_tracing()) or x)
    assert seen == [False, False, True]


def test_legacy_batching():
    x, seen = leaf([1.0]), []
    (y := x * 2).register_hook(lambda g: seen.append(internals.is_legacy_batched(g)))
    torch.autograd.grad(y, x, torch.ones(2, 1), is_grads_batched=True)
    assert seen == [True] and not internals.is_legacy_batched(x)


def test_versions():
    x = torch.ones(3)
    witness = internals.version_witness(x)
    x[:1].add_(1)
    assert internals.versions([x, witness], [0, 1]) == 2 and not witness.numel() and x.numel() == 3


def test_hooks_and_grad_mode():
    assert not internals.saved_tensor_hooks(True)
    with torch.autograd.graph.save_on_cpu(), torch.enable_grad():
        internals.set_grad_enabled(False)
        assert internals.saved_tensor_hooks(True) and not torch.is_grad_enabled()


def test_is_private():
    x = torch.ones(2)
    transposed = torch.ones(2, 2).T.detach()
    assert internals.is_private(x) and internals.is_private(transposed)
    view = x[:1]
    shared = [x, view, torch.from_numpy(np.ones(2)), torch.ones(1).expand(2).detach()]
    assert not any(map(internals.is_private, shared))


def test_guard():
    x = torch.ones(2, 2)
    fits = internals.guard_for([x])
    others = [
        x.T,
        x.double(),
        x[:1],
        x.to("meta"),
        x.to_sparse(),
        torch._neg_view(x),
        torch.nn.Parameter(x, False),
    ]
    assert fits(x + 1) and not any(map(fits, others))


def test_lean_function_and_requests():
    seen = []

    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a + b

        @staticmethod
        def backward(ctx, grad):
            seen.append([internals.is_requested(node) for node, _ in ctx.next_functions])
            return grad, 2 * grad

    apply, a, b = internals.lean_apply(Sum), leaf(1.0), leaf(1.0)
    apply(a, b).backward(inputs=[a])
    apply(a * 1, b).backward()
    assert internals.differentiate([apply(a, b)], [torch.tensor(3.0)], [b, leaf(0.0)], False) == (
        6,
        None,
    )
    assert seen == [[True, False], [True, True], [False, True]]


def test_operators():
    operator = torch.ops.aten.mul_.Tensor
    assert (
        internals.schema_of(operator).is_mutable
        and internals.kernel_of(operator)(torch.ones(()), 3) == 3
    )
    with pytest.raises(RuntimeError, match="the message"):
        internals.assert_async(torch.tensor(False), "the message")


def test_dispatch_mode():
    class Count(internals.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args)

    x, seen = torch.ones(1), []
    with Count():
        x.sin()
    assert seen == [torch.ops.aten.sin.default]


def test_example_value():
    assert (
        inside(
            lambda f: make_fx(f, tracing_mode="symbolic"),
            lambda x: internals.example_value(x.shape[0] + 1),
        )
        == 3
    )


def test_inductor():
    internals.require_cpp_compiler()
    x = torch.arange(4.0)
    assert torch.equal(
        internals.inductor_compile(make_fx(lambda x: [x * 2 + 1])(x), [x])(x)[0], x * 2 + 1
    )


def test_levels_and_wrappers():
    levels = lambda x: (
        internals.forward_levels(),
        internals.derivative_levels(),
        internals.is_wrapped(x),
    )
    assert inside(torch.func.hessian, levels) == (1, 2, True) and levels(torch.ones(1)) == (
        0,
        0,
        False,
    )
    assert inside(
        torch.vmap, lambda x: (internals.is_batched(x), internals.unbatched(x).shape)
    ) == (True, (2,))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        assert forward_ad.unpack_dual(torch.vmap(internals.primal)(dual)).tangent is None


def test_surroundings_of_a_pass():
    x, kept = leaf(1.0), []
    (y := x * 2).register_hook(lambda _: kept.append(internals.keeps_graph()))
    y.backward(retain_graph=True)
    y.backward()
    assert kept == [True, False] and internals.autograd_is_on()
    with torch.inference_mode(), torch.device("cpu"):
        assert not internals.autograd_is_on() and internals.count_function_modes() == 1


def test_tables_and_bases():
    layer = torch.nn.PReLU()
    assert internals.parameter_table(layer)["weight"] is internals.base_of(layer.weight[:1])


def test_what_surrounds_a_call():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * internals.in_function_forward()

    assert Probe.apply(leaf(1.0)) == 1 and not internals.in_function_forward()
    with torch.device("cpu"):
        assert len(internals.function_modes()) == 1
    checkpointed = lambda f: lambda x: checkpoint(f, x, use_reentrant=False)
    assert callable(inside(checkpointed, lambda _: internals.checkpoint_frame()).recompute_fn)
    assert internals.checkpoint_frame() is None
    assert inside(
        checkpointed, lambda _: internals.is_checkpoints(internals.saved_tensor_hooks(True))
    )
    x = torch.ones(2)
    assert internals.has_one_owner(x)
    view = x[:1]
    assert not internals.has_one_owner(internals.base_of(view))


def test_copy_on_write():
    x = leaf([1.0] * 9) * 1
    copy = internals.copy_on_write(x)
    assert torch._C._is_cow_tensor(copy) and not torch._C._is_cow_tensor(
        internals.copy_on_write(x[:2])
    )
    x.data.zero_()
    array = np.from_dlpack(x.detach())
    later = internals.copy_on_write(x)
    x.add_(2)
    assert copy.all() and array.all() and not later.any()


def test_a_hollow_tensor_reports_any_use_of_its_data():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, *_, **__):
            raise LookupError(func)

    with internals.without_function_modes(), pytest.raises(LookupError, match="sin"):
        internals.hollow_tensor(Hollow).sin()
    assert internals.version_getter(x := torch.ones(1).add_(1)) == internals.version_of(x) == 1


def test_our_dispatch_mode_sets_no_flag_for_other_threads():
    with internals.DispatchMode():
        assert (
            internals.count_dispatch_modes() == 1
            and not _python_dispatch.is_in_torch_dispatch_mode()
        )
    assert not internals.count_dispatch_modes()
