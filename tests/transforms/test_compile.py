"""torch.compile, export and vmap, beyond the table."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import counted, expect, gradients, leaf, require_torchscript, same_bits
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from gradswap import (
    GradFrom,
    GradSwapError,
    estimators,
    grad_from,
    identity,
    native,
    ops,
    vjp,
)
from gradswap._backward import derivative


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def slope(f, x=0.5):
    x = leaf(x)
    return torch.autograd.grad(f(x).sum(), x)[0].tolist()


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_numpy_is_never_imitated(backend):
    cbrt, fix = (grad_from(identity)(f) for f in (np.cbrt, np.fix))
    run = whole(lambda x: torch.stack([cbrt(x[0] * 1), fix(x[1] * 1)]), backend)
    expect(run(leaf([-27.0, 2.7])), [-3, 2])
    with torch.no_grad():
        expect(run(leaf([-27.0, 2.7])), [-3, 2])


@pytest.mark.parametrize(
    "transform",
    [
        whole,
        lambda f: whole(f, "inductor"),
        torch.vmap,
        lambda f: torch.export.export(GradFrom(f, native), (torch.ones(4),)).module(),
    ],
)
def test_bits_and_gradients_where_nothing_is_finite(transform):
    f = grad_from(lambda x: x * 2 + torch.inf)(lambda x: -x)
    x = leaf([0.0, torch.inf, 1e-45, 3e38])
    y = transform(lambda x: f(x))(x)
    same_bits(y, -x)
    expect(torch.autograd.grad(y.sum(), x)[0], [2] * 4)


def test_dozens_of_functions_in_one_graph():
    def make(k):
        return grad_from(lambda x: k * x, numpy=bool(k % 2))(lambda x: x * 0 + k)

    functions, counter = [make(k) for k in range(40)], CompileCounterWithBackend("aot_eager")
    run = whole(lambda x: torch.stack([f(x) for f in functions]), counter)
    for _ in range(3):
        x = leaf(0.5)
        expect(y := run(x), list(range(40)))
        assert_close(gradients(y, x), gradients(x * torch.arange(40), x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("numpy", [False, True])
def test_a_cached_compilation_never_calls_another_function(numpy):
    run = whole(lambda f, x: f(x * 1), "inductor")
    for k in (2.0, 3.0, 5.0):
        f = grad_from(lambda x: -k * x, numpy=numpy)(lambda x: x * k)
        assert run(f, leaf(1.0)) == k and slope(lambda x: run(f, x)) == -k
        f = None
        gc.collect()


def test_like_blocks_share_one_compilation():
    counter = CompileCounterWithBackend("aot_eager")
    for _ in range(12):
        assert slope(whole(nn.Sequential(GradFrom(torch.sign, nn.Tanh())), counter), 0.0) == 1
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "rule", [lambda x, gain, table: x * gain, vjp(lambda g, x, gain: g * gain)]
)
def test_changing_numbers_and_arrays_reach_numpy_code(rule):
    f = grad_from(rule, numpy=True)(lambda x, gain, table: x * gain + table[0])
    counter = CompileCounterWithBackend("aot_eager")
    run = whole(lambda x, gain, table: f(x, gain, table), counter)
    for gain in (1.5, 2.5, 3.5, 4.5):
        assert run(leaf(2.0), gain, np.array([gain])) == 3 * gain
        assert slope(lambda x: run(x, gain, np.ones(1))) == gain
    assert counter.frame_count <= 4


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_written_gradient_sees_variables_as_at_the_call(backend):
    k = 2.0
    f = grad_from(vjp(lambda g, x: k * g))(lambda x: x.round())
    run, x = whole(lambda x: f(x * 1) * 1, backend), leaf(1.0)
    first = run(x)
    k = 30.0
    total = first + run(x)
    k = 0.0
    total.backward()
    assert x.grad == 32
    del first, total
    assert not derivative.filed


def test_compiled_code_keeps_no_model_alive():
    class Model(nn.Module):
        @grad_from(torch.tanh, numpy=True)
        def forward(self, x):
            return np.sign(x)

    model = Model()
    whole(lambda model, x: model(x))(model, leaf(1.0)).backward()
    reference = weakref.ref(model)
    del model
    torch.compiler.reset()
    gc.collect()
    assert reference() is None


def test_shapes_of_numpy_code_with_no_approximation():
    f = grad_from(estimators.finite_difference(), numpy=True)(
        lambda x: (x.sum(0), np.outer(x[:, 0], x[:, 1]), 3)
    )
    run = whole(lambda x: f(x * 2)[:2], dynamic=True)
    for rows in (3, 5):
        x = torch.randn(rows, 2, requires_grad=True)
        assert_close(gradients(run(x)[1], x), gradients(4 * x[:, 0].outer(x[:, 1]), x))
    inverse = grad_from(estimators.finite_difference(), numpy=True)(
        lambda x: np.linalg.inv(x.reshape(2, 2))
    )
    expect(whole(lambda x: inverse(x), dynamic=True)(leaf([2.0, 0, 0, 4])), [[0.5, 0], [0, 0.25]])


def test_shapes_that_depend_on_values_raise():
    f = grad_from(lambda x: x, numpy=True)(lambda x: x[x > 0])
    with pytest.raises(GradSwapError, match="compiled graph expects"):
        whole(lambda x: f(x))(leaf([1.0, -1.0]))


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize(
    "exact", [lambda x: np.fix(x.detach().numpy()), lambda x: np.fix(np.asarray(x.detach()))]
)
def test_code_that_converts_its_tensors(exact, fullgraph):
    f = grad_from(identity)(exact)
    x = leaf([2.7, -1.6])
    expect(torch.vmap(f)(x), [2, -1])
    expect(torch.func.grad(lambda x: (f(x) * x).sum())(x), [4.7, -2.6])
    with pytest.raises(GradSwapError, match="numpy=True"):
        torch.compile(lambda x: f(x * 1), fullgraph=fullgraph, backend="aot_eager")(x)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it
def test_a_graph_break_falls_back_soundly():
    @grad_from(torch.tanh)
    def f(x):
        torch._dynamo.graph_break()
        return x.sign() if x.sum() > 0 else x * 0

    fix = grad_from(identity)(np.fix)
    run = torch.compile(lambda x: f(x * 1) + fix(x + 2.7), backend="aot_eager")
    assert run(leaf(0.0)) == 2 and slope(run, 0.0) == 2


@pytest.mark.parametrize(
    "transform", [whole, torch.vmap, lambda f: lambda *a: torch.func.jvp(f, a, a)[1]]
)
def test_a_gradient_that_no_rule_supplies_raises(transform):
    f = grad_from(identity)(lambda x, scale: (x / scale).round())
    with pytest.raises(GradSwapError):
        transform(lambda x, s: f(x, s))(leaf([1.0]), leaf([2.0])).sum().backward()


def test_misuse_keeps_its_message():
    f = grad_from(lambda x: x[:1])(torch.sign)
    with pytest.raises(GradSwapError, match="never broadcast"):
        whole(lambda x: f(x))(leaf([1.0, 2.0]))


@pytest.mark.parametrize("transform", [whole, torch.vmap])
def test_functions_that_write_in_place(transform):
    f = grad_from(torch.square)(lambda x: x.round_())
    assert slope(transform(lambda x: f(x * 1).mul_(2)), [1.25]) == [5]


def test_export_keeps_the_gradient_of_plain_example_data():
    program = torch.export.export(GradFrom(torch.round, identity), (torch.zeros(2),))
    expect(program.module()(leaf([0.3, 1.7])), [0, 2])
    assert slope(program.module(), [0.3, 1.7]) == [1, 1]
    expect(program.run_decompositions().module()(torch.tensor([0.3, 1.7])), [0, 2])


@pytest.mark.parametrize("gradients_on", [False, True])
def test_onnx(gradients_on):
    model = nn.Sequential(
        nn.Linear(3, 3), GradFrom(ops.heaviside, nn.Sigmoid()), GradFrom(torch.round, identity)
    ).eval()
    x = torch.randn(4, 3)
    with torch.set_grad_enabled(gradients_on):
        proto = torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto
    assert "Sigmoid" not in [node.op_type for node in proto.graph.node]
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    same_bits(
        torch.from_numpy(session.run(None, {proto.graph.input[0].name: -x.numpy()})[0]), model(-x)
    )


def test_jit_trace_never_freezes_converted_values():
    require_torchscript()
    f = grad_from(identity)(lambda x: torch.tensor(np.fix(np.asarray(x.detach()))))
    with (
        pytest.warns(torch.jit.TracerWarning),
        pytest.raises(GradSwapError, match="cannot put in a program"),
    ):
        torch.jit.trace(lambda x: f(x), torch.ones(2))


class TestVmap:
    def test_one_call_per_item(self):
        expect(torch.vmap(grad_from(torch.sum)(np.sum))(leaf([[1.0, 2.0], [3.0, 4.0]])), [3, 7])

    @pytest.mark.parametrize(
        ("batching", "in_dims", "calls"),
        [
            (None, (0, 0), 12),
            ("elementwise", (0, 0), 1),
            ("elementwise", (1, None), 1),
            ("rows", (2, 0), 1),
            ("rows", (None, 0), 1),
            ({"a": "rows"}, (0, 0), 12),
        ],
    )
    def test_batching(self, batching, in_dims, calls):
        exact = counted(np.fmax)
        f = grad_from(lambda a, b: a * b, numpy=True, batching=batching)(lambda a, b: exact(a, b))
        a, b = (
            torch.randn(2, 5) if dim is None else torch.randn(3, 4, 2, 5).movedim(1, dim + 1)
            for dim in in_dims
        )
        outer = tuple(None if dim is None else 0 for dim in in_dims)
        run = lambda f: torch.vmap(torch.vmap(f, in_dims), outer)(
            a.requires_grad_(), b.requires_grad_()
        )
        y = run(f)
        same_bits(y, run(torch.fmax))
        assert_close(gradients(y, a, b), gradients(run(torch.mul), a, b))
        assert exact.calls == calls

    def test_items_broadcast_within_themselves(self):
        a, b = torch.randn(3, 3), torch.randn(3)
        same_bits(torch.vmap(grad_from(torch.add)(np.add))(a, b), a + b[:, None])
        same_bits(
            torch.vmap(lambda b: grad_from(identity)(np.add)(b, np.zeros(3)))(b),
            b[:, None].expand(3, 3),
        )

    def test_false_batching_and_ragged_items_raise(self):
        with pytest.raises(GradSwapError, match="promises a result for each"):
            torch.vmap(grad_from(torch.sum, batching="elementwise")(np.sum))(torch.ones(2, 2))
        with pytest.raises(GradSwapError, match="same shapes"):
            torch.vmap(grad_from(identity)(np.unique))(torch.tensor([[1.0, 1.0], [1.0, 2.0]]))

    def test_executor(self):
        with ThreadPoolExecutor(2) as pool:
            f = grad_from(lambda x: x, executor=pool)(np.sort)
            x = torch.randn(40, 3)
            same_bits(torch.vmap(f)(x), x.sort().values)

    def test_constant_result_still_gets_a_gradient_per_item(self):
        for rule in (torch.square, vjp(lambda g, x: 2 * g * x)):
            x = leaf([1.0, 2.0])
            torch.vmap(grad_from(rule)(lambda x: torch.tensor(1.0)))(x).backward(
                torch.tensor([1.0, 10.0])
            )
            expect(x.grad, [2, 40])

    def test_plain_data_runs_no_self_contained_approximation(self):
        expect(torch.vmap(grad_from(lambda x: x.reshape(7))(torch.sign))(torch.ones(2)), [1, 1])


class Binarized(nn.Module):
    @grad_from(torch.tanh)
    def forward(self, x):
        return x.sign()


@pytest.mark.parametrize(
    "model", [Binarized(), GradFrom(torch.sign, nn.Tanh()), GradFrom(np.sign, torch.tanh)]
)
def test_symbolic_trace(model):
    assert slope(torch.fx.symbolic_trace(nn.Sequential(model)), 0.0) == 1
    with pytest.raises(GradSwapError, match="would lose"):
        torch.fx.symbolic_trace(nn.Sequential(GradFrom(torch.sign, nn.PReLU())))


def test_script():
    require_torchscript()
    assert slope(torch.jit.script(nn.Sequential(Binarized())), 0.0) == 1


@pytest.mark.parametrize(
    "exact", [lambda x: np.fft.rfft(x).real, lambda x: x[:10], lambda x: x[::4]]
)
def test_shapes_that_follow_no_argument_recompile(exact):
    f = grad_from(estimators.finite_difference(), numpy=True)(exact)
    run = whole(lambda x: f(x), dynamic=True)
    for size in (12, 16, 8):
        same_bits(run(x := torch.randn(size, requires_grad=True)), f(x))


def test_made_up_data_suits_bins():
    f, bins = grad_from(identity)(np.digitize), np.array([-1.0, 0, 1, 2])
    expect(whole(lambda x: f(x, bins))(leaf([-2.0, 0.5])), [0, 2])


@pytest.mark.parametrize(
    "transform", [torch.func.functionalize, lambda f: make_fx(f)(torch.ones(2))]
)
def test_functionalize_and_make_fx(transform):
    run, x = transform(lambda x: ops.round(x * 1) * x), leaf([0.3, 1.6])
    same_bits(run(x), x.round() * x)
    if transform(lambda x: x.detach() * 1)(x).requires_grad:
        # This torch's make_fx erases detach, so its graph must not train at all.
        with pytest.raises(RuntimeError, match="not implemented"):
            gradients(run(x), x)
        return
    assert_close(gradients(run(x), x), gradients((x.round().detach() + x - x.detach()) * x, x))


def test_each_function_has_its_own_compilation_budget():
    for k in range(12):
        assert slope(whole(grad_from(lambda x, k=k: k * x)(np.sign))) == k


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it
@pytest.mark.parametrize("mark", [torch.compile(backend="eager"), torch.compiler.disable])
def test_exact_function_that_is_marked_for_dynamo(mark):
    class Layer(nn.Module):
        @grad_from(torch.tanh)
        @mark
        def binarize(self, x):
            return x.sign()

    layer, f = Layer(), grad_from(torch.tanh)(mark(lambda x: x.sign()))
    for run in (f, layer.binarize, lambda x: f(x * 1), lambda x: layer.binarize(x * 1)):
        assert slope(run, 0.0) == slope(torch.compile(run, backend="aot_eager"), 0.0) == 1


@pytest.mark.parametrize("start", [1.0, torch.tensor(1.0)])
@pytest.mark.parametrize("written", [False, True])
def test_attribute_changed_inside_compiled_code(start, written):
    class Observer(nn.Module):
        @grad_from(identity, numpy=True)
        def in_numpy(self, x):
            return x * float(self.gain)

        @grad_from(vjp(lambda self, g: g * self.gain))
        def with_vjp(self, x):
            return x * self.gain

        def forward(self, x, change):
            if change:
                self.gain = self.gain + 1
            return self.with_vjp(x) if written else self.in_numpy(x)

    run = whole(model := Observer())
    for gain in (1, 2, 3):
        model.gain = start * gain
        assert run(leaf(2.0), False) == 2 * gain
        assert slope(lambda x: run(x, False)) == (gain if written else 1)
    with pytest.raises(GradSwapError, match=r"`self\.gain` is changed inside"):
        run(leaf(2.0), True)


def test_attribute_that_starts_as_nan():
    class Observer(nn.Module):
        gain = float("nan")

        @grad_from(identity, numpy=True)
        def scaled(self, x):
            return x * self.gain

        def forward(self, x):
            self.gain = 2.0
            return self.scaled(x)

    with pytest.raises(GradSwapError, match="is changed inside"):
        whole(Observer())(leaf(1.0))
