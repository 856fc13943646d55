"""The shipped operations and surrogates."""

import math
import pickle
from functools import partial

import pytest
import reinmax
import scipy.stats
import torch
import torch.nn.functional as F
from helpers import derived_count, expect, gradients, leaf, same_bits, uneven
from torch import nn
from torch.testing import assert_close

from gradswap import GradFrom, GradSwapError, check, grad_from, ops, surrogates

CODES = torch.randn(6, 4, generator=torch.Generator().manual_seed(1))
IMAGES = F.avg_pool2d(torch.randn(3, 2, 14, 15, generator=torch.Generator().manual_seed(1)), 3, 1)


def quantize_vectors(x, rotation=False):
    return ops.vector_quantize(x, CODES.to(x.dtype), rotation=rotation)[0]


def crop_at(x):
    return ops.crop(IMAGES[: len(x)].to(x.dtype), x[:, :2] + 4, (3, 4))


def nearest(x):
    return CODES.to(x.dtype)[torch.cdist(x.float(), CODES.to(x.dtype).float()).argmin(-1)]


def rotated(x):
    q = nearest(x.detach())
    u, v = F.normalize(x.detach()), F.normalize(q)
    w = F.normalize(u + v)
    matrix = torch.eye(4) - 2 * w[:, :, None] * w[:, None] + 2 * v[:, :, None] * u[:, None]
    return (q.norm(dim=1) / x.detach().norm(dim=1))[:, None] * (matrix @ x[..., None])[..., 0]


def soft_topk(x):
    cut = x.detach().topk(3).values[:, 1:].mean(1, keepdim=True)
    slope = torch.sigmoid(x.detach() - cut) * torch.sigmoid(cut - x.detach())
    return slope * (x - (slope * x).sum(1, keepdim=True) / slope.sum(1, keepdim=True))


def sliced(x):
    corners = (x[:, :2] + 4).round().long().tolist()
    return torch.stack(
        [
            image[:, top : top + 3, left : left + 4]
            for image, (top, left) in zip(IMAGES.to(x.dtype), corners, strict=True)
        ]
    )


def blended(x):
    windows = []
    for image, corner in zip(IMAGES, x[:, :2] + 4, strict=True):
        (top, left), (a, b) = corner.floor().long().tolist(), corner.frac()
        rows = image[:, top : top + 3] * (1 - a) + image[:, top + 1 : top + 4] * a
        windows.append(rows[..., left : left + 4] * (1 - b) + rows[..., left + 1 : left + 5] * b)
    return torch.stack(windows)


def on_levels(x):
    pairs = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(1, (-1, 2))
    step = pairs.abs().max(-1, keepdim=True).values / 3
    return ((pairs / step).round() * step).flatten(1).to(x.dtype)


def three_levels(x):
    size = x.to(torch.promote_types(x.dtype, torch.float32)).abs().mean()
    return (x.sign() * (x.abs() > size / 2) * size.item()).to(x.dtype)


# name -> the operation, its value, and a function with its gradient
OPERATIONS = {
    "round": (ops.round, torch.round, lambda x: x),
    "floor": (ops.floor, torch.floor, lambda x: x),
    "ceil": (ops.ceil, torch.ceil, lambda x: x),
    "sign": (ops.sign, torch.sign, F.hardtanh),
    "heaviside": (
        ops.heaviside,
        lambda x: torch.heaviside(x, x.new_ones(())),
        lambda x: torch.atan(math.pi * x) / math.pi,
    ),
    "fake_quantize": (
        partial(ops.fake_quantize, scale=0.3, zero_point=1, qmin=-4, qmax=3),
        lambda x: (((x.double() / 0.3).round().clamp(-5, 2) + 0).float() * 0.3).to(x.dtype),
        lambda x: x.clamp(-1.65, 0.75),
    ),
    "argmax_onehot": (
        ops.argmax_onehot,
        lambda x: F.one_hot(x.argmax(-1), 4).to(x.dtype),
        lambda x: x.softmax(-1),
    ),
    "topk_mask": (
        partial(ops.topk_mask, k=2),
        lambda x: (x > x.median(-1, keepdim=True).values).to(x.dtype),
        soft_topk,
    ),
    "sort": (
        ops.sort,
        lambda x: x.sort().values,
        lambda x: ((-(x.sort().values[..., None] - x[:, None]).abs()).softmax(-1) * x[:, None]).sum(
            -1
        ),
    ),
    "rank": (
        ops.rank,
        lambda x: torch.tensor(
            scipy.stats.rankdata(x.double(), axis=-1),
            dtype=torch.promote_types(x.dtype, torch.float32),
        ),
        lambda x: (x[..., None] - x[:, None]).sigmoid().sum(-1),
    ),
    "vector_quantize": (quantize_vectors, nearest, lambda x: x),
    "rotation": (partial(quantize_vectors, rotation=True), nearest, rotated),
    "quantize": (partial(ops.quantize, bits=3, group_size=2), on_levels, lambda x: x),
    "ternary": (ops.ternary, three_levels, lambda x: x),
    "crop": (crop_at, sliced, blended),
}


@pytest.mark.parametrize("name", OPERATIONS)
class TestContract:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
    def test_value_and_gradient(self, name, dtype, hot):
        operation, value, soft = OPERATIONS[name]
        x = torch.randn(4, 3).to(dtype).T.requires_grad_()
        wide = x.detach().float().requires_grad_()
        tolerance = 1e-5 if dtype.itemsize > 2 else 0.06
        for _ in range(2):
            same_bits(y := operation(x), value(x.detach()))
            assert_close(
                gradients(y, x)[0].float(),
                gradients(soft(wide), wide)[0],
                rtol=tolerance,
                atol=tolerance,
            )
        assert derived_count() or soft(wide) is wide

    @pytest.mark.parametrize("shape", [(), (0, 4), (3, 0)])
    def test_empty_and_zero_dimensional(self, name, shape):
        x, operation = torch.ones(shape, requires_grad=True), OPERATIONS[name][0]
        if name == "topk_mask":
            operation = partial(ops.topk_mask, k=min(x.numel(), 1))
        if name == "quantize":
            operation = ops.quantize
        if name in ("vector_quantize", "rotation", "crop") and shape != (0, 4):
            with pytest.raises(GradSwapError, match="needs"):
                ops.crop(IMAGES, x, 2) if name == "crop" else operation(x)
            return
        (gradient,) = gradients(y := operation(x), x)
        assert y.shape[:1] == shape[:1] and gradient.isfinite().all()

    @pytest.mark.parametrize(
        "transform",
        [
            lambda f: pickle.loads(pickle.dumps(f)),
            lambda f: lambda x: torch.vmap(f)(torch.stack([-x, x]))[1],
            lambda f: torch.compile(lambda x: f(x * 1), fullgraph=True, backend="aot_eager"),
            lambda f: torch.compile(
                lambda x: f(x * 1), fullgraph=True, backend="aot_eager", dynamic=True
            ),
        ],
        ids=["pickle", "vmap", "compile", "dynamic"],
    )
    def test_transforms(self, name, transform):
        torch.compiler.reset()
        operation, x = OPERATIONS[name][0], torch.randn(3, 4, requires_grad=True)
        same_bits(y := transform(operation)(x), operation(x))
        assert_close(gradients(y, x), gradients(operation(x), x))

    @pytest.mark.parametrize("seed", range(3))
    def test_check_approves(self, name, seed):
        torch.manual_seed(seed)
        report = check(OPERATIONS[name][0], torch.randn(3, 4))
        assert report.ok, report


@pytest.mark.parametrize("name", ["argmax_onehot", "topk_mask", "sort", "rank"])
def test_ties_masks_and_dims(name):
    operation = OPERATIONS[name][0]
    x = leaf(
        [[1, 1, 1, 1], [2, -math.inf, 2, 0], [-math.inf, 0, -math.inf, -math.inf], [-math.inf] * 4]
    )
    y = operation(x, temperature=0.01)
    assert gradients(y, x)[0].isfinite().all() and not y.isnan().any()
    if name in ("argmax_onehot", "topk_mask"):
        assert (y.sum(1) == 1 + (name == "topk_mask")).all()
    if name == "rank":
        expect(y[:2], [[2.5] * 4, [3.5, 1, 3.5, 2]])
    x = torch.randn(4, 4, requires_grad=True)
    assert_close(gradients(operation(x.T, dim=0).T, x), gradients(operation(x), x))


def test_descending():
    x = torch.randn(5, requires_grad=True)
    for found, expected in [
        (ops.sort(x, descending=True), ops.sort(x).flip(0)),
        (ops.rank(x, descending=True), 6 - ops.rank(x)),
    ]:
        assert_close((found, *gradients(found, x)), (expected, *gradients(expected, x)))


class TestFakeQuantize:
    @pytest.mark.parametrize("scale", [0.1, 0.3, 0.007])
    def test_values_equal_torchs(self, scale):
        x = torch.cat([torch.randn(5000) * 20 * scale, (torch.arange(-40, 40) + 0.5) * scale])
        same_bits(
            ops.fake_quantize(x, scale, 3, qmin=-32, qmax=31),
            torch.fake_quantize_per_tensor_affine(x, scale, 3, -32, 31),
        )
        x, scales, zeros = (
            x.reshape(4, -1),
            torch.arange(1, 5) * scale,
            torch.arange(4, dtype=torch.int32),
        )
        same_bits(
            ops.fake_quantize(x, scales, zeros, qmin=0, qmax=15, axis=0),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, 0, 15),
        )

    @pytest.mark.parametrize("scaled", [False, True])
    def test_gradients_equal_torchs_learnable_operator(self, scaled):
        scale, zero = leaf([0.1, 0.2]), leaf([1.0, 0.0])
        x = torch.cat(
            [torch.rand(2, 50) - 0.5, torch.tensor([[9.0, -9.0]] * 2)], 1
        ).requires_grad_()
        found = gradients(
            ops.fake_quantize(x, scale, zero, qmin=-8, qmax=7, axis=0, scale_gradient=scaled),
            x,
            scale,
            zero,
        )
        expected = gradients(
            torch._fake_quantize_learnable_per_channel_affine(
                x, scale, zero, 0, -8, 7, (52 * 7) ** (-scaled / 2)
            ),
            x,
            scale,
            zero,
        )
        assert_close(found, expected)

    def test_range_is_tested_after_rounding(self):
        x, scale = leaf([-math.inf, -1.0, 0.7, 0.8, math.inf]), leaf(0.5)
        ops.fake_quantize(x, scale, qmin=-2, qmax=1).sum().backward()
        assert x.grad.tolist() == [0, 1, 1, 0, 0] and scale.grad == pytest.approx(-0.4)

    @pytest.mark.parametrize("qmax", [3, 127])
    @pytest.mark.parametrize("scale", [[0.3], [[0.2], [0.4], [0.1]]])
    def test_check_approves_a_learned_scale(self, qmax, scale):
        report = check(
            ops.fake_quantize, torch.randn(3, 40), torch.tensor(scale), qmin=-qmax, qmax=qmax
        )
        assert report.ok, report


def test_codes_and_images_get_their_own_gradient():
    codes, x = CODES.clone().requires_grad_(), torch.zeros(2, 4, requires_grad=True)
    y, indices = ops.vector_quantize(x, codes, rotation=True)
    assert_close(gradients(y, x, codes), (uneven(y), *gradients(codes[indices], codes)))
    images = IMAGES[:1].clone().requires_grad_()
    assert_close(
        gradients(ops.crop(images, leaf([[-5.0, 1.2]]), 2), images),
        gradients(images[..., :2, 1:3], images),
    )


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: ops.topk_mask(torch.ones(2), 3),
        lambda: ops.fake_quantize(torch.ones(2), 0.0, qmin=0, qmax=1),
        lambda: ops.fake_quantize(torch.ones(2), torch.ones(2, 1), qmin=0, qmax=1),
        lambda: ops.fake_quantize(torch.ones(2, 3), torch.ones(2), qmin=0, qmax=1),
        lambda: ops.crop(IMAGES, torch.ones(3, 2), 99),
        lambda: ops.quantize(torch.ones(2), 1),
        lambda: ops.quantize(torch.ones(6), group_size=4),
        lambda: ops.quantize(torch.ones(2), rounding="up"),
        lambda: ops.ternary(torch.arange(2)),
        lambda: ops.sample_onehot(torch.ones(2), "reinforce"),
        lambda: ops.sample_onehot(torch.full((2,), -math.inf)),
        lambda: surrogates.atan(-1),
        lambda: surrogates.clipped_identity(1, 1),
    ],
)
def test_misuse(misuse):
    with pytest.raises(GradSwapError):
        misuse()


SLOPES = {
    surrogates.atan: lambda x, a=2: a / 2 / (1 + (math.pi * a * x / 2) ** 2),
    surrogates.sigmoid: lambda x, a=4: a * torch.sigmoid(a * x) * torch.sigmoid(-a * x),
    surrogates.fast_sigmoid: lambda x, a=25: 1 / (1 + a * x.abs()) ** 2,
    surrogates.triangle: lambda x, a=1: (a - a * a * x.abs()).clamp(min=0),
}


@pytest.mark.parametrize("factory", SLOPES)
class TestSurrogates:
    @pytest.mark.parametrize("slope", [(), (3.0,), (torch.tensor(3.0),)])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    def test_slopes_without_overflow(self, factory, slope, dtype):
        x = leaf([-math.inf, -6e4, -5, -1, -0.2, -0.0, 0, 0.1, 1, 300, math.inf], dtype)
        spike = pickle.loads(pickle.dumps(grad_from(factory(*slope))(ops.heaviside)))
        expected = (uneven(x) * SLOPES[factory](x.detach().double(), *slope)).to(dtype)
        assert_close(
            gradients(spike(x), x)[0],
            expected,
            rtol=1e-5 if dtype is torch.float32 else 1e-2,
            atol=1e-3 if dtype is torch.float16 else 1e-7,
        )

    def test_learnable_slope(self, factory):
        spike, x = (
            GradFrom(ops.heaviside, factory(nn.Parameter(torch.tensor(2.0)))),
            torch.tensor([0.1, -math.inf]),
        )
        (slope,) = spike.parameters()
        spike(x).sum().backward()
        difference = (factory(2.001)(x.double()) - factory(1.999)(x.double())).sum() / 0.002
        assert_close(slope.grad, difference.float(), rtol=1e-4, atol=1e-5)


def test_clipped_identity_includes_its_bounds():
    x = leaf([-1.0, 0, 1, 2])
    ops.sign(x).sum().backward()
    expect(x.grad, [1, 1, 1, 0])


def test_extreme_input():
    codes = torch.tensor([[0.0], [1.0], [2.0], [1e5]])
    assert ops.vector_quantize(codes, codes)[1].tolist() == [0, 1, 2, 3]
    expect(ops.rank(torch.tensor([0, 1, 2], dtype=torch.uint8), descending=True), [3, 2, 1])
    x = leaf([-math.inf, torch.finfo().min, 1, 2])
    for y in (ops.sort(x), ops.topk_mask(x, 3), ops.rank(x), ops.argmax_onehot(x)):
        assert gradients(5 * y, x)[0].isfinite().all()


def test_crop_has_its_gradient_on_the_border():
    position = leaf([[0.0, 9.0]])
    ops.crop(torch.arange(16.0).reshape(1, 1, 4, 4), position, 1).backward()
    expect(position.grad, [[4, 1]], rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_weight_under_an_absolute_maximum_scale_gets_a_gradient(dtype):
    w = torch.randn(500, 32).to(dtype)
    w[0] = 0
    y = ops.fake_quantize(
        w.requires_grad_(), w.detach().abs().amax(1, keepdim=True) / 7, qmin=-7, qmax=7
    )
    assert not y[0].any() and (torch.autograd.grad(y.sum(), w)[0] == 1).all()


def test_fake_quantize_follows_torch_in_float64_and_for_fractional_zero_points():
    x, scale, zero = torch.randn(2, 2000), torch.tensor([0.1, 0.3]), torch.tensor([0.4, 9.5])
    ours = partial(ops.fake_quantize, qmin=-8, qmax=7)
    same_bits(
        ours(x.double(), 0.1, 1), torch.fake_quantize_per_tensor_affine(x.double(), 0.1, 1, -8, 7)
    )
    learnable = torch._fake_quantize_learnable_per_channel_affine(x, scale, zero, 0, -8, 7, 1.0)
    same_bits(ours(x, scale, zero, axis=0), learnable)
    plain = torch.fake_quantize_per_channel_affine(x.requires_grad_(), scale, zero, 0, -8, 7)
    found = ours(x, scale, zero, axis=0, round_zero_point=False)
    assert_close((found, *gradients(found, x)), (plain, *gradients(plain, x)))


@pytest.mark.parametrize(
    "transform", [lambda f: f, partial(torch.compile, backend="aot_eager", fullgraph=True)]
)
def test_losses_of_a_vq_vae(transform):
    x, codes = torch.randn(5, 4, requires_grad=True), CODES.clone().requires_grad_()

    def ours(x):
        result = ops.vector_quantize(x, codes, train_codes=False)
        return result.quantized.sin().sum() + result.loss(0.5)

    chosen = codes[ops.vector_quantize(x, codes).indices]
    theirs = (x + (chosen - x).detach()).sin().sum() + F.mse_loss(chosen, x.detach())
    theirs = theirs + 0.5 * F.mse_loss(x, chosen.detach())
    assert_close(gradients(transform(ours)(x), x, codes), gradients(theirs, x, codes))


@pytest.mark.parametrize("name", ["sort", "rank"])
class TestLongRows:
    @pytest.mark.parametrize(
        "data",
        [
            lambda x: x,
            lambda x: 300 * x,
            lambda x: x / 100 + 1000,
            torch.relu,
            lambda x: (2 * x).round(),
        ],
    )
    def test_gradient_is_that_of_all_pairs(self, name, data, hot):
        operation, _, soft = OPERATIONS[name]
        for _ in range(3):
            x = data(torch.randn(2, 333)).requires_grad_()
            wide = x.detach().double().requires_grad_()
            (found,), (expected,) = gradients(operation(x), x), gradients(soft(wide), wide)
            assert (found - expected).abs().max() < 1e-3 * expected.abs().max()
        assert derived_count()

    def test_options_and_transforms(self, name):
        operation, _, soft = OPERATIONS[name]
        x = torch.randn(2, 70, requires_grad=True)
        ours = lambda x: operation(x.T, 0, True, temperature=0.5).T
        scale = -0.5 if name == "sort" else 1
        expected = gradients(soft(-2 * x) * scale, x)
        for run in (
            ours,
            torch.compile(ours, backend="aot_eager", fullgraph=True),
            lambda x: torch.vmap(ours)(x[None])[0],
        ):
            assert_close(
                gradients(run(x), x), expected, rtol=0, atol=1e-3 * expected[0].abs().max().item()
            )

    def test_a_million_entries(self, name):
        x = torch.randn(10**6, requires_grad=True)
        (gradient,) = gradients(y := OPERATIONS[name][0](x), x)
        # A common shift moves every sorted value with it, and no rank.
        shift = uneven(y).double().sum() * (name == "sort")
        assert abs(gradient.double().sum() - shift) < 1e-4 * gradient.abs().sum()


def test_stochastic_rounding_has_the_weights_as_its_mean():
    w = torch.tensor([0.0, 0.1, -0.45, 1.0])
    draws = ops.quantize(w.expand(20_000, 4), 3, rounding="stochastic")
    assert_close(draws.mean(0), w, rtol=0, atol=0.005)
    expect(draws.unique() * 3, [-2, -1, 0, 1, 3])
    assert not ops.quantize(torch.zeros(3)).any() and not ops.ternary(torch.zeros(3)).any()


@pytest.mark.parametrize("temperature", [0.5, 1.0, 2.0])
def test_gumbel_draws_are_torchs(temperature, hot):
    logits = torch.randn(5, 4, 3, requires_grad=True)
    for seed in range(3):
        torch.manual_seed(seed)
        y = ops.sample_onehot(logits, "gumbel", dim=1, temperature=temperature)
        torch.manual_seed(seed)
        theirs = F.gumbel_softmax(logits, temperature, hard=True, dim=1)
        same_bits(y, theirs.round())
        assert_close(gradients(y, logits), gradients(theirs, logits))


@pytest.mark.parametrize("temperature", [1.0, 1.7])
def test_reinmax_is_the_packages(temperature, hot):
    logits = torch.randn(2, 4, requires_grad=True)
    for _ in range(3):
        y = ops.sample_onehot(logits, temperature=temperature)
        theirs, _ = reinmax.reinmax(logits, temperature)
        for _ in range(10_000):  # it has no way to be given a draw
            if theirs.equal(y):
                break
            theirs, _ = reinmax.reinmax(logits, temperature)
        assert_close(gradients(y, logits), gradients(theirs, logits))


def test_reinmax_is_unbiased_for_a_quadratic_loss():
    logits, values = leaf([0.3, -1.0, 0.8, -math.inf]), torch.tensor([1.0, -2.0, 0.5, 9.0])
    draws = ops.sample_onehot(logits.expand(200_000, 4))
    assert_close(draws.mean(0), logits.softmax(0), rtol=0, atol=0.005)
    found = torch.autograd.grad((draws @ values).square().mean(), logits)
    expected = torch.autograd.grad(logits.softmax(0) @ values.square(), logits)
    assert_close(found, expected, rtol=0, atol=0.02)


@pytest.mark.parametrize("estimator", ["reinmax", "gumbel", "straight_through"])
def test_draws_compile_and_take_a_generator(estimator):
    torch.compiler.reset()
    logits, found = torch.randn(3, 4, requires_grad=True), []
    compiled = torch.compile(ops.sample_onehot, fullgraph=True, backend="aot_eager")
    own = partial(ops.sample_onehot, generator=torch.Generator().manual_seed(1))
    for draw, seed in ((ops.sample_onehot, 1), (compiled, 1), (own, 2)):
        torch.manual_seed(seed)
        found.append((y := draw(logits, estimator), *gradients(y, logits)))
    assert_close(found[1:], found[:1] * 2)
    if estimator == "straight_through":
        assert_close(found[0][1:], gradients(logits.softmax(-1), logits))
