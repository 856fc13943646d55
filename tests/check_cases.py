"""Cases for `gradswap.check`, model-labelled by construction and without calling it.

GOOD and BROKEN map a name to a builder of `(fn, *args)`. Seed torch before building.
"""

from functools import partial as P

import numpy as np
import torch
import torch.nn.functional as F
from scipy import integrate, ndimage, optimize, special, stats
from torch import nn

from gradswap import estimators, grad_from, identity, ops, surrogates, vjp

f64 = torch.float64


@grad_from(lambda x, k: k * x)
def scaled(x, k):
    return x


def on(rule, exact, *shape, scale=1.0, dtype=torch.float32, **options):  # one function, one input
    return lambda: (grad_from(rule, **options)(exact), scale * torch.randn(*shape, dtype=dtype))


def plain(fn, *shape):
    return lambda: (fn, torch.randn(*shape))


# Quantizers
def sign(x):
    return torch.where(x >= 0, 1.0, -1.0).to(x.dtype)


def same(x):
    return x


def binary_w(w):
    return sign_ste(w) * w.abs().mean(1, keepdim=True)


def dorefa(x):
    return ops.round(x.clamp(0, 1) * 3) / 3


def ternary_a(x):
    return ops.round(x.clamp(-1, 1))


def ternary(w, rnd=torch.round):
    s = w.abs().mean()
    return rnd(w / s).clamp(-1, 1) * s


def absmax(w, q=7, group=None, rnd=torch.round):  # per row, or per group
    g = w.reshape(-1, group or w.shape[-1])
    s = g.abs().amax(1, keepdim=True).clamp_min(1e-8) / q
    return (rnd(g / s) * s).reshape(w.shape)


def tensor_int4(w):
    return absmax(w, group=w.numel())


def int8_a(x):
    return absmax(x, 127, rnd=ops.round)


def bireal(x):
    return 2 * x.clamp(-1, 1) - x.clamp(-1, 1) * x.clamp(-1, 1).abs()


sign_ste, sign_tanh = grad_from(identity)(sign), grad_from(torch.tanh)(sign)
ternary_w, int4_w = grad_from(identity)(ternary), grad_from(identity)(absmax)
flipped_ternary = grad_from(lambda w: -w)(ternary)


class LSQ(nn.Module):
    def __init__(self, step, qmin=-8, qmax=7, k=1):
        super().__init__()
        self.step, self.qmin, self.qmax, self.k = nn.Parameter(torch.tensor(step)), qmin, qmax, k

    def forward(self, x):
        step = self.step if self.k == 1 else scaled(self.step, self.k)
        return ops.fake_quantize(x, step, qmin=self.qmin, qmax=self.qmax, scale_gradient=True)


# Networks
class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


class QLinear(nn.Linear):
    def __init__(self, a, b, q, bias=True):
        super().__init__(a, b, bias)
        self.q = q

    def forward(self, x):
        return F.linear(x, self.q(self.weight), self.bias)


class QConv(nn.Conv2d):
    def __init__(self, a, b, q):
        super().__init__(a, b, 3, padding=1, bias=False)
        self.q = q

    def forward(self, x):
        return F.conv2d(x, self.q(self.weight), padding=1)


def mlp(depth, width, w=same, a=torch.relu, norm=None, w_at=None, a_at=None, loss=False):
    """`depth` linear layers; `w_at` and `a_at` replace one layer's quantizer by index."""

    def build():
        layers = []
        for i in range(depth):
            last, wi, ai = i == depth - 1, (w_at or {}).get(i, w), (a_at or {}).get(i, a)
            wi, ai = (q() if isinstance(q, P) else q for q in (wi, ai))  # a partial makes a module
            bias = last or norm is not nn.BatchNorm1d
            layers.append(QLinear(width if i else 32, 10 if last else width, wi, bias))
            if not last:
                layers += [norm(width) if norm else nn.Identity(), Apply(ai)]
        net, x = nn.Sequential(*layers), torch.randn(32, 32)
        return (WithLoss(net), x, torch.randint(10, (32,))) if loss else (net, x)

    return build


class WithLoss(Apply):
    def forward(self, x, y):
        return F.cross_entropy(self.fn(x), y)


def conv(w, a, w2=None):
    return lambda: (
        nn.Sequential(
            QConv(3, 16, w),
            nn.BatchNorm2d(16),
            Apply(a),
            QConv(16, 16, w2 or w),
            nn.BatchNorm2d(16),
            Apply(a),
            nn.AvgPool2d(2),
            nn.Flatten(),
            nn.Linear(256, 10),
        ),
        torch.randn(8, 3, 8, 8),
    )


class Attention(nn.Module):
    def __init__(self, w, attend=lambda s: s.softmax(-1), wv=None):
        super().__init__()
        self.norm, self.attend = nn.LayerNorm(64), attend
        self.q, self.k, self.v, self.o = (QLinear(64, 64, f, False) for f in (w, w, wv or w, w))

    def forward(self, x):
        h = int8_a(self.norm(x))
        q, k, v = (f(h).unflatten(-1, (4, 16)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return x + self.o((self.attend(q @ k.mT / 4) @ v).transpose(1, 2).flatten(2))


class SNN(nn.Module):  # leaky integrate-and-fire; `spike` gets the potential less `shift`
    def __init__(self, spike, steps=12, depth=2, shift=1.0, gain=2.0, recurrent=False, hard=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64 if i else 32, 64) for i in range(depth))
        self.head, self.rec = nn.Linear(64, 10), nn.Linear(64, 64, False) if recurrent else None
        self.spike, self.steps, self.shift, self.gain, self.hard = spike, steps, shift, gain, hard

    def forward(self, x):
        v, rate, s = [0.0] * len(self.layers), 0.0, x.new_zeros(len(x), 64)
        for _ in range(self.steps):
            back, s = self.rec(s) if self.rec else 0.0, x
            for i, layer in enumerate(self.layers):
                u = 0.8 * v[i] + self.gain * layer(s) + back
                s = self.spike(u - self.shift)
                v[i] = u * (1 - s.detach()) if self.hard else u - s.detach()
            rate = rate + s / self.steps
        return self.head(rate)


def fire(v):
    return (v > 0).to(v.dtype)


def snn(rule, exact=fire, **kw):
    return lambda: (SNN(grad_from(rule)(exact), **kw), randn32())


def randn32():
    return torch.randn(16, 32)


class MoE(nn.Module):
    def __init__(self, route):
        super().__init__()
        self.route, self.gate, self.experts = route, nn.Linear(32, 8), nn.Linear(32, 80)

    def forward(self, x):
        return (self.route(self.gate(x))[..., None] * self.experts(x).view(-1, 8, 10)).sum(1)


class VQ(nn.Module):
    def __init__(self, rotation=False, k=1):
        super().__init__()
        self.enc, self.dec, self.rotation, self.k = nn.Linear(32, 4), nn.Linear(4, 32), rotation, k
        self.codes = nn.Parameter(0.6 * torch.randn(64, 4))

    def forward(self, x):
        z = self.enc(x) if self.k == 1 else scaled(self.enc(x), self.k)
        return self.dec(ops.vector_quantize(z, self.codes, rotation=self.rotation)[0])


def onehot(x):
    return F.one_hot(x.argmax(-1), x.shape[-1]).to(x.dtype)


def top2(x):
    return ops.topk_mask(x, 2)


def top2_gates(x):
    return top2(x) * x.softmax(-1)


# NumPy and SciPy
def soft_rank(x):
    return torch.sigmoid(4 * (x[..., None] - x[..., None, :])).sum(-1) + 0.5


def ranks(x):
    return stats.rankdata(x, axis=-1)


def median(x):
    return ndimage.median_filter(x, 3, mode="nearest")


def box(x):
    return F.avg_pool2d(F.pad(x[None], (1, 1, 1, 1), "replicate"), 3, 1)[0]


def softmax(x):
    return special.softmax(x, axis=-1)


def softmax_back(g, x):
    return softmax(x) * (g - (g * softmax(x)).sum(-1, keepdims=True))


def erf_back(g, x):
    return g * 2 / np.sqrt(np.pi) * np.exp(-x * x)


def cumsum(x):
    return np.cumsum(x)


def stats_pair(x):
    return np.tanh(x), 0.1 * x.mean(-1)  # a main output and a minor one


def stats_soft(k):
    return lambda x: (x.tanh(), k * 0.1 * x.mean(-1))


def one_off(n, i, k):
    return torch.ones(n).index_fill(0, torch.tensor([i]), k)


def assign(cost):
    out = np.zeros_like(cost)
    out[optimize.linear_sum_assignment(cost)] = 1
    return out


def solve(transpose=True, k=1.0):
    def back(g, a, b, *, output):
        u = np.linalg.solve(a.T if transpose else a, g)
        return -np.outer(u, output), k * u

    return lambda: (
        grad_from(vjp(back), numpy=True)(lambda a, b: np.linalg.solve(a, b)),
        torch.randn(6, 6, dtype=f64) + 6 * torch.eye(6),
        torch.randn(6, dtype=f64),
    )


def oscillator(p):  # a damped oscillator, solved tightly
    return integrate.odeint(
        lambda y, t: [y[1], -p[0] * y[0] - p[1] * y[1]],
        [1.0, 0.0],
        np.linspace(0, 4, 9),
        rtol=1e-10,
        atol=1e-10,
    )[1:, 0]


def loose_ode(p, rtol=1e-2):  # predator and prey, solved loosely, and reported in single precision
    def rhs(t, y):
        return [p[0] * y[0] - p[1] * y[0] * y[1], y[0] * y[1] - p[2] * y[1]]

    out = integrate.solve_ivp(rhs, (0, 6), [2.0, 1.0], t_eval=np.arange(1, 7), rtol=rtol)
    return out.y.astype(np.float32).astype(np.float64)


def fd(fn, p, step=None):
    rule = estimators.finite_difference(step)
    return lambda: (grad_from(rule, numpy=True)(fn), torch.tensor(p, dtype=f64))


BN, LN, NP, NP64 = nn.BatchNorm1d, nn.LayerNorm, {"numpy": True}, {"numpy": True, "dtype": f64}
GOOD = {
    "binary_2x64": mlp(2, 64, binary_w, ops.sign),
    "binary_4x128_bn": mlp(4, 128, binary_w, ops.sign, BN),
    "binary_6x256_bn_tanh": mlp(6, 256, binary_w, sign_tanh, BN),
    "binary_3x128_ln_bireal": mlp(3, 128, binary_w, grad_from(bireal)(sign), LN),
    "binary_3x64_bn_loss": mlp(3, 64, sign_ste, ops.sign, BN, loss=True),
    "binary_activations_5x128": mlp(5, 128, same, sign_tanh, LN),
    "ternary_weights_3x256": mlp(3, 256, ternary_w),
    "ternary_both_4x128_ln": mlp(4, 128, ternary_w, ternary_a, LN),
    "bitnet_6x128": mlp(6, 128, ternary_w, lambda x: int8_a(F.gelu(x)), LN),
    "int4_4x128": mlp(4, 128, int4_w, lambda x: absmax(x.relu(), 15, rnd=ops.round)),
    "int4_groups_3x256_loss": mlp(3, 256, lambda w: int4_w(w, group=32), F.gelu, LN, loss=True),
    "dorefa_5x64_bn": mlp(5, 64, int4_w, dorefa, BN),
    "lsq_3x128": mlp(3, 128, P(LSQ, 0.03), P(LSQ, 0.25, 0, 15), LN),
    "conv_binary": conv(binary_w, ops.sign),
    "conv_int4": conv(grad_from(identity)(tensor_int4), dorefa),
    "attention_ternary": lambda: (Attention(ternary_w), torch.randn(2, 12, 64)),
    "attention_int4_top4": lambda: (
        Attention(int4_w, lambda s: ops.topk_mask(s, 4) * s.softmax(-1)),
        torch.randn(2, 12, 64),
    ),
    "ternary_768x768": on(identity, ternary, 768, 768, scale=0.02),
    "ternary_live_scale": plain(lambda w: ternary(w, ops.round), 64, 64),
    "absmax_per_tensor": on(identity, tensor_int4, 128, 128),
    "absmax_per_group": plain(lambda w: absmax(w, group=32, rnd=ops.round), 64, 128),
    "mean_abs_binary": on(identity, lambda w: w.sign() * w.abs().mean(), 128, 128, scale=0.05),
    "learned_step": lambda: (LSQ(0.2), torch.randn(64, 64)),
    "learned_step_per_channel": lambda: (
        lambda w, s: ops.fake_quantize(w, s, qmin=-8, qmax=7, axis=0),
        torch.randn(16, 64),
        0.2 + 0.1 * torch.rand(16),
    ),
    "snn_atan_10": snn(surrogates.atan(), steps=10),
    "snn_fast_sigmoid_20": snn(surrogates.fast_sigmoid(), steps=20),
    "snn_triangle_3_layers": snn(surrogates.triangle(), steps=15, depth=3, hard=True),
    "snn_recurrent": snn(surrogates.sigmoid(), steps=16, depth=1, recurrent=True),
    "threshold_3_centred": on(lambda v: torch.sigmoid(8 * (v - 3)), lambda v: v > 3, 256, scale=3),
    "moe_top2": lambda: (MoE(top2), randn32()),
    "moe_top2_gated": lambda: (MoE(top2_gates), randn32()),
    "moe_argmax": lambda: (MoE(ops.argmax_onehot), randn32()),
    "argmax_softmax": on(lambda x: x.softmax(-1), onehot, 16, 16),
    "vq_straight_through": lambda: (VQ(), randn32()),
    "vq_rotation": lambda: (VQ(rotation=True), randn32()),
    "soft_sort": plain(ops.sort, 4, 12),
    "scipy_erf_tanh": on(torch.tanh, special.erf, 64),
    "scipy_rankdata": on(soft_rank, ranks, 4, 16, **NP),
    "scipy_median_filter": on(box, median, 16, 16, **NP),
    "numpy_float16": on(identity, lambda x: x.astype(np.float16).astype(x.dtype), 128, **NP),
    "numpy_two_outputs": on(stats_soft(1), stats_pair, 8, 16, **NP),
    "vjp_erf_float32": on(vjp(erf_back), special.erf, 200),
    "vjp_softmax_rows": on(vjp(softmax_back), softmax, 8, 10, batching="rows", **NP64),
    "vjp_cumsum": on(vjp(lambda g, x: np.cumsum(g[::-1])[::-1].copy()), cumsum, 40, **NP64),
    "vjp_solve": solve(),
    "fd_ode": fd(oscillator, [4.0, 0.3]),
    "fd_loose_ode_wide_step": fd(lambda p: loose_ode(p, 1e-3), [1.5, 1.0, 3.0], 0.05),
    "interpolate_table": on(
        estimators.interpolate(), lambda x: np.sin(np.round(x) / 3), 8, scale=3, **NP
    ),
    "smoothed_staircase": on(estimators.smoothed(0.5, 64), lambda x: np.floor(2 * x), 6, **NP),
    "combinatorial_assignment": on(estimators.combinatorial(), assign, 6, 6, **NP),
}

BROKEN = {
    # The wrong sign
    "flipped_sign": on(lambda x: -x.tanh(), sign, 64),
    "flipped_ternary_256": on(lambda w: -w, ternary, 256, 256, scale=0.02),
    "flipped_all_weights": mlp(3, 128, flipped_ternary),
    "flipped_one_weight_of_6": mlp(6, 128, ternary_w, F.gelu, LN, w_at={3: flipped_ternary}),
    "flipped_one_binary_weight": mlp(
        4, 128, binary_w, ops.sign, BN, w_at={1: lambda w: binary_w(scaled(w, -1))}
    ),
    "flipped_one_activation": mlp(
        5, 128, binary_w, sign_tanh, BN, a_at={1: grad_from(lambda x: -x.tanh())(sign)}
    ),
    "flipped_one_weight_loss": mlp(3, 64, int4_w, w_at={1: flipped_ternary}, loss=True),
    "flipped_conv_weight": conv(ternary_w, torch.relu, flipped_ternary),
    "flipped_attention_values": lambda: (
        Attention(ternary_w, wv=flipped_ternary),
        torch.randn(2, 12, 64),
    ),
    "flipped_one_channel": on(lambda x: x.tanh() * one_off(8, 5, -1), sign, 32, 8),
    "flipped_minor_output": on(stats_soft(-1), stats_pair, 8, 16, **NP),
    "flipped_learned_step": lambda: (LSQ(0.1, k=-1), torch.randn(64, 64)),
    "flipped_spikes": snn(lambda v: torch.sigmoid(-4 * v), depth=1),
    "flipped_router": lambda: (MoE(grad_from(lambda x: (-x).softmax(-1))(onehot)), randn32()),
    "flipped_vq_encoder": lambda: (VQ(k=-1), randn32()),
    "descending_rank": on(lambda x: soft_rank(-x), ranks, 4, 16, **NP),
    # A surrogate away from its step
    "step_at_3_sigmoid_at_0": on(surrogates.sigmoid(8.0), lambda v: v > 3, 256, scale=3),
    "step_at_1_triangle_at_0": on(surrogates.triangle(4.0), lambda v: v > 1, 256),
    "snn_step_at_3": snn(surrogates.triangle(2.0), lambda v: v > 3, depth=1, shift=0.0),
    # Another element's gradient
    "softmax_wrong_axis": on(lambda x: x.softmax(0), onehot, 16, 16),
    "transposed": on(lambda w: w.T, ternary, 64, 64),
    "shifted": on(lambda x: x.roll(1, -1), torch.round, 8, 32, scale=3),
    "transposed_in_one_layer": mlp(4, 64, ternary_w, w_at={2: grad_from(lambda w: w.T)(ternary)}),
    # Dead, missing or NaN
    "dead_round": on(lambda x: x.round(), torch.round, 64, scale=3),
    "dead_clip": on(lambda x: x.clamp(-1, 1), lambda x: (x / 20).round() * 20, 16, scale=1e3),
    "nan_sqrt": on(lambda x: x.sqrt(), sign, 64),
    "nan_behind_where": on(lambda x: torch.where(x > 0, x.sqrt(), x), sign, 64),
    "one_weight_detached": mlp(4, 128, ternary_w, w_at={2: lambda w: ternary_w(w).detach()}),
    "one_plain_sign_weight": mlp(4, 128, binary_w, ops.sign, BN, w_at={1: torch.sign}),
    "one_plain_sign_activation": mlp(4, 64, binary_w, ops.sign, BN, a_at={1: torch.sign}),
    # Written gradients
    "vjp_twice": on(vjp(lambda g, x: 2 * erf_back(g, x)), special.erf, 64),
    "vjp_two_percent": on(vjp(lambda g, x: 1.02 * erf_back(g, x)), special.erf, 64, dtype=f64),
    "vjp_last_element": on(
        vjp(lambda g, x: np.append((g * np.cos(x))[:-1], 0.0)), np.sin, 200, scale=0.5, dtype=f64
    ),
    "vjp_tail": on(vjp(lambda g, x: g * np.where(x > 1.5, 1.0, np.exp(x))), np.exp, 200, dtype=f64),
    "vjp_softmax_diagonal": on(
        vjp(lambda g, x: g * softmax(x) * (1 - softmax(x))), softmax, 8, 10, **NP64
    ),
    "vjp_cumsum_unreversed": on(vjp(lambda g, x: np.cumsum(g)), cumsum, 40, **NP64),
    "vjp_solve_untransposed": solve(transpose=False),
    "vjp_solve_half_for_b": solve(k=0.5),
    # Hopeless steps, and false batching
    "fd_loose_ode_tiny_step": fd(loose_ode, [1.5, 1.0, 3.0], 1e-12),
    "fd_loose_ode_step_in_noise": fd(loose_ode, [1.5, 1.0, 3.0], 1e-3),
    "fd_ode_huge_step": fd(oscillator, [4.0, 0.3], 5.0),
    "false_elementwise": on(vjp(softmax_back), softmax, 8, 10, batching="elementwise", **NP64),
    "false_rows": on(
        vjp(lambda g, x: g - g.mean(0)), lambda x: x - x.mean(0), 6, 4, batching="rows", **NP64
    ),
}
