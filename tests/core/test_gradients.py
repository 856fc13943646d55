"""The gradient is the approximation's, as it stood at the call."""

import math
import threading
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import expect, gradients, leaf, oracle, saved_by
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradswap import GradFrom, GradSwapError, estimators, grad_from, identity, native, vjp

WEIGHT = leaf(2.0)
SLOPE = 1.0
ste_round = grad_from(identity)(torch.round)


def step(x):
    return (x > 0).float()


def grad_of_sum(y, *inputs):
    return torch.stack([each.sum() for each in torch.autograd.grad(y.sum(), inputs)])


def test_no_overflow(defer):
    x = leaf([-10.0, 0.0])
    grad_from(lambda x: torch.sigmoid(12 * x), defer=defer)(step)(x).sum().backward()
    expect(x.grad, [0, 3])


def test_upstream_gradient(defer):
    x = leaf([1.0, 2.0])
    grad_from(lambda x: x.cumsum(0), defer=defer)(step)(x).backward(torch.tensor([1.0, 10.0]))
    expect(x.grad, [11, 10])


def test_every_input(defer):
    x, w, b = leaf(2.0), leaf(0.7), leaf(0.5)
    y = grad_from(lambda x, w, b: x * w + b, defer=defer)(lambda x, w, b: (x * w).round() + b)(
        x, w, b
    )
    assert y == 1.5
    expect(grad_of_sum(y, x, w, b), [0.7, 2, 1])


def test_same_tensor_twice(defer):
    x = leaf(3.0)
    expect(grad_of_sum(grad_from(torch.mul, defer=defer)(np.multiply)(x, x), x), [6])


def test_chain(defer):
    x = leaf(1.6)
    y = grad_from(torch.square, defer=defer)(lambda x: x.square().floor())(ste_round(x))
    assert y == 4 and grad_of_sum(y, x) == 4


def test_second_order(defer):
    x = leaf(1.5)
    y = grad_from(lambda x: x**3, defer=defer)(lambda x: (x**3).floor())(x)
    (first,) = torch.autograd.grad(y**2, x, create_graph=True)
    expect(grad_of_sum(first, x), [145.125])


def test_approximation_of_another_dtype(defer):
    x = leaf([1.0, 2.0])
    grad_from(lambda x: x.double() ** 2, defer=defer)(step)(x).sum().backward()
    expect(x.grad, [2, 4])


def test_constant_approximation_gives_zeros(defer):
    x = leaf([1.0, 2.0])
    y = grad_from(lambda x: torch.zeros(2), defer=defer)(step)(x)
    y.backward(torch.tensor([math.nan, 1.0]))
    expect(x.grad, [0, 0])


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = nn.Parameter(torch.tensor(0.5))

    @grad_from(lambda self, x: ste_round(x / self.step) * self.step)
    def forward(self, x):
        return (x / self.step).round() * self.step

    @grad_from(lambda self: (self.step - 0.5).tanh())
    def weight(self):
        return (self.step - 0.5).sign()


class TestCapturedTensors:
    def test_parameter_on_self(self):
        model, x = Quantizer(), leaf(1.3)
        assert model(x) == 1.5
        expect(grad_of_sum(model(x), x, model.step), [1, 0.4])

    def test_method_with_no_tensor_argument(self):
        model = Quantizer()
        expect(grad_of_sum(model.weight(), model.step), [1])

    @pytest.mark.parametrize(
        "make",
        [
            lambda w: lambda x: x * w,
            lambda w: lambda x: x * WEIGHT,
            lambda w: lambda x, w=w: x * w,
            lambda w: lambda x, *, w=w: x * w,
            lambda w: partial(torch.mul, w),
            lambda w: w.mul,
            lambda w: lambda x, box=(w,): x * box[0],
        ],
    )
    def test_reached_with_plain_data_and_after_unfreezing(self, make):
        f = grad_from(make(WEIGHT))(step)
        WEIGHT.requires_grad_(False)
        assert not f(torch.tensor(3.0)).requires_grad
        WEIGHT.requires_grad_(True)
        expect(grad_of_sum(f(torch.tensor(3.0)), WEIGHT), [3])

    def test_number_that_becomes_a_parameter(self):
        k = 2.0
        f = grad_from(lambda x: k * x)(step)
        f(leaf(1.0)).backward()
        k = leaf(2.0)
        expect(grad_of_sum(f(torch.tensor(3.0)), k), [3])

    def test_default_of_the_exact_function(self):
        w = leaf(2.0)
        expect(
            grad_of_sum(grad_from(lambda x, w: x * w)(lambda x, w=w: x)(torch.tensor(3.0)), w), [3]
        )

    def test_bound_method_gives_self_to_those_who_ask(self):
        linear = nn.Linear(1, 1)
        f = grad_from(lambda self, x: x * self.bias)(linear.forward)
        expect(grad_of_sum(f(torch.tensor([3.0])), linear.bias), [3])

    @pytest.mark.parametrize("defer", [None, True])
    def test_accumulation_hooks_fire_once(self, defer):
        linear, fired = nn.Linear(1, 1, bias=False), []
        nn.init.constant_(linear.weight, 2.0)
        linear.weight.register_post_accumulate_grad_hook(lambda _: fired.append("accumulated"))
        linear.weight.register_hook(lambda _: fired.append("hook"))
        f = grad_from(linear, defer=defer)(lambda x: x * 2)
        f(f(torch.ones(1))).backward()
        assert linear.weight.grad == 4 and fired == ["hook", "accumulated"]


class TestStateAtTheCall:
    @pytest.mark.parametrize(
        "make",
        [
            lambda get: grad_from(get["approximation"])(lambda x: x),
            lambda get: grad_from(vjp(get["written"]))(lambda x: x),
            lambda get: grad_from(estimators.interpolate())(get["approximation"]),
        ],
    )
    def test_loop_variable(self, make):
        x, total = leaf(1.0), 0
        for k in (1.0, 2.0, 4.0):
            total = total + make({"approximation": lambda x: k * x, "written": lambda g, x: k * g})(
                x
            )
        assert grad_of_sum(total, x) == 7

    def test_global(self, monkeypatch):
        x = leaf(1.0)
        y = grad_from(lambda x: SLOPE * x)(step)(x)
        monkeypatch.setitem(globals(), "SLOPE", 9.0)
        assert grad_of_sum(y, x) == 1

    def test_attribute_and_mode(self):
        class Gate(nn.Module):
            slope = 2.0

            @grad_from(lambda self, x: x * self.slope * self.training)
            def forward(self, x):
                return step(x)

        gate, x = Gate(), leaf(1.0)
        y = gate(x)
        gate.eval().slope = 5.0
        assert grad_of_sum(y, x) == 2

    def test_mutable_argument(self):
        x, slopes = leaf(1.0), [3.0]
        y = grad_from(lambda x, slopes: x * slopes[0])(lambda x, slopes: x)(x, slopes)
        slopes[0] = 9.0
        assert grad_of_sum(y, x) == 3

    @pytest.mark.parametrize("during_forward", [True, False])
    def test_autocast(self, during_forward):
        x, w = torch.randn(3, 3, requires_grad=True), torch.randn(3, 3)
        with torch.autocast("cpu", enabled=during_forward):
            found = grad_from(lambda x, w: (x @ w).tanh())(lambda x, w: x.sign())(x, w)
            wanted = oracle(x.sign(), (x @ w).tanh())
        assert_close(gradients(found, x), gradients(wanted, x), rtol=0, atol=0)

    def test_autocast_cache_keeps_the_weights_gradient(self):
        linear = nn.Linear(2, 2)
        with torch.autocast("cpu"):
            y = grad_from(linear)(lambda x: linear(x).sign())(torch.ones(2))
        assert grad_of_sum(y, linear.weight) == 4

    def test_backward_on_another_thread(self):
        local, x = threading.local(), leaf(1.0)
        local.slope = 4
        thread = threading.Thread(target=grad_from(lambda x: local.slope * x)(step)(x).backward)
        thread.start()
        thread.join()
        assert x.grad == 4

    def test_side_effects_happen_once(self):
        norm = nn.BatchNorm1d(1, momentum=0.1)
        GradFrom(torch.sign, norm)(leaf([[1.0], [3.0]])).sum().backward()
        expect(norm.running_mean, [0.2])

    def test_random_numbers(self):
        x = torch.ones(50, requires_grad=True)
        torch.manual_seed(1)
        y = grad_from(lambda x: F.dropout(x))(torch.rand_like)(x)
        torch.manual_seed(1)
        wanted = oracle(torch.rand_like(x), F.dropout(x))
        assert_close((y, *gradients(y, x)), (wanted, *gradients(wanted, x)))

    def test_written_gradient_sees_arrays_as_they_were(self):
        x, scale = leaf(1.0), np.array(3.0)
        y = grad_from(vjp(lambda g, x, scale: g * scale), numpy=True)(lambda x, scale: x)(x, scale)
        scale *= 2
        assert grad_of_sum(y, x) == 3

    @pytest.mark.parametrize("rule", [vjp(lambda self, g, x: g * self.k), estimators.interpolate()])
    def test_rebound_attribute_raises_for_rules_in_backward(self, rule):
        class Simulator:
            @grad_from(rule)
            def run(self, x):
                return x * self.k

        simulator, x = Simulator(), leaf(1.0)
        simulator.k = 3.0
        y = simulator.run(x)
        assert torch.autograd.grad(y, x, retain_graph=True)[0] == 3
        simulator.k = 4.0
        with pytest.raises(GradSwapError, match=r"`self\.k` changed"):
            y.backward()


class TestChangesInPlace:
    @pytest.mark.parametrize("offload", [False, True])
    def test_a_large_parameter_raises(self, offload):
        spike, w = grad_from(torch.atan)(step), nn.Parameter(torch.ones(5000))
        with torch.autograd.graph.save_on_cpu() if offload else torch.enable_grad():
            y = spike(w)
        w.detach().add_(1)
        with pytest.raises(GradSwapError, match="defer=False"):
            y.sum().backward()

    @pytest.mark.parametrize(
        "spike",
        [
            grad_from(torch.atan)(step),
            grad_from(torch.atan, defer=False)(step),
            grad_from(lambda v: (v * 1).atan() + 0 * WEIGHT)(step),
            grad_from(lambda v: v.atan() + 0 * WEIGHT)(step),
        ],
    )
    def test_an_activation_may_change(self, spike):
        x = leaf([1.0])
        v = x * 2
        v -= spike(v)
        expect(grad_of_sum(v, x), [1.6])

    def test_exact_function_that_writes(self):
        with pytest.raises(GradSwapError, match="wrote into an argument"):
            grad_from(torch.tanh)(lambda x: x.round_())(leaf(0.4) * 1)

    @pytest.mark.parametrize(
        "approximation",
        [nn.ReLU(inplace=True), lambda x: F.relu(x, True), torch.relu_, lambda x: x.clamp_(min=0)],
    )
    def test_approximation_that_writes(self, approximation):
        x = leaf([-1.0, 2.0])
        h = x * 1
        grad_from(approximation)(step)(h).sum().backward()
        expect(h, [-1, 2])
        expect(x.grad, [0, 1])


@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "save_on_cpu"])
def test_offloading(how, defer):
    f, x = grad_from(torch.square, defer=defer)(torch.floor), leaf(1.5)
    if how == "save_on_cpu":
        with torch.autograd.graph.save_on_cpu():
            f(x).backward()
    else:
        checkpoint(f, x, use_reentrant=how == "reentrant").backward()
    assert x.grad == 3


def test_inference_tensor_beside_a_parameter(defer):
    with torch.inference_mode():
        data = torch.tensor(3.0)
    w = leaf(1.0)
    assert grad_of_sum(grad_from(torch.mul, defer=defer)(torch.add)(data, w), w) == 3


class TestIdentity:
    def test_first_floating_argument_even_if_frozen(self):
        f = grad_from(identity)(lambda count, x, scale: x * scale)
        x, scale = leaf(1.0), leaf(2.0)
        assert grad_of_sum(f(torch.tensor(1), x, scale), x) == 1
        for first in (x, x.detach()):
            with pytest.raises(GradSwapError, match=r"`scale` is asked for.*wrt=.*detach"):
                f(torch.tensor(1), first, scale).backward()

    def test_several_arguments(self):
        a, b = leaf([1.0, 2.0]), leaf([1.0, 2.0])
        expect(grad_of_sum(grad_from(identity, wrt=(0, 1))(torch.maximum)(a, b), a, b), [2, 2])


class TestStacking:
    def test_each_argument_has_its_rule_and_the_rest_their_own(self, defer):
        @grad_from(identity, wrt="x")
        @grad_from(lambda x, s, z: x * s * z * 10, wrt="s", defer=defer)
        def f(x, s, z):
            return x * s * z

        x, s, z = leaf(2.0), leaf(3.0), leaf(5.0)
        expect(grad_of_sum(f(x, s, z), x, s, z), [1, 100, 6])

    def test_outer_wins_an_overlap(self):
        f = grad_from(lambda a: 7 * a)(grad_from(torch.mul)(lambda a, b: a + b))
        a, b = leaf(2.0), leaf(3.0)
        expect(grad_of_sum(f(a, b), a, b), [7, 2])

    def test_captured_parameter_gets_the_sum(self):
        w, a, b = leaf(1.0), leaf(2.0), leaf(3.0)
        f = grad_from(lambda a: a * w, wrt="a")(lambda a, b: b * w)
        expect(grad_of_sum(f(a, b), w), [5])

    @pytest.mark.parametrize(
        "exact", [np.add, lambda a, b: a > b, lambda a, b: a.detach().numpy() + 1]
    )
    def test_argument_outside_wrt_with_no_gradient_underneath(self, exact):
        a, b = leaf(1.0), leaf(2.0)
        f = grad_from(identity, wrt=0)(exact)
        assert grad_of_sum(f(a, b), a) == 1
        with pytest.raises(GradSwapError, match="no rule supplies it"):
            f(a, b).backward()

    def test_nested_in_an_exact_function(self):
        x, w = leaf(1.4), leaf(2.6)
        expect(
            grad_of_sum(grad_from(identity, wrt="x")(lambda x, w: x * ste_round(w))(x, w), x, w),
            [1, 1.4],
        )

    def test_native_under_another_rule(self):
        a, b = leaf(1.0), leaf(2.0)
        f = grad_from(identity, wrt="a")(grad_from(native)(lambda a, b: 0.0))
        expect(grad_of_sum(f(a, b), a, b), [1, 0])


class TestWrittenGradient:
    @pytest.mark.parametrize(
        "written",
        [
            lambda g, a, n, b: (g * b, g * a),
            lambda g, a, b: {"b": g * a, "a": g * b},
            lambda g, *args: [g * args[2], g * args[0]],
        ],
    )
    def test_forms(self, written):
        a, b = leaf(2.0), leaf(3.0)
        expect(grad_of_sum(grad_from(vjp(written))(lambda a, n, b: a * b)(a, 5, b), a, b), [3, 2])

    def test_nested_argument(self):
        f = grad_from(vjp(lambda g, d: {"a": g * d["b"], "b": g * d["a"]}))(
            lambda d: d["a"] * d["b"]
        )
        a, b = leaf(2.0), leaf(3.0)
        expect(grad_of_sum(f({"a": a, "b": b}), a, b), [3, 2])

    def test_output_and_higher_orders_in_torch(self):
        f = grad_from(vjp(lambda g, *, output: g * output))(torch.exp)
        x = leaf([0.3, 1.0], torch.float64)
        assert torch.autograd.gradgradcheck(f, x)
        expect(grad_of_sum(f(x).mul_(2), x), [2 * (math.exp(0.3) + math.e)])

    def test_integer_outputs(self):
        def backward(grads, x, *, output):
            assert grads[1] is None
            return grads[0][np.argsort(output[1])]

        x = leaf([3.0, 1.0, 2.0])
        values, _ = grad_from(vjp(backward), numpy=True)(lambda x: (np.sort(x), np.argsort(x)))(x)
        assert_close(gradients(values, x), gradients(x.sort().values, x))

    @pytest.mark.parametrize(
        "written", [lambda g, x: g * 2 * x.item(), lambda g, x: g * 2 * x.detach().numpy().item()]
    )
    def test_one_that_leaves_torch_has_no_second_derivative(self, written):
        x = leaf(3.0)
        (first,) = torch.autograd.grad(
            grad_from(vjp(written))(torch.square)(x) * x, x, create_graph=True
        )
        with pytest.raises(GradSwapError, match="first derivatives only"):
            first.backward()


class TestPromise:
    def test_module_is_deferred_and_trained(self):
        soft = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
        f, x = GradFrom(torch.sign, soft, defer=True), torch.randn(50, 3, requires_grad=True)
        y, saved = saved_by(f, x)
        inputs = x, *soft.parameters()
        assert [t.tolist() for t in saved] == [t.tolist() for t in inputs]
        assert_close(gradients(y, *inputs), gradients(soft(x), *inputs))

    def test_functional_call(self):
        f, w = GradFrom(torch.sign, nn.Linear(1, 1, bias=False), defer=True), leaf([[5.0]])
        x = leaf([3.0])
        expect(grad_of_sum(torch.func.functional_call(f, {"rule.weight": w}, x), x, w), [5, 3])

    @pytest.mark.parametrize(
        "approximation", [lambda x: x * WEIGHT, lambda x, box={"w": WEIGHT}: x * box["w"]]
    )
    def test_any_other_tensor_is_trained(self, approximation):
        assert (
            torch.autograd.grad(grad_from(approximation, defer=True)(step)(leaf(3.0)), WEIGHT)[0]
            == 3
        )
