"""Rules that a user writes, and the built-in ones that take a user's function."""

import copy
import pickle
from math import pi

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from helpers import counted, derived_count, expect, gradients, leaf, saved_by, uneven
from torch import func, nn
from torch.testing import assert_close

from gradswap import GradFrom, GradSwapError, Rule, check, grad_from, identity, jacobian, vjp


class Shift(Rule):
    def slope(self, call, by=0.0):
        x = call.arguments["x"] + by
        return (call.exact(x=x + pi / 2) - call.exact(x=x - pi / 2)) / 2

    def vjp(self, call, grad_output, wanted):
        return {"x": grad_output * self.slope(call)}


class SecondOrder(Shift):
    def jvp(self, call, tangents):
        return tangents["x"] * self.slope(call)

    def hvp(self, call, grad_output, tangents, wanted):
        return {"x": grad_output * tangents["x"] * self.slope(call, pi / 2)}


def wave(x, gain=2.0):
    return gain * np.sin(x)


def whole(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def test_vjp_alone_gets_stacking_pickling_and_check():
    inner = grad_from(Shift(), wrt="x", numpy=True)(wave)
    f = pickle.loads(pickle.dumps(grad_from(lambda gain, x: gain * x.sin(), wrt="gain")(inner)))
    x, gain = leaf([0.3, 1.1]), leaf(3.0)
    assert_close(gradients(f(x, gain), x, gain), gradients(gain * x.sin(), x, gain))
    assert check(f, x, gain).ok


@pytest.mark.parametrize(
    "second",
    [
        func.hessian,
        lambda f: func.jacrev(func.jacrev(f)),
        lambda f: func.jacrev(func.jacfwd(f)),
        lambda f: lambda x: torch.autograd.functional.hessian(f, x),
        lambda f: lambda x: func.vmap(func.hessian(f))(torch.stack([x, 2 * x])),
        lambda f: lambda x: func.hessian(lambda x: func.vmap(f)(torch.stack([x, x * x])).prod())(x),
    ],
)
def test_hvp_gives_second_derivatives(second):
    f, x = grad_from(SecondOrder(), numpy=True)(wave), torch.tensor([0.3, 1.1, -2.0]).double()
    loss = lambda f: lambda x: (f(x * x.flip(0)) ** 2 * uneven(x)).sum()
    assert_close(second(loss(f))(x), second(loss(lambda x: 2 * x.sin()))(x))
    with pytest.raises(GradSwapError, match="does not give"):
        func.jacrev(func.hessian(loss(f)))(x)


def test_what_the_call_holds():
    seen = {}

    class Look(Rule):
        def vjp(self, call, grad_output, wanted):
            seen.update(call.arguments, output=call.output, wanted=wanted, grad=grad_output)
            seen["again"] = call.exact(k=5), call.exact(**{"d['b']": np.float32(4)})
            with pytest.raises(GradSwapError, match="got `typo`"):
                call.exact(typo=1)
            return {"d": {"a": grad_output[0], "b": None}}

    a, b = leaf(2.0), leaf(3.0)
    f = grad_from(Look(), numpy=True)(lambda d, k=1: (d["a"] * d["b"] * k, "text"))
    assert torch.autograd.grad(7 * f({"a": a, "b": b})[0], a) == (7,)
    assert isinstance(seen["d"]["a"], np.ndarray) and seen == {
        "d": {"a": 2, "b": 3},
        "k": 1,
        "output": (6, "text"),
        "wanted": {"d"},
        "grad": (7, None),
        "again": ((30, "text"), (8, "text")),
    }


class Diary(Shift, nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.ones(())), []

    def observe(self, call):
        (self.weight * call.outputs["output"]).sum().backward()
        self.seen += np.ravel(call.arguments["x"]).tolist()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("transform", [lambda f: f, func.vmap, whole])
@pytest.mark.parametrize("numpy", [True, False])
def test_observe_sees_each_call_once_and_can_train(mode, transform, numpy):
    f, x = GradFrom(lambda x: 3 * x, Diary(), numpy=numpy), leaf([1.0, 2.0])
    with mode():
        transform(lambda x: f(x))(x)
    assert f.rule.seen == [1, 2] and f.rule.weight.grad == 9 and x.grad is None
    assert copy.deepcopy(f).rule.weight is not f.rule.weight


def test_stand_in_and_explain():
    class Scaled(Rule):
        slope = 2.0

        def stand_in(self, call):
            return self.slope * call.arguments["x"]

        def explain(self, call):
            return f"slope {self.slope} on {call.output.numel()} values"

    rule, x = Scaled(), leaf([0.4, 1.6])
    f = grad_from(rule)(lambda x: x.round())
    y, rule.slope = f(x), 5.0
    assert_close(gradients(y, x), gradients(2 * x, x))
    assert_close(gradients(whole(lambda x: f(x))(x), x), gradients(5 * x, x))
    assert "slope 5.0 on 2 values" in str(check(f, x))


@pytest.mark.parametrize(
    ("returned", "message"),
    [(3, "Return a dict"), ({}, "`x` is asked for"), ({"x": np.ones(3)}, r"has shape \(3,\)")],
)
def test_bad_results(returned, message):
    rule = type("Bad", (Rule,), {"vjp": lambda *_: returned})()
    with pytest.raises(GradSwapError, match=message):
        grad_from(rule)(lambda x: x)(leaf(1.0)).backward()
    with pytest.raises(GradSwapError, match="Define its `vjp`"):
        grad_from(Rule())(torch.sign)


class TestOutput:
    def test_is_a_constant_cold_and_hot(self, hot, defer):
        f = grad_from(lambda x, *, output: x * output**2, defer=defer)(torch.round)
        for _ in range(3):
            x = (3 * torch.randn(5)).requires_grad_()
            assert_close(gradients(f(x).mul_(2), x), gradients(2 * x * x.detach().round() ** 2, x))
        assert derived_count() or defer is False
        (first,) = gradients(f(x) * x, x, create_graph=True)
        assert_close(gradients(first, x)[0], 2 * uneven(x) ** 2 * x.detach().round() ** 2)

    def test_nested_and_changing_integers(self, hot, defer):
        soft = lambda x, *, output: (x * output[1], None)
        f = grad_from(soft, defer=defer, numpy=True)(lambda x: (x, int(x[0])))
        for k in (2.0, 2.0, 2.0, 3.0):
            x = leaf([k])
            assert torch.autograd.grad(f(x)[0], x)[0] == k

    def test_an_argument_of_that_name_wins(self, defer):
        x = leaf(1.0)
        grad_from(lambda x, *, output: x * output, defer=defer)(lambda x, output: x)(
            x, 7
        ).backward()
        assert x.grad == 7

    def test_nothing_more_is_saved_without_it(self):
        assert len(saved_by(grad_from(torch.tanh)(torch.sign), leaf(1.0))[1]) == 1
        assert not saved_by(grad_from(identity)(torch.sign), leaf(1.0))[1]


MATRIX = np.arange(12.0).reshape(2, 6) - 4


class TestJacobian:
    @pytest.mark.parametrize(
        "form",
        [
            lambda m: m.reshape(2, 3, 2),
            lambda m: m.tolist(),
            scipy.sparse.csr_array,
            scipy.sparse.coo_matrix,
            scipy.sparse.linalg.aslinearoperator,
            torch.tensor,
        ],
    )
    @pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd])
    def test_forms_in_both_modes_at_one_run(self, form, transform):
        written = counted(lambda x: form(MATRIX))
        f = grad_from(jacobian(lambda x: written(x)), numpy=True)(lambda x: MATRIX @ x.ravel())
        expect(transform(f)(torch.ones(3, 2)), MATRIX.reshape(2, 3, 2).tolist())
        assert written.calls == 1

    @pytest.mark.parametrize("pack", [tuple, lambda both: dict(zip("ab", both, strict=True))])
    def test_several_complex_arguments(self, pack):
        f = grad_from(jacobian(lambda a, b: pack([b * torch.eye(2), a])))(lambda a, b: a * b)
        a, b = leaf([1 + 2j, 3j], torch.complex64), leaf(2.0)
        assert_close(gradients(f(a, b), a, b), gradients(a * b, a, b))
        tangents = uneven(a), torch.tensor(0.5)
        assert_close(func.jvp(f, (a, b), tangents), func.jvp(torch.mul, (a, b), tangents))

    def test_each_item_has_its_own(self):
        f, x = grad_from(jacobian(lambda x: np.diag(np.cos(x))))(np.sin), torch.randn(3, 2)
        assert_close(func.vmap(func.jacrev(f))(x), func.vmap(func.jacrev(torch.sin))(x))

    def test_misuse(self):
        f = grad_from(jacobian(lambda x: MATRIX.T), numpy=True)(lambda x: MATRIX @ x)
        with pytest.raises(GradSwapError, match=r"should have shape \(2, 6\).*\(6, 2\)"):
            func.jacrev(f)(torch.ones(6))
        with pytest.raises(GradSwapError, match="one floating output"):
            grad_from(jacobian(lambda x: 1))(lambda x: (x, x))(leaf(1.0))[0].backward()


def test_written_jvp_takes_its_own_arguments():
    rule = vjp(lambda g, a, b: (g * b, g * a), jvp=lambda t, a, b, k: k * (t[0] * b + t[1] * a))
    f, a, b = grad_from(rule)(lambda a, b, k=1: a * b), torch.tensor(2.0), torch.tensor(3.0)
    assert func.jacfwd(f, (0, 1))(a, b) == (3, 2) and func.jacfwd(f)(a, b, 2) == 6
    assert func.jacrev(func.jacfwd(f), 1)(a, b) == 1


def test_check_is_not_observed():
    f = GradFrom(lambda x: x.sin(), Diary())
    assert check(f, torch.randn(3)).ok and not f.rule.seen


def test_output_for_a_jvp_and_a_jacobian():
    times_output = lambda seed, *, output: seed * output
    for rule in (vjp(times_output, jvp=times_output), jacobian(lambda *, output: output)):
        assert func.jacfwd(grad_from(rule)(torch.exp))(torch.tensor(1.0)) == torch.tensor(1.0).exp()
