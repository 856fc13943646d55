"""A call that has been made many times behaves as it did the first time."""

import math

import numpy as np
import pytest
import torch
from helpers import expect, gradients, leaf, same_bits
from torch.testing import assert_close

from gradswap import GradSwapError, grad_from, identity

RULES = {identity: lambda x: x, torch.sin: torch.sin}
KEPT = torch.tensor([5.0, 6.0])


def warmed(rule, later):
    """A function that turns into `later` once its calls have become routine."""
    behaviour = [torch.round]
    f = grad_from(rule)(lambda x: behaviour[0](x))
    for _ in range(5):
        f(leaf([0.4, 1.6])).sum().backward()
    behaviour[0] = later
    return f


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize(
    "later",
    [
        lambda x: x,
        lambda x: x[:],
        lambda x: KEPT,
        lambda x: KEPT[:1].expand(2),
        lambda x: x > 1,
        lambda x: x.double(),
        lambda x: np.ones(2),
    ],
)
def test_any_result_is_private_and_has_its_gradient(rule, enabled, later):
    f, x = warmed(rule, later), leaf([0.4, 1.6])
    for _ in range(3):
        with torch.set_grad_enabled(enabled):
            same_bits(y := f(x), grad_from(rule)(later)(x))
            y.mul_(2)
        expect(x, [0.4, 1.6])
        assert KEPT.tolist() == [5, 6] and not KEPT.requires_grad
        if enabled:
            assert_close(gradients(y, x), gradients(2 * RULES[rule](x), x))


@pytest.mark.parametrize("rule", RULES)
def test_another_shape_raises(rule):
    with pytest.raises(GradSwapError, match="never broadcast"):
        warmed(rule, lambda x: x.expand(3, 2))(leaf([0.4, 1.6])).sum().backward()


def test_changes_in_place():
    with pytest.raises(GradSwapError, match="wrote into an argument"):
        warmed(torch.sin, torch.round_)(leaf([0.4, 1.6]) * 1)
    spike = warmed(torch.sin, torch.round)
    for surroundings in (torch.enable_grad(), torch.autograd.graph.save_on_cpu()):
        with surroundings:
            v = (x := leaf([0.4, 1.6])) * 1
            v -= spike(v)
            v.sum().backward()
        torch.testing.assert_close(x.grad, 1 - x.cos())


def test_constants_keywords_and_frozen_inputs(hot):
    k = 1.0
    soft = lambda a, b, gain: k * gain * a * b.sin()
    f = grad_from(soft)(lambda a, b, gain=1: a + b)
    a, b = leaf([1.0, 2.0]), leaf([3.0, 4.0])
    for k, gain, first in [
        (1.0, 2, a),
        (1.0, 3, a),
        (math.pi, 3, a),
        (math.pi, 3, a.detach()),
        (leaf(2.0), 3, a),
    ]:
        inputs = [each for each in (first, b, k) if torch.is_tensor(each) and each.requires_grad]
        for _ in range(6):
            assert_close(
                gradients(f(b=b, gain=gain, a=first), *inputs),
                gradients(soft(first, b, gain), *inputs),
            )
