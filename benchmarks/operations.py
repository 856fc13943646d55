"""Each ready-made operation beside its specialist, forward plus backward."""

import itertools
import statistics
import time
from functools import partial

import torch
from timing import optional, race_functions, ratio, table
from torch import nn

from gradswap import check, grad_from, identity, ops, surrogates


def spikes():
    snntorch, jelly = map(
        optional, ("snntorch.surrogate", "spikingjelly.activation_based.surrogate")
    )
    fused = lambda surrogate: grad_from(surrogate, fuse=True)(ops.heaviside)  # noqa: E731
    if jelly:
        yield "heaviside", "SpikingJelly", ops.heaviside, jelly.ATan(2.0), True
        yield "heaviside, fused", "SpikingJelly", fused(surrogates.atan()), jelly.ATan(2.0), True
        yield (
            "sigmoid spike, fused",
            "SpikingJelly",
            fused(surrogates.sigmoid()),
            jelly.Sigmoid(4.0),
            True,
        )
        yield (
            "triangle spike, fused",
            "SpikingJelly",
            fused(surrogates.triangle()),
            jelly.PiecewiseQuadratic(1.0),
            True,
        )
    if snntorch:
        yield (
            "fast sigmoid spike, fused",
            "snnTorch",
            fused(surrogates.fast_sigmoid()),
            snntorch.fast_sigmoid(25),
            True,
        )


def quantizers():
    scale, scales = (
        torch.tensor([0.1], requires_grad=True),
        torch.full((64,), 0.1, requires_grad=True),
    )
    zero, zeros = torch.zeros(1), torch.zeros(64)
    quantize = partial(ops.fake_quantize, qmin=-8, qmax=7)
    yield (
        "fake_quantize",
        "torch",
        partial(quantize, scale=0.1),
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7),
        False,
    )
    yield (
        "fake_quantize, learned",
        "torch",
        quantize,
        lambda x, scale: torch._fake_quantize_learnable_per_tensor_affine(
            x, scale, zero, -8, 7, 1.0
        ),
        False,
        scale,
    )
    yield (
        "fake_quantize, learned per channel",
        "torch",
        partial(quantize, axis=1),
        lambda x, scales: torch._fake_quantize_learnable_per_channel_affine(
            x, scales, zeros, 1, -8, 7, 1.0
        ),
        False,
        scales,
    )
    if library := optional("vector_quantize_pytorch"):
        for rotation in (False, True):
            theirs = library.VectorQuantize(64, 128, rotation_trick=rotation, commitment_weight=0)
            yield (
                f"vector_quantize{', rotation' * rotation}",
                "vector-quantize-pytorch",
                lambda x, theirs=theirs, rotation=rotation: ops.vector_quantize(
                    x, theirs.codebook, rotation=rotation
                )[0],
                lambda x, theirs=theirs: theirs(x[None], freeze_codebook=True)[0][0],
                False,
            )


def soft_operations():
    if softtorch := optional("softtorch"):
        yield "round", "softtorch", ops.round, softtorch.round_st, False
        yield "sign", "softtorch", ops.sign, softtorch.sign_st, False
        yield (
            "argmax_onehot",
            "softtorch",
            ops.argmax_onehot,
            partial(softtorch.argmax_st, dim=-1),
            False,
        )
        yield (
            "topk_mask",
            "softtorch",
            partial(ops.topk_mask, k=4),
            lambda x: softtorch.topk_st(x, 4, dim=-1, method="softsort")[1].sum(-2),
            False,
        )
        yield (
            "sort",
            "softtorch",
            ops.sort,
            lambda x: softtorch.sort_st(x, method="softsort").values,
            False,
        )
        yield (
            "rank",
            "softtorch",
            ops.rank,
            partial(softtorch.rank_st, dim=-1, descending=False, method="softsort"),
            False,
        )


def operations():
    rows, gains = [], []
    for name, specialist, ours, theirs, same_gradient, *extra in (
        *spikes(),
        *quantizers(),
        *soft_operations(),
    ):
        large = (
            2048 if name in ("argmax_onehot", "topk_mask", "sort", "rank", "round") else 62_500
        )  # softtorch needs far more memory
        row = [name, specialist, large * 64]
        for count in (4, large):
            inputs = [torch.randn(count, 64, requires_grad=True), *extra]
            # Near a tie, two ways to compute a distance may pick different codes.
            assert (
                ~torch.isclose(ours(*inputs), theirs(*inputs), atol=1e-4)
            ).float().mean() < 1e-3, name
            times = race_functions(
                {"ours": ours, "theirs": theirs}, inputs, agree=same_gradient, rounds=9
            )
            row.append(ratio(times["theirs"], times["ours"]))
        gains.append(times["theirs"] / times["ours"])
        rows.append([*row, times["ours"]])
    table(
        "Operations",
        [
            "Operation",
            "Specialist",
            "Large size",
            "Gain at 256 elements",
            "Gain when large",
            "gradswap, large (µs)",
        ],
        rows,
    )
    print(
        f"\nWhen large: geometric mean {statistics.geometric_mean(gains):.2f}x, least {min(gains):.2f}x."
    )
    print(f"Without the largest gain: {statistics.geometric_mean(sorted(gains)[:-1]):.2f}x.")


def weights_and_draws():
    def int4(w):
        groups = w.unflatten(-1, (-1, 32))
        scale = groups.abs().amax(-1, keepdim=True) / 7
        return w + ((groups / scale).round().mul(scale).flatten(-2) - w).detach()

    def ternary(w):
        scale = w.abs().mean()
        return w + ((w / scale).round().clamp(-1, 1) * scale - w).detach()

    cases = [
        ("quantize", "the detach trick", partial(ops.quantize, group_size=32), int4),
        ("ternary", "the detach trick", ops.ternary, ternary),
        (
            "sample_onehot, gumbel",
            "torch",
            partial(ops.sample_onehot, estimator="gumbel"),
            partial(nn.functional.gumbel_softmax, hard=True),
        ),
    ]
    if reinmax := optional("reinmax"):
        cases.append(
            ("sample_onehot", "reinmax", ops.sample_onehot, lambda x: reinmax.reinmax(x, 1.0)[0])
        )
    rows = []
    for name, rival, ours, theirs in cases:
        ways = {"ours": ours, "theirs": theirs}
        times = [
            race_functions(
                ways, [torch.randn(count, 96, requires_grad=True)], agree=False, seconds=1
            )
            for count in (3, 700, 30_000)
        ]
        rows.append([name, rival, *[ratio(each["theirs"], each["ours"]) for each in times]])
    table(
        "Weights and draws: the gain, by elements",
        ["Operation", "Rival", 288, 67_200, 2_880_000],
        rows,
    )


def long_rows():
    if not (torchsort := optional("torchsort")):
        return
    rows = []
    for name, shape in itertools.product(
        ("rank", "sort"), ((256, 64), (8, 2000), (1, 100_000), (1, 1_000_000))
    ):
        ways = {"ours": getattr(ops, name), "theirs": getattr(torchsort, f"soft_{name}")}
        times = race_functions(
            ways, [torch.randn(shape, requires_grad=True)], agree=False, seconds=1
        )
        rows.append(
            [
                name,
                f"{shape[0]} rows of {shape[1]:,}",
                *times.values(),
                ratio(times["theirs"], times["ours"]),
            ]
        )
    table("Long rows (µs)", ["Operation", "Size", "gradswap", "torchsort", "Ratio"], rows)


def checking():
    class Ternary(nn.Linear):
        def forward(self, x):
            return ops.sign(nn.functional.linear(x, ternary(self.weight), self.bias))

    @grad_from(identity)
    def ternary(w):
        scale = w.abs().mean()
        return (w / scale).round().clamp(-1, 1) * scale

    rows = []
    for widths in ([768] * 6, [512, 1024, 768, 1280, 640, 10]):
        model = nn.Sequential(*itertools.starmap(Ternary, itertools.pairwise(widths)))
        start = time.perf_counter()
        assert check(model, torch.randn(32, widths[0])).ok
        size = sum(each.numel() for each in model.parameters())
        rows.append(["-".join(map(str, widths)), size, time.perf_counter() - start])
    table("`check` on a ternary network", ["Widths", "Parameters", "Seconds"], rows)


SECTIONS = [operations, weights_and_draws, long_rows, checking]
