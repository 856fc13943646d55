"""Which callables can be decorated, and which arguments each side gets."""

import functools
import gc
import inspect
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import expect, leaf
from torch import nn

from gradswap import GradFrom, GradSwapError, grad_from, identity, registry


def slope(f, *args, at=0.0, **kwargs):
    x = leaf(at)
    return torch.autograd.grad(f(x, *args, **kwargs), x)[0].item()


@dataclass
class Pair:
    a: torch.Tensor
    b: torch.Tensor


def test_containers_by_position_and_keyword(defer):
    f = grad_from(lambda d: d["a"] * d["b"], defer=defer)(lambda d: (d["a"] * d["b"]).round())
    for call in (f, lambda d: f(d=d)):
        d = {"a": leaf(1.5), "b": leaf(3.0)}
        y = call(d)
        y.backward()
        assert (y, d["a"].grad, d["b"].grad) == (4, 3, 1.5)


def test_dataclass_argument():
    pair = Pair(leaf(2.0), leaf(3.0))
    grad_from(lambda p: p.a * p.b, numpy=True)(lambda p: np.floor(p.a * p.b))(pair).backward()
    assert (pair.a.grad, pair.b.grad) == (3, 2)


def test_other_values_pass_untouched():
    token, seen = {"options": [1, 2]}, []
    f = grad_from(lambda x, token: seen.append(token) or x, numpy=True)(
        lambda x, token: seen.append(token) or x
    )
    f(leaf(1.0), token).backward()
    assert len(seen) == 2 and all(each is token for each in seen)


@pytest.mark.parametrize(
    ("approximation", "expected"),
    [
        (lambda x, gain, bits: x * gain * bits, 12),
        (lambda bits, x: x * bits, 4),  # by name
        (lambda u, v: u * v, 3),  # by position
        (lambda u, bits=9: u * bits, 4),  # optional, by name
        (lambda u, other=9: u * other, 9),  # optional, never by position
        (lambda *args: args[0] * args[1], 3),
        (lambda x, **rest: x * rest["bits"], 4),
        (F.leaky_relu, 0.01),
        (torch.neg, -1),
    ],
)
def test_matching(approximation, expected, defer):
    f = grad_from(approximation, defer=defer)(lambda x, gain, bits=4: x.round())
    assert slope(f, 3, at=-1.0) == slope(f, gain=3, at=-1.0) == pytest.approx(expected)


def test_keyword_for_the_approximation_alone(defer):
    for exact in (lambda x: x.sign(), torch.sign, np.sign):
        f = grad_from(lambda x, temperature=1.0: x / temperature, defer=defer)(exact)
        assert (slope(f), slope(f, temperature=0.25)) == (1, 4)
        with torch.no_grad():
            assert f(torch.tensor(2.0), temperature=0.25) == 1


class Callables(nn.Module):
    gain = 3.0

    @grad_from(torch.tanh)
    def forward(self, x):
        return x.sign()

    @grad_from(lambda module, x: module.gain * x)
    def with_self(self, x):
        return x.sign()

    @grad_from(torch.tanh)
    def other_name(this, x):
        return x.sign()

    @grad_from(lambda cls, x: cls.gain * x)
    @classmethod
    def above_class(cls, x):
        return x.sign()

    @classmethod
    @grad_from(torch.tanh)
    def below_class(cls, x):
        return x.sign()

    @grad_from(torch.tanh)
    @staticmethod
    def above_static(x):
        return x.sign()

    @staticmethod
    @grad_from(torch.tanh)
    def below_static(x):
        return x.sign()

    builtin = grad_from(torch.tanh)(torch.sign)


@pytest.mark.parametrize(
    "name",
    "forward with_self other_name above_class below_class above_static below_static builtin".split(),
)
def test_methods(name):
    expected = 3 if name in ("with_self", "above_class") else 1
    assert slope(getattr(Callables(), name)) == expected
    if "class" in name or "static" in name:
        assert slope(getattr(Callables, name)) == expected


class Sign:
    def __call__(self, x):
        return x.sign()


@pytest.mark.parametrize(
    "exact",
    [
        torch.sign,
        torch.Tensor.sign,
        np.sign,
        abs,
        functools.partial(np.round, decimals=1),
        Sign(),
        Sign().__call__,
        nn.ReLU(),
        np.vectorize(round),
    ],
)
def test_kinds_of_callable(exact):
    assert slope(grad_from(lambda x: 5 * x)(exact)) == 5


def test_name_docstring_and_signature():
    def quantize(x, bits: int = 4):
        """Doc."""

    f = grad_from(identity)(quantize)
    assert (f.__name__, f.__doc__, inspect.signature(f)) == (
        "quantize",
        "Doc.",
        inspect.signature(quantize),
    )
    assert f != quantize and len({f, quantize}) == 2
    assert list(inspect.signature(Callables().with_self).parameters) == ["x"]


def test_a_decorator_in_between_still_runs():
    inner = grad_from(identity)(lambda x: x.round())
    doubled = functools.wraps(inner)(lambda x: 2 * inner(x))
    assert grad_from(identity)(doubled)(leaf(1.2)) == 2


class TestGradFrom:
    def test_owns_both_modules(self):
        model = nn.Sequential(GradFrom(nn.Linear(1, 1).requires_grad_(False), nn.PReLU()))
        assert set(model.state_dict()) == {"0.weight", "0.bias", "0.rule.weight"}
        model.double().eval()(torch.tensor([-2.0]).double()).backward()
        assert model[0].rule.weight.grad == -2 and not model[0].exact.training

    def test_old_and_new_checkpoints_load(self):
        plain = nn.Sequential(nn.Linear(2, 2))
        model = nn.Sequential(grad_from(nn.PReLU())(nn.Linear(2, 2)))
        assert isinstance(model[0], GradFrom)
        model.load_state_dict(plain.state_dict())
        model.load_state_dict(model.state_dict())
        assert not plain.load_state_dict(model.state_dict(), strict=False).missing_keys
        plain.load_state_dict(nn.Sequential(GradFrom(nn.Linear(2, 2), torch.tanh)).state_dict())
        model.load_state_dict(plain.state_dict())
        assert torch.equal(model[0].weight, plain[0].weight)

    def test_replaced_child(self):
        f = GradFrom(torch.sign, nn.Identity())
        f.rule = nn.Sigmoid()
        assert slope(f) == 0.25

    def test_stacked(self):
        inner = GradFrom(lambda a, b: a + b, nn.PReLU(init=0.5), wrt="a")
        f = grad_from(lambda b: 7 * b, wrt="b")(inner)
        a, b = leaf(-1.0), leaf(1.0)
        expect(torch.stack(torch.autograd.grad(f(a, b), (a, b))), [0.5, 7])
        assert list(f.state_dict()) == ["rule.weight"]


class TestRegistry:
    def test_classes_are_named_and_reused(self):
        registry.clear()
        for k in range(5):

            @grad_from(lambda x: k * x)
            def binarize(x):
                return x.sign()

            assert binarize(leaf(1.0)).grad_fn.name() == "binarizeBackward"
        assert registry.info() == (4, 1, 1)

    def test_clearing_leaves_graphs_working(self):
        x = leaf(0.0)
        y = grad_from(torch.tanh)(torch.sign)(x)
        registry.clear()
        y.backward()
        assert x.grad == 1 and registry.info().size == 0

    def test_bounded_and_names_stay_text(self):
        for index in range(1100):
            exact = lambda x: x
            exact.__name__ = f"\0'); raise {index}"
            grad_from(identity)(exact)(leaf(1.0))
        assert registry.info().size <= 1024

    def test_keeps_nothing_alive(self, hot):
        model, x = Callables(), leaf(1.0)
        f = grad_from(torch.tanh)(lambda x: model(x))
        for y in (f(x), f(x), model.with_self(x)):
            y.backward()
        references = [weakref.ref(model), weakref.ref(x), weakref.ref(y)]
        gc.disable()
        try:
            model = x = f = y = None
            assert [each() for each in references] == [None] * 3
        finally:
            gc.enable()


A, B = 6.0, 2.0


@pytest.mark.parametrize(
    ("builtin", "exact", "call"),
    [
        (torch.clamp, lambda x, min=None, max=None: x, lambda f, a, b: f(a, max=b)),
        (torch.clamp, lambda x, low, high: x, lambda f, a, b: f(a, b, b * 2)),
        (torch.div, torch.floor_divide, lambda f, a, b: f(other=b, input=a)),
        (torch.div, lambda a, b: a // b, lambda f, a, b: f(a, 2.0) * b),
        (torch.pow, np.power, lambda f, a, b: f(2, a) * 0 + f(a, 2) * b),
        (torch.where, lambda mask, a, b: a, lambda f, a, b: f(a > 0, a, b)),
        (torch.logit, torch.logit, lambda f, a, b: f(a - A, 1e-3) * b),
        (torch.std, torch.std, lambda f, a, b: f(torch.stack([a, b]), correction=0)),
        (torch.softmax, lambda x, dim: x, lambda f, a, b: f(torch.stack([a, b]), 0)[0]),
        (torch.linalg.norm, np.linalg.norm, lambda f, a, b: f(torch.stack([a, b]), ord=1, axis=0)),
    ],
)
def test_torch_builtin_gets_the_arguments_that_it_knows(builtin, exact, call):
    a, b = leaf(A), leaf(B)
    found, expected = (call(f, a, b) for f in (grad_from(builtin)(exact), builtin))
    (found, expected) = (torch.autograd.grad(each, a) for each in (found, expected))
    torch.testing.assert_close(found, expected)


def test_first_argument_of_a_builtin_called_by_keyword():
    a = leaf(A)
    grad_from(identity)(torch.fmod)(other=torch.tensor(B), input=a).backward()
    assert a.grad == 1


def test_attributes_are_written_through():
    layer = grad_from(identity)(nn.Dropout(0.0))
    layer.p = 1.0
    assert layer(leaf(1.0)) == 0
    linear, weight = grad_from(identity)(nn.Linear(1, 1)), nn.Parameter(torch.ones(1, 1))
    linear.weight = weight
    assert linear.exact.weight is weight and len(linear.state_dict()) == 2
    with pytest.raises(GradSwapError, match="only be replaced by a module"):
        layer.rule = torch.sin


def test_subclass_of_grad_from_keeps_its_forward():
    class Doubled(GradFrom):
        def forward(self, x):
            return 2 * super().forward(x)

    assert grad_from(identity)(Doubled(torch.sign, torch.tanh))(leaf(3.0)) == 2
