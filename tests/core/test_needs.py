"""The five needs that the library exists for."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import expect, gradients, leaf, operators_in, same_bits, saved_by
from torch import nn
from torch.testing import assert_close

from gradswap import GradSwapError, estimators, grad_from, native, vjp


def test_exact_value_with_the_approximations_gradient():
    f = grad_from(lambda x: x**2)(lambda x: (x**2).floor())
    x = leaf([0.5, 1.5, -2.25])
    expect(f(x), [0, 2, 5])
    assert_close(gradients(f(x), x), gradients(x**2, x))


def test_bilinear_interpolation_takes_four_corners():
    table, calls = torch.randn(5, 5), []

    @grad_from(estimators.interpolate(step=1.0))
    def lookup(row, column):
        calls.append((row.item(), column.item()))
        return table[int(row), int(column)]

    row, column = leaf(1.25), leaf(2.5)
    value = lookup(row, column)
    value.backward()
    assert value == table[1, 2]
    assert sorted(calls) == [(1, 2), (1, 3), (1.25, 2.5), (1.25, 2.5), (2, 2), (2, 3)]
    grid = torch.stack([column, row]).reshape(1, 1, 1, 2) / 2 - 1
    sampled = F.grid_sample(table[None, None], grid, align_corners=True)
    assert_close((row.grad, column.grad), torch.autograd.grad(sampled, (row, column)))


def test_numpy_projection_with_a_written_gradient():
    def project_vjp(grad, vertices, camera, zoom):
        assert isinstance(grad, np.ndarray) and isinstance(vertices, np.ndarray)
        return zoom * grad @ camera

    @grad_from(vjp(project_vjp), numpy=True)
    def project(vertices, camera, zoom=2.0):
        return zoom * vertices @ camera.T

    camera, vertices = np.arange(6.0).reshape(2, 3), torch.randn(4, 3, requires_grad=True)
    (found,) = gradients(project(vertices, camera), vertices, create_graph=True)
    assert_close(found, gradients(2 * vertices @ torch.tensor(camera).float().T, vertices)[0])
    with pytest.raises(GradSwapError, match="first derivatives only"):
        found.square().sum().backward()


@pytest.mark.parametrize(
    "ask", [lambda y, c: torch.autograd.grad(y, c), lambda y, c: y.backward(inputs=[c])]
)
class TestOnlyTheRequestedGradient:
    def inputs(self):
        return leaf(0.5), leaf(1.5), leaf(2.5)

    def test_approximation(self, ask, defer):
        f = grad_from(lambda a, b, c: a.tanh() + b.sigmoid() + F.softplus(c), defer=defer)(
            lambda a, b, c: a + b + c
        )
        a, b, c = self.inputs()
        y = f(a, b, c)
        ran = operators_in(lambda: ask(y, c))
        assert "aten::softplus_backward" in ran
        assert not {"aten::tanh_backward", "aten::sigmoid_backward"} & set(ran)

    def test_vjp(self, ask):
        asked = []
        rule = vjp(lambda g, a, b, c, *, wanted: asked.append(wanted) or dict.fromkeys(wanted, g))
        a, b, c = self.inputs()
        ask(grad_from(rule)(lambda a, b, c: a + b + c)(a, b, c), c)
        assert asked == [{"c"}]

    def test_estimator(self, ask):
        seen = []
        f = grad_from(estimators.finite_difference(0.25))(
            lambda a, b, c: seen.append((a, b, c)) or a * b * c
        )
        a, b, c = self.inputs()
        ask(f(a, b, c), c)
        assert [[t.item() for t in each] for each in seen[2:]] == [
            [0.5, 1.5, 2.75],
            [0.5, 1.5, 2.25],
        ]

    def test_stacked_interpolations(self, ask):
        seen = []
        f = lambda a, b, c: seen.append(c.item()) or a * b * c
        for name in "abc":
            f = grad_from(estimators.interpolate(), wrt=name)(f)
        a, b, c = self.inputs()
        ask(f(a, b, c), c)
        assert seen == [2.5, 2.5, 2, 3]


def sample(image, corner):
    steps = torch.arange(8.0)
    grid = torch.stack(torch.meshgrid(steps + corner[1], steps + corner[0], indexing="xy"), -1)
    return F.grid_sample(image[None, None], grid[None] / 15.5 - 1, align_corners=True)[0, 0]


@grad_from(sample)
def crop(image, corner):
    top, left = corner.round().long().tolist()
    return image[top : top + 8, left : left + 8]


def test_crop_runs_and_saves_nothing_extra_and_learns():
    axis = torch.arange(32.0)
    image = torch.exp(-((axis[:, None] - 20) ** 2 + (axis - 9) ** 2) / 60)
    corner = leaf([10.0, 12.0])
    crop(image, corner)  # the first call tries the approximation
    assert "aten::grid_sampler_2d" not in operators_in(lambda: crop(image, corner))
    _, saved = saved_by(crop, image, corner)
    assert [each.shape for each in saved] == [image.shape, corner.shape, (8,), (8,)]

    target, optimizer = image[16:24, 5:13], torch.optim.Adam([corner], 0.2)
    for _ in range(150):
        optimizer.zero_grad()
        (crop(image, corner) - target).square().sum().backward()
        optimizer.step()
    assert (corner.detach() - torch.tensor([16, 5])).abs().max() < 1


def test_module_with_an_argmax_and_a_constant_branch():
    class Router(nn.Module):
        @grad_from(lambda scores: scores.softmax(-1) @ torch.arange(3.0))
        def choose(self, scores):
            return scores.argmax(-1)

        @grad_from(native)
        def forward(self, x):
            return x.square() if x.sum() > 0 else torch.zeros(3)

    router, x = Router(), leaf([1.0, 3.0, 2.0])
    same_bits(router.choose(x), torch.tensor(1.0))
    assert_close(gradients(router.choose(x), x), gradients(x.softmax(-1) @ torch.arange(3.0), x))
    expect(torch.autograd.grad(router(x).sum(), x)[0], [2, 6, 4])
    expect(torch.autograd.grad(router(-x).sum(), x)[0], [0, 0, 0])
