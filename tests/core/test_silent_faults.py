"""Ways in which a value or a gradient could be wrong, zero or None with no error."""

import contextvars
import math
import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from helpers import derived_count, expect, gradients, leaf, same_bits, uneven
from torch import func, nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradswap import (
    GradFrom,
    GradSwapError,
    Rule,
    check,
    grad_from,
    identity,
    jacobian,
    ops,
    registry,
    surrogates,
    vjp,
)
from gradswap.estimators import finite_difference, interpolate, smoothed

RATE = 1.0


def whole(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def slope(y, x):
    return torch.autograd.grad(y.sum(), x)[0].tolist()


class Binary(nn.Linear):
    @grad_from(identity)
    def forward(self, x):
        return F.linear(x, self.weight.sign(), self.bias)


class Simulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.k = nn.Parameter(torch.tensor(2.0))

    @grad_from(finite_difference(), numpy=True)
    def forward(self, x):
        return x * self.k.item()


class Thresholded(nn.Linear):
    @grad_from(identity, wrt="x")
    def forward(self, x):
        return super().forward(x) > 0


UNTRAINED = [
    lambda: Binary(2, 2),
    Simulator,
    lambda: Thresholded(2, 2),
    lambda: GradFrom(nn.Linear(2, 2), torch.tanh),
]


class TestParameterWithNoGradient:
    @pytest.mark.parametrize("build", UNTRAINED)
    @pytest.mark.parametrize("live", [True, False])
    @pytest.mark.parametrize("transform", [lambda f: f, func.vmap, whole])
    def test_raises(self, build, live, transform):
        layer, head = build(), nn.Linear(2, 1)
        run = transform(lambda x: layer(x))
        with pytest.raises(GradSwapError, match=r"no gradient.*approximation.*wrt=.*freeze"):
            head(run(torch.ones(3, 2, requires_grad=live))).sum().backward()

    @pytest.mark.parametrize("transform", [func.grad, func.jacfwd])
    def test_raises_under_functional_call(self, transform):
        layer = Binary(2, 2)
        loss = lambda w: func.functional_call(layer, {"weight": w}, torch.ones(2)).sum()
        with pytest.raises(GradSwapError, match="no gradient"):
            transform(loss)(torch.ones(2, 2))

    @pytest.mark.parametrize("build", UNTRAINED)
    def test_not_when_it_is_not_asked_for_frozen_or_served_elsewhere(self, build):
        layer, x = build(), leaf([1.0, 2.0])
        expected = slope(layer(x), x)
        layer(x).sum().backward(inputs=[x])
        assert func.grad(lambda x: layer(x).sum())(x).tolist() == expected
        (layer(x).sum() + sum(each.sum() for each in layer.parameters())).backward()
        assert all((each.grad == 1).all() for each in layer.parameters())
        layer.requires_grad_(False).zero_grad()
        layer(x).sum().backward()

    def test_one_that_appears_when_the_call_is_hot(self):
        class Scaled(nn.Module):
            @grad_from(identity)
            def forward(self, x):
                return (x * self.scale * k).round()

        layer, x, k = Scaled(), leaf(1.0), 1.0
        layer.scale = 2.0
        for _ in range(200):
            layer(x).backward()
        del layer.scale
        layer.scale = nn.Parameter(torch.tensor(2.0))
        with pytest.raises(GradSwapError, match=r"`self\.scale`"):
            layer(x).backward()
        layer.requires_grad_(False)
        k = leaf(3.0).exp()  # a parameter behind a computed tensor
        with pytest.raises(GradSwapError, match="no gradient"):
            layer(x).backward()

    def test_the_functions_own_tensors_and_mere_shapes_are_no_alarm(self):
        model = nn.Linear(1, 1)

        @grad_from(identity)
        def solve(x):
            inner, z = nn.Linear(1, 1), torch.zeros((), requires_grad=True)
            with torch.enable_grad():
                torch.autograd.grad(inner(z[None]), z)
            return (x + z + inner.bias * 0).type_as(model.weight) * len(model.weight)

        solve(x := leaf([1.0])).backward()
        assert x.grad == 1


@pytest.mark.parametrize("defer", [None, False, True])
@pytest.mark.parametrize("pure", [True, False])
def test_output_with_no_stand_in_requires_no_gradient(defer, pure):
    soft = nn.Tanh()
    rule = (lambda x: (x.tanh(), None)) if pure else (lambda x: (soft(x), None))
    f, x = grad_from(rule, defer=defer)(lambda x: (x.sign(), x.square().sum())), leaf([0.5])
    for _ in range(3):
        y, loss = f(x)
        assert not loss.requires_grad
        assert_close(gradients(y, x), gradients(x.tanh(), x))


def test_unused_output_with_no_derivative():
    x = leaf([3.0])
    assert slope(
        grad_from(lambda x: (2 * x, x // 10), defer=False)(lambda x: (x, x // 10))(x)[0], x
    ) == [2]


def fused_adam(tensor):
    tensor.requires_grad_().grad = torch.ones_like(tensor)
    torch.optim.Adam([tensor], 0.5, fused=True).step()


UNSEEN_WRITES = [
    lambda t: F.batch_norm(torch.randn(3, len(t)) + 9, t, torch.ones(len(t)), training=True),
    lambda t: t.data.add_(1),
    lambda t: t.numpy().fill(7),
    fused_adam,
]


@pytest.mark.parametrize("write", UNSEEN_WRITES)
@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize(
    "rule",
    [
        {"rule": torch.mul},
        {"rule": torch.mul, "defer": False},
        {"rule": vjp(lambda g, t: {"x": g * t})},
    ],
)
def test_input_written_with_no_new_version(write, size, rule):
    x, t = torch.ones(size, requires_grad=True), torch.rand(size)
    expected, y = uneven(t) * t, grad_from(**rule)(lambda x, t: (x > t).float())(x, t)
    write(t)
    try:
        assert_close(gradients(y, x)[0], expected)
    except GradSwapError as error:
        assert "changed in place" in str(error) and (size > 3 or write is fused_adam)


def test_scale_of_a_fused_observer():
    observer = torch.ao.quantization.FusedMovingAvgObsFakeQuantize(averaging_constant=1.0)
    observer(x := leaf([0.5, 1.0, 9.0]) / 3)
    observer(x[:2])
    y = ops.fake_quantize(x, observer.scale, qmin=0, qmax=255)
    observer(100 * x)
    assert slope(y, x) == [1, 1, 0]


class TestStateInBackward:
    @pytest.mark.parametrize("at", [1.0, 0.0])
    @pytest.mark.parametrize(
        "rule", [finite_difference(), vjp(lambda self, g, x: g * self.config.rate * self.w)]
    )
    @pytest.mark.parametrize(
        "change", [lambda s: setattr(s.config, "rate", 3.0), lambda s: s.w.fill(3.0)]
    )
    def test_deep_change(self, at, rule, change):
        class Model:
            config, w = SimpleNamespace(rate=1.0), np.ones(())

            @grad_from(rule, numpy=True)
            def run(self, x):
                return self.config.rate * self.w * x

        model, x = Model(), leaf(at)
        assert slope(model.run(x), x) == pytest.approx(1)
        y = model.run(x)
        change(model)
        with pytest.raises(GradSwapError, match=r"`self\.(config\.rate|w)` changed"):
            y.backward()

    def test_change_that_only_a_rerun_can_see(self, tmp_path):
        (file := tmp_path / "rate").write_text("2")
        y = grad_from(interpolate())(lambda x: x * float(file.read_text()))(leaf(1.0))
        file.write_text("3")
        with pytest.raises(GradSwapError, match="another result"):
            y.backward()

    def test_cache_that_the_function_sets(self):
        cache = {}

        @grad_from(vjp(lambda g, x: g * cache["J"]))
        def sine(x):
            cache["J"] = x.cos()
            return x.sin()

        x = leaf(1.0)
        assert slope(sine(x), x) == pytest.approx(math.cos(1))
        with pytest.raises(GradSwapError, match=r"cache\['J'\]"):
            (sine(x) + sine(0 * x)).backward()

    def test_optimizer_step_on_a_module_that_is_probed(self):
        net, x = nn.Sequential(nn.Linear(1, 1)), leaf([1.0])
        y = grad_from(finite_difference())(lambda x: net(x))(x)
        net(x.detach()).backward()
        torch.optim.SGD(net.parameters(), 1e-9).step()
        with pytest.raises(GradSwapError, match="changed between"):
            slope(y, x)

    def test_clock_and_noise_with_a_counter(self):
        class Clock:
            t = calls = 0

            @grad_from(smoothed())
            def tick(self, x):
                self.t += 1
                return x * self.t

            @grad_from(smoothed(1.0, 500))
            def noisy(self, x):
                self.calls += 1
                return x + 0.1 * np.random.default_rng().normal()

        x = leaf(1.0)
        with pytest.raises(GradSwapError, match=r"changes `self\.t`"):
            Clock().tick(x).backward()
        assert slope(Clock().noisy(x), x) == pytest.approx(1, abs=0.25)

    @pytest.mark.parametrize("written", [True, False])
    def test_context_variable_on_another_thread(self, written):
        gain, x = contextvars.ContextVar("gain", default=1), leaf(1.0)
        f = grad_from(vjp(lambda g: g * gain.get()) if written else interpolate())(
            lambda x: x * gain.get()
        )
        gain.set(3)
        thread = threading.Thread(target=f(x).backward)
        gain.set(5)
        thread.start()
        thread.join()
        assert x.grad == 3

    def test_no_false_alarms(self):
        smooth = lambda k, df: df.ewm(alpha=float(k)).mean().to_numpy().sum()
        k, df = leaf(0.5, torch.float64), pd.DataFrame({"a": [0.0, 1.0]})
        f = grad_from(finite_difference(), numpy=True)(smooth)
        assert slope(f(k, df), k) == pytest.approx(1 / 1.5**2)
        scratch = torch.zeros((), dtype=torch.float64)
        g = grad_from(finite_difference())(lambda x: torch.sin(x, out=scratch))
        assert slope(g(k) + g(2 * k), k) == pytest.approx(math.cos(0.5) + 2 * math.cos(1))


class TestCompiled:
    @pytest.mark.parametrize(
        "what", ["mode", "nested", "closure", "global", "item", "buffer", "none"]
    )
    def test_state_that_compiled_code_sets_first(self, what, monkeypatch):
        monkeypatch.setitem(globals(), "RATE", 1.0)
        k = 1.0

        class Model(nn.Module):
            @grad_from(identity, numpy=True)
            def rounded(self, x):
                gain = self.cfg.n * k * RATE * self.table["a"] * self.gain.item()
                return getattr(np, self.mode)(x) * gain

            def forward(self, x):
                nonlocal k
                global RATE
                self.unrelated, self.table["b"] = 1, 2
                if what == "mode":
                    self.mode = "ceil"
                elif what == "nested":
                    self.cfg.n = 2
                elif what == "closure":
                    k = 2.0
                elif what == "global":
                    RATE = 2.0
                elif what == "item":
                    self.table["a"] = 2
                elif what == "buffer":
                    self.gain.add_(1)
                return self.rounded(x)

        model = Model()
        model.mode, model.cfg, model.table = (
            "floor",
            type("Config", (), {"n": 1})(),
            {"a": 1, "b": 1},
        )
        model.register_buffer("gain", torch.ones(()))
        if what == "none":
            assert whole(model)(leaf(1.5)) == 1
        else:
            with pytest.raises(GradSwapError, match="is changed inside the compiled code"):
                whole(model)(leaf(1.5))

    @pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
    def test_numpy_code_runs_once(self, backend):
        log = []
        f = grad_from(identity, numpy=True)(lambda x: log.append(x.item()) or x + np.random.rand())
        x = leaf(7.0)
        with torch._functorch.config.patch(activation_memory_budget=0):
            y = whole(lambda x: (f(x * 2), f(x).square())[1], backend)(x)
            assert slope(y, x) == pytest.approx(2 * y.sqrt().item())
        assert [each for each in log if each > 1] == [14, 7]  # the others found the shapes

    def test_numpy_between_conversions_is_never_imitated(self):
        f = grad_from(identity)(lambda x: torch.from_numpy(np.fix(np.asarray(x))))
        with pytest.raises(GradSwapError, match="numpy=True"):
            whole(lambda x: f(x))(leaf([2.7]))

    def test_a_flag_named_numpy_and_a_constant_array_are_no_conversion(self):
        config = SimpleNamespace(numpy=False)
        f = grad_from(identity)(
            lambda x: x if config.numpy else x.round() * torch.from_numpy(np.sqrt(np.array([4.0])))
        )
        assert whole(lambda x: f(x))(leaf([2.7])) == 6

    @pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it
    def test_estimator_under_compiled_autograd(self):
        torch.compiler.reset()
        x, y = leaf([0.5, 1.0]), grad_from(finite_difference())(np.sin)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            y(x).sum().backward()
        assert_close(x.grad, x.cos())


def test_default_device(hot):
    f = grad_from(lambda x: x * torch.arange(3))(torch.sign)
    for _ in range(3):
        with torch.device("meta"):
            y = f(x := torch.ones(3, requires_grad=True))
        assert gradients(y, x)[0].is_meta
        x = torch.ones(3, requires_grad=True)
        assert slope(f(x), x) == [0, 1, 2]


@pytest.mark.parametrize("transform", [lambda f: f, partial(torch.compile, backend="aot_eager")])
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it
def test_defaults_keywords_and_slopes_that_change(transform):
    torch.compiler.reset()

    def exact(x, k=2.0, *, m=1.0):
        return x * k * m

    bound, surrogate, x = partial(exact, k=2.0), surrogates.atan(), leaf(0.0)
    soft = lambda x, k, m: x * k * m
    f, g, spike = grad_from(soft)(exact), grad_from(soft)(bound), grad_from(surrogate)(torch.sign)
    run = transform(lambda x: torch.stack([f(x + 1), g(x + 1), spike(x)]))
    slopes = lambda: torch.autograd.functional.jacobian(run, x).tolist()
    assert slopes() == [2, 2, 1]
    exact.__defaults__, exact.__kwdefaults__["m"], bound.keywords["k"], surrogate.alpha = (
        (3.0,),
        2.0,
        5.0,
        10,
    )
    assert run(x).tolist() == [6, 10, 0] and slopes() == pytest.approx([6, 10, 5])
    with pytest.raises(GradSwapError, match="Set `alpha`"):
        surrogate.slope = 3


def test_embedding_with_max_norm_writes_nothing_in_backward():
    soft = lambda ids, w: F.embedding(ids, w, max_norm=1.0).square()
    ids, w = torch.tensor([0]), leaf([[3.0, 4.0]])
    y = grad_from(soft)(lambda ids, w: w[ids].round())(ids, w)
    before, twin = w.tolist(), leaf([[3.0, 4.0]])
    assert_close(gradients(y, w), gradients(soft(ids, twin), twin))
    assert w.tolist() == before


class TestSecondDerivatives:
    def stack(self, **options):
        soft = lambda a, b: a.sin() * b**2
        return soft, grad_from(soft, wrt="a", **options)(
            grad_from(soft, wrt="b", **options)(lambda a, b: a + b)
        )

    def mixed(self, f):
        a, b = leaf(0.3), leaf(2.0)
        return torch.autograd.grad(torch.autograd.grad(f(a, b), a, create_graph=True), b)

    def test_across_deferred_rules(self):
        soft, f = self.stack()
        assert_close(self.mixed(f), self.mixed(soft))

    def test_across_recorded_rules_and_under_transforms(self):
        (soft, f), point = self.stack(defer=False), torch.tensor([0.3, 2.0])
        for take in (
            lambda: self.mixed(f),
            lambda: func.hessian(lambda p: f(*p))(point),
            lambda: func.jacrev(func.jacrev(lambda p: f(*p)))(point),
            lambda: func.jacfwd(func.jacfwd(lambda p: f(*p)))(point),
            lambda: func.jacrev(func.jacfwd(lambda p: f(*p)))(point),
        ):
            with pytest.raises(GradSwapError, match="across this rule"):
                take()
        for first in (func.jacrev, func.jacfwd, func.hessian):
            assert_close(first(f)(*point), first(soft)(*point))

    def test_written_in_torch_around_numpy(self):
        f = grad_from(vjp(lambda g, x: g * x.cos()))(lambda x: np.sin(x.detach().numpy()))
        x = torch.tensor(1.0)
        assert_close(torch.autograd.functional.hessian(f, x), -x.sin())
        assert_close(func.grad(func.grad(f))(x), -x.sin())


def test_functionalize_where_the_approximation_is_not_finite():
    with pytest.raises(GradSwapError, match="finite approximation"):
        func.functionalize(ops.round)(leaf([math.inf]))


@pytest.mark.parametrize(
    "exact", [nn.ReLU(inplace=True), torch.relu_, partial(F.relu, inplace=True)]
)
@pytest.mark.parametrize("transform", [lambda f: f, whole])
def test_exact_function_that_works_in_place(exact, transform):
    f, x = GradFrom(exact, F.softplus), leaf([-1.0, 2.0])

    def run(x):
        h = x * 1
        return f(h) + h  # as after any operation in place, `h` is the result

    expect(y := transform(run)(x), [0, 4])
    assert_close(gradients(y, x), gradients(2 * F.softplus(x), x))


def test_float8_is_pointed_out_and_cured_by_casting_back():
    x, upstream = leaf([0.3, 1.7]), torch.tensor([1e-4, 1000.0])
    assert (
        "Cast back"
        in check(grad_from(identity)(lambda x: x.to(torch.float8_e4m3fn)), x).problems[0]
    )
    y = grad_from(identity)(lambda x: x.to(torch.float8_e4m3fn).to(x.dtype))(x)
    same_bits(torch.autograd.grad(y, x, upstream)[0], upstream)


class TestOtherArrays:
    @pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:Sparse invariant")
    @pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
    @pytest.mark.parametrize("rule", [finite_difference(), lambda x, a: a @ x])
    def test_sparse_argument(self, layout, rule):
        matrix, x = torch.tensor([[0, 2.0], [3, 0]]), leaf([1.0, 5.0])
        f = grad_from(rule, numpy=True)(lambda x, a: a.tocsc() @ x)
        expect(y := f(x, matrix.to_sparse(layout=layout)), [10, 3])
        assert_close(gradients(y, x), gradients(matrix @ x, x))

    @pytest.mark.parametrize(
        "form", [scipy.sparse.csr_array, scipy.sparse.coo_matrix, pd.DataFrame]
    )
    @pytest.mark.parametrize("rule", [finite_difference(), torch.square, nn.Identity(), identity])
    def test_results(self, form, rule):
        x = leaf([[1.0, 2.0], [3.0, 4.0]])
        y = grad_from(rule, numpy=True)(lambda x: form(x**2))(x)
        assert y.is_sparse == (form is not pd.DataFrame)
        expect(y.to_dense(), [[1, 4], [9, 16]])
        soft = x if rule is identity or isinstance(rule, nn.Module) else x**2
        assert_close(gradients(y.to_dense(), x), gradients(soft, x))

    def test_series(self):
        expect(
            grad_from(identity, numpy=True)(lambda x: pd.Series(x).cumsum())(leaf([1.0, 2.0])),
            [1, 3],
        )

    def test_hint_for_code_that_needs_a_number(self):
        with pytest.raises(TypeError) as caught:
            grad_from(identity, numpy=True)(float.is_integer)(leaf(1.0))
        assert "x.item()" in caught.value.__notes__[0]


def peak_of(work):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as run:
        work()
    events = [each for each in run.profiler.kineto_results.events() if each.name() == "[memory]"]
    return np.cumsum(
        [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    ).max()


@pytest.mark.parametrize("column", [False, True])
def test_no_pass_needs_more_memory_than_the_first(column):
    registry.clear()
    x = (torch.randn(2**19, 20)[:, 3] if column else torch.randn(2**19)).requires_grad_()
    upstream = torch.ones(2**19)
    first, *later = [
        peak_of(lambda: torch.autograd.grad(ops.heaviside(x), x, upstream)) for _ in range(6)
    ]
    assert derived_count() and max(later) <= first + 1000


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_annotation_that_only_a_type_checker_knows():
    program = """
import gradswap, torch

def soft(x: Missing) -> Missing: return x

@gradswap.grad_from(soft)
def exact(x: Missing) -> Missing: return x

class Layer:
    @gradswap.grad_from(gradswap.vjp(soft))
    def method(self, x: Missing): return x

assert torch.func.grad(exact)(torch.ones(())) == torch.func.grad(Layer().method)(torch.ones(())) == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("form", [scipy.sparse.csr_array, pd.DataFrame])
@pytest.mark.parametrize("passed", [True, False])
def test_sparse_matrix_or_frame_that_is_written_before_backward(form, passed):
    matrix, x = form(2 * np.eye(2)), leaf([1.0, 2.0])
    rule = vjp(
        (lambda g, x, a: np.asarray(a.T @ g)) if passed else lambda g: np.asarray(matrix.T @ g)
    )
    f = grad_from(rule, numpy=True)(lambda x, a=None: matrix @ x)
    y = f(x, matrix) if passed else f(x)
    assert torch.autograd.grad(y.sum(), x, retain_graph=True)[0].tolist() == [2, 2]
    matrix *= 5
    with pytest.raises(GradSwapError, match="changed between"):
        y.sum().backward()


def test_object_that_a_rule_of_ones_own_reads():
    class Scale(Rule):
        def vjp(self, call, grad_output, wanted):
            return {"x": grad_output * call.arguments["config"].k}

    config = SimpleNamespace(k=2.0)
    y = grad_from(Scale())(lambda x, config: x * config.k)(leaf(1.0), config)
    config.k = 5.0
    with pytest.raises(GradSwapError, match=r"`config\.k` changed"):
        y.backward()


def rebinds_data(x):
    x.data = x.data.round()
    return x


@pytest.mark.parametrize("exact", [rebinds_data, lambda x: x.data.round_()])
def test_exact_function_that_writes_through_data(exact):
    x = leaf([0.4, 1.4])
    assert_close(gradients(grad_from(torch.tanh)(exact)(x * 1), x), gradients(x.tanh(), x))


def test_jacobian_in_a_reused_buffer():
    buffer = np.zeros((2, 2))
    f = grad_from(jacobian(lambda x: np.fill_diagonal(buffer, np.cos(x)) or buffer))(np.sin)
    whole_jacobian = partial(torch.autograd.functional.jacobian, inputs=torch.tensor([0.3, 1.2]))
    assert_close(whole_jacobian(lambda x: f(f(x))), whole_jacobian(lambda x: x.sin().sin()))


def test_shared_checkpoints_keep_their_format_versions_and_serve_functional_call():
    make = lambda: torch.ao.quantization.FakeQuantize(quant_min=0, quant_max=255, eps=2**-12)
    plain, swapped = nn.Sequential(make()), nn.Sequential(GradFrom(make(), identity))
    swapped.load_state_dict(plain.state_dict())
    plain.load_state_dict(swapped.state_dict())
    assert plain[0].activation_post_process.eps == swapped[0].activation_post_process.eps == 2**-12
    layer = GradFrom(nn.Linear(1, 1), identity)
    assert (
        func.functional_call(
            layer, {key: each * 0 for key, each in layer.state_dict().items()}, torch.ones(1)
        )
        == 0
    )


def test_parameter_error_across_passes():
    layer, x = Binary(2, 2, bias=False), leaf([1.0, 2.0])
    checkpoint(layer, x * layer.weight[0], use_reentrant=True).sum().backward()  # a tied weight
    layer.zero_grad(set_to_none=False)
    with pytest.raises(GradSwapError, match="no gradient"):
        layer(x).sum().backward()
    y = layer(x)
    layer.requires_grad_(False)
    y.sum().backward()
    with pytest.raises(GradSwapError, match="no gradient"):
        GradFrom(torch.compile(nn.Linear(2, 2), backend="eager"), identity)(x).sum().backward()
