"""State that hides in containers, wrappers and the surroundings of a backward pass."""

import copy
import gc
import pickle
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import expect, gradients, leaf
from torch import nn
from torch.testing import assert_close

from gradswap import GradFrom, GradSwapError, estimators, grad_from, identity, vjp

W = leaf(2.0)


def slope(y, x):
    return torch.autograd.grad(y.sum(), x)[0].tolist()


@pytest.mark.parametrize(
    "rule", [(torch.square, None), (nn.PReLU(init=2.0), True), (vjp(lambda g, x: 2 * g), None)]
)
def test_backward_under_inference_mode(hot, rule):
    f, x = grad_from(rule[0], defer=rule[1])(torch.abs), leaf(-1.0)
    for _ in range(4):
        y, x.grad = f(x), None
        with torch.inference_mode():
            y.backward()
        assert x.grad.abs() == 2


def test_backward_under_vmap():
    x = leaf([1.0, 2.0])
    rows = lambda y: torch.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0])(
        torch.eye(2)
    )
    expect(rows(grad_from(torch.square)(torch.sign)(x)), [[2, 0], [0, 4]])
    with pytest.raises(GradSwapError, match="jacrev"):
        rows(grad_from(vjp(lambda g: g))(np.sign)(x))


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_pass_that_asks_for_no_input():
    y = grad_from(torch.mul)(torch.add)(leaf(1.0), leaf(2.0))
    (3 * y).backward(inputs=[y], create_graph=True)
    assert y.grad == 3


@dataclass
class Box:
    x: torch.Tensor

    @property
    def mean(self):
        return self.x * W


class Scale(NamedTuple):
    by: float

    def __call__(self, x):
        return x * W * self.by


class Kind(Enum):
    SCALED = 1

    def __call__(self, x):
        return x * W


@pytest.mark.parametrize(
    "run",
    [
        lambda x: grad_from(lambda box: box.mean)(lambda box: box.x)(Box(x)),
        lambda x: grad_from(Scale(1.0))(torch.sign)(x),
        lambda x: grad_from(lambda x, f: f(x))(lambda x, f: x)(x, Scale(1.0)),
        lambda x: grad_from(lambda x, f: f(x))(lambda x, f: x)(x, Kind.SCALED),
        lambda x: grad_from(lambda d: sum(f(x) for f, x in d.items()))(lambda d: sum(d.values()))(
            {Scale(1.0): x}
        ),
    ],
)
def test_methods_of_values_and_containers(run):
    assert slope(run(leaf(3.0)), W) == 3


def test_containers_keep_their_attributes_and_keys():
    class Config(dict):
        gain = 1

    x = leaf(1.0)
    (config := Config(x=x)).gain = 10
    y = grad_from(lambda d: d["x"] * d.gain, numpy=True)(lambda d: d["x"] * d.gain)(config)
    assert y == slope(y, x) == 10
    f = grad_from(identity, numpy=True)(lambda d: float(isinstance(next(iter(d)), float)))
    assert (f({1: x}), f({1.0: x})) == (0, 1)


def test_plans_keep_no_key_or_factory_alive():
    model = nn.Identity()
    reference, f = weakref.ref(model), grad_from(identity)(lambda d: sum(d.values()))
    for _ in range(3):
        f({model: leaf(1.0)})
        f(defaultdict(model.forward, x=leaf(1.0)))
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "wrap",
    [
        torch.no_grad(),
        np.vectorize,
        grad_from(identity),
        lambda f: type("Module", (nn.Module,), {"forward": lambda self, x: f(x)})(),
        lambda f: (
            type(
                "Thing", (), {"run": lambda self, x: self.help(x), "help": lambda self, x: f(x)}
            )().run
        ),
    ],
)
def test_variable_behind_a_wrapper_is_restored_or_refused(wrap):
    k, x = 2.0, leaf(1.0)
    inner = wrap(lambda x: k * x)
    y = grad_from(estimators.interpolate())(lambda x: inner(x))(x)
    assert torch.autograd.grad(y, x, retain_graph=True)[0] == 2
    k = 5.0
    with suppress(GradSwapError):
        assert slope(y, x) == 2


def test_buffer_that_a_written_gradient_reads():
    class Clip(nn.Module):
        def back(self, grad, x):
            self.passes.add_(1)
            grad[x.abs() > self.limit] = 0
            return grad

        @grad_from(vjp(back))
        def forward(self, x):
            return x.sign()

    clip, x = Clip(), leaf([0.7])
    clip.limit, clip.passes = torch.tensor(1.0), torch.tensor(0)
    assert slope(clip(x) + clip(x), x) == [2]
    y = clip(x)
    clip.limit.fill_(0.5)
    with pytest.raises(GradSwapError, match=r"`self\.limit` changed"):
        y.backward()


def test_arrays_are_frozen_under_transforms():
    f = grad_from(vjp(lambda g, x, a: g * a), numpy=True)(lambda x, a: x * a)
    x, a = leaf([1.0]), np.array(2.0)
    y = torch.vmap(lambda x: f(x, a))(x)
    a *= 5
    assert slope(y, x) == [2]


def test_variable_that_the_exact_function_sets():
    k = 0

    @grad_from(lambda x: k * x)
    def f(x, bits):
        nonlocal k
        k = bits
        return x.round()

    x, schedule = leaf(1.0), [2, 8, 2, 2, 2, 2, 8]
    assert [slope(f(x, bits), x) for bits in schedule] == schedule


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_still_share_their_variables(copier):
    scale = torch.tensor(1.0)

    def exact(x):
        nonlocal scale
        scale = x.abs().max()
        return (x / scale).round()

    x = leaf(4.0)
    assert slope(copier(GradFrom(exact, lambda x: x / scale))(x), x) == 0.25 and scale == 1


def test_function_attributes_and_in_place_flags():
    def helper(x):
        return x * helper.eps

    def clipped(x, inplace=True):
        return F.hardtanh(x, -1.0, 1.0, inplace)

    helper.eps, x = 3.0, leaf([0.5, 2.0])
    assert slope(grad_from(helper)(torch.sign)(x), x) == [3, 3]
    assert slope(grad_from(clipped)(torch.sign)(x), x) == [1, 0] and x[1] == 2


@pytest.mark.parametrize(
    "soft",
    [
        lambda x, y: torch.lerp(x.view(4, 4), y, 0.3).sgn() + y,
        lambda x, y: (3 * x.view(4, 4) * y.t()) / 2,
    ],
)
@pytest.mark.parametrize("after", [torch.sum, lambda y: y.sgn().sum() + 0 * W])
def test_hot_backward_with_unusual_gradients(hot, soft, after):
    f, x, y = (
        grad_from(soft)(lambda x, y: y),
        torch.randn(16, requires_grad=True),
        torch.randn(4, 4),
    )
    for _ in range(3):
        assert_close(gradients(after(f(x, y)), x)[0] + 0, gradients(after(soft(x, y)), x)[0] + 0)


def test_the_exact_function_leaves_no_cast_without_a_graph_in_autocasts_cache():
    x, w = torch.ones(2, 2), leaf([[1.0, 2.0], [3.0, 4.0]])
    with torch.autocast("cpu"):
        grad_from(lambda x, w: 2 * x + w)(F.linear)(x, w)
        assert slope(F.linear(x, w), w) == [[2, 2], [2, 2]]
