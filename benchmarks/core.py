"""grad_from against every other way to swap a gradient."""

import compileall
import itertools
import math
import statistics
import subprocess
import sys
from pathlib import Path

import natural
import numpy as np
import torch
import torch.nn.functional as F
from rivals import detach_trick, function_of, general, on_paper, recomputing
from timing import memory, optional, race, race_functions, ratio, stepper, table
from torch import nn

import gradswap
from gradswap import GradFrom, grad_from, identity
from gradswap._derive.fuse import FUSE_FROM, FUSE_WORK

SIZES = {64: (8, 8), 65_536: (256, 256), 4_000_000: (2000, 2000)}
CHART = {}


def step(x):
    return (x > 0).to(x.dtype)


def arctangent(x):
    return torch.atan(math.pi * x) / math.pi + 0.5


def arctangent_slope(g, x):
    return g / (1 + (math.pi * x) ** 2)


def sigmoid_with(k):
    def slope(g, x):
        s = torch.sigmoid(k * x)
        return g * k * s * (1 - s)

    return step, lambda x: torch.sigmoid(k * x), slope


def onehot(x):
    return torch.zeros_like(x).scatter_(-1, x.argmax(-1, keepdim=True), 1.0)


def nearest(image, grid):
    return F.grid_sample(image, grid, mode="nearest", align_corners=False)


def bilinear(image, grid):
    return F.grid_sample(image, grid, align_corners=False)


def randoms(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


# name -> exact, approximation, derivative on paper
POINTWISE = {
    "arctangent": (step, arctangent, arctangent_slope),
    "sigmoid(k x), a closure": sigmoid_with(4.0),
    "fast sigmoid": (
        step,
        lambda x: x / (1 + 25 * x.abs()),
        lambda g, x: g / (1 + 25 * x.abs()) ** 2,
    ),
    "tanh": (torch.sign, torch.tanh, lambda g, x: g * (1 - x.tanh() ** 2)),
}
# name -> exact, approximation, inputs for a shape
OTHERS = {
    "softmax": (onehot, lambda x: torch.softmax(x / 0.5, -1), randoms),
    "matmul": (
        lambda x, w: x @ w.sign(),
        lambda x, w: x @ w.tanh(),
        lambda shape: randoms(shape, (shape[1], min(shape[1], 256))),
    ),
    "grid_sample": (
        nearest,
        bilinear,
        lambda shape: [
            torch.randn(1, 1, *shape),
            (torch.rand(1, *shape, 2) * 2 - 1).requires_grad_(),
        ],
    ),
    "three inputs": (
        lambda x, w, b: step(x * w + b),
        lambda x, w, b: torch.sigmoid(x * w + b),
        lambda shape: randoms(shape, shape[1:], shape[1:]),
    ),
}


def approximations():
    rows = []
    for (name, (exact, soft, extra)), (size, shape) in itertools.product(
        (POINTWISE | OTHERS).items(), SIZES.items()
    ):
        inputs = randoms(shape) if name in POINTWISE else extra(shape)
        rivals = general(exact, soft, len(inputs))
        ways = rivals | {
            "gradswap": grad_from(soft, fuse=False)(exact),
            "recorded": grad_from(soft, defer=False)(exact),
        }
        if name in POINTWISE:
            ways["paper"] = on_paper(exact, extra)
        times = race_functions(ways, inputs)
        ours, best = times["gradswap"], min(times[each] for each in rivals)
        paper = times.get("paper")
        rows.append(
            [
                name,
                size,
                ours,
                *[
                    times.get(each)
                    for each in ("detach trick", "recomputing", "custom_op", "softtorch")
                ],
                paper,
                ratio(best, ours),
                paper and ratio(paper, ours),
                ratio(times["detach trick"], times["recorded"]),
            ]
        )
    header = (
        "Approximation,Elements,gradswap,Detach trick,Recomputing,custom_op,softtorch,Paper,"
        "vs best general,vs paper,Recorded vs detach trick"
    )
    table("Approximations (µs)", header.split(","), rows)


class Reading(nn.Module):
    """The same approximations, with their constants on `self`."""

    alpha, k, slope, gain = 2.0, 4.0, 25, 1.0

    def arctangent(self, x):
        return torch.atan(math.pi / 2 * self.alpha * x) / math.pi + 0.5

    def sigmoid(self, x):
        return torch.sigmoid(self.k * x)

    def fast_sigmoid(self, x):
        return x / (1 + self.slope * x.abs())

    def tanh(self, x):
        return torch.tanh(x) if self.training else x

    def erf(self, x):
        return torch.erf(self.k * x) / 2


def steady(function, inputs):
    """Run it until its backward has done the work after which it fuses itself."""
    run = stepper(function, inputs, torch.randn_like(function(*inputs)))
    for _ in range(FUSE_WORK // 2 // inputs[0].numel() + 20):
        run()
    return function


def pointwise():
    cases = POINTWISE | {"erf": (step, lambda x: torch.erf(4.0 * x) / 2, None)}
    module, rows, gains = Reading(), [], []
    methods = module.arctangent, module.sigmoid, module.fast_sigmoid, module.tanh, module.erf
    for (name, (exact, soft, paper)), method in zip(cases.items(), methods, strict=True):
        for shape in ((512, 512), (1000, 1000), (2000, 2000)):
            inputs, rivals = randoms(shape), general(exact, soft)
            ours = {"bare": grad_from(soft)(exact), "self": grad_from(method)(exact)}
            ways = rivals | {way: steady(each, inputs) for way, each in ours.items()}
            times = race_functions(
                ways | ({"paper": on_paper(exact, paper)} if paper else {}), inputs, rounds=31
            )
            best, bare = min(times[each] for each in rivals), times["bare"]
            gains.append(best / bare)
            versus = [
                ratio(best, bare),
                paper and ratio(times["paper"], bare),
                ratio(bare, times["self"]),
            ]
            rows.append([name, math.prod(shape), bare, *versus])
    header = "Approximation,Elements,gradswap (µs),vs best general,vs paper,Reading self vs bare"
    table("Pointwise approximations in steady state", header.split(","), rows)
    print(f"\nGeometric mean {statistics.geometric_mean(gains):.2f}x, least {min(gains):.2f}x.")


def deferred():
    cases, x = natural.approximations(), torch.randn(6, 8)
    routes = {
        name: gradswap.check(grad_from(each)(torch.sign), x).routes[-1]
        for name, each in cases.items()
    }
    rows = [
        [name, route.partition("recorded: ")[2]]
        for name, route in routes.items()
        if "recorded" in route
    ]
    table(
        f"{len(cases) - len(rows)} of {len(cases)} are deferred; the rest",
        ["Approximation", "Why"],
        rows,
    )


def fused():
    snntorch, jelly, jax = map(
        optional, ("snntorch.surrogate", "spikingjelly.activation_based.surrogate", "jax")
    )
    ways = {
        "gradswap, fuse=True": grad_from(arctangent, fuse=True)(step),
        "gradswap, before it fuses": grad_from(arctangent, fuse=False)(step),
        "derivative on paper": on_paper(step, arctangent_slope),
        **general(step, arctangent),
    }
    if snntorch:
        ways["snnTorch"] = snntorch.atan(2.0)
    if jelly:
        ways["SpikingJelly"] = jelly.ATan(2.0)
    (x,) = randoms(SIZES[4_000_000])
    race_functions(ways, [x], rounds=1, warm=0)
    upstream = torch.randn_like(x)
    steps = {name: stepper(way, [x], upstream) for name, way in ways.items()}
    if jax and x.is_cpu:
        spike = jax.custom_jvp(lambda x: (x > 0).astype(x.dtype))
        spike.defjvp(
            lambda xs, ts: (
                spike(*xs),
                jax.jvp(lambda x: jax.numpy.arctan(math.pi * x) / math.pi, xs, ts)[1],
            )
        )
        forward, backward = jax.jit(spike), jax.jit(lambda x, g: jax.vjp(spike, x)[1](g))
        arrays = [jax.numpy.asarray(each.detach().numpy()) for each in (x, upstream)]
        np.testing.assert_allclose(backward(*arrays)[0], steps["detach trick"]()[1][0], atol=1e-5)
        steps["JAX jit"] = lambda: jax.block_until_ready((forward(arrays[0]), backward(*arrays)))
    CHART.update(times := race(steps, rounds=31))
    rows = [[name, time, ratio(time, times["gradswap, fuse=True"])] for name, time in times.items()]
    table(
        "A spike with an arctangent gradient, 4,000,000 elements",
        ["Way", "µs", "Fused gains"],
        rows,
    )


def straight_through():
    ways = {
        "ours": grad_from(identity)(torch.round),
        "bare": function_of(torch.round, lambda ctx, g: g, saves=False),
    }
    times = {
        size: race_functions(ways, randoms(shape), seconds=1, rounds=31)
        for size, shape in SIZES.items()
    }
    rows = [
        [size, each["ours"], each["bare"], ratio(each["bare"], each["ours"])]
        for size, each in times.items()
    ]
    table("identity (µs)", ["Elements", "gradswap", "Bare Function", "Ratio"], rows)


def interfaces():
    class Layer(nn.Module):
        slope = 1.0

        @grad_from(arctangent)
        def method(self, x):
            return step(x)

        @grad_from(lambda self, x: arctangent(x * self.slope))
        def stateful(self, x):
            return step(x)

    layer, plain = Layer(), grad_from(arctangent)(step)
    keyword = grad_from(lambda x, k: arctangent(x * k))(lambda x, k=1.0: step(x))
    nested = grad_from(lambda d: arctangent(d["x"][0]))(lambda d: step(d["x"][0]))
    stack = grad_from(identity, wrt="b")(grad_from(arctangent, wrt="x")(lambda x, b: step(x) + b))
    trick, scaled = (
        detach_trick(step, arctangent),
        detach_trick(step, lambda x: arctangent(x * 1.0)),
    )
    arrays = detach_trick(
        lambda x: torch.from_numpy(np.sign(x.numpy(force=True))).to(x.device), arctangent
    )
    pairs = {
        "function": (plain, trick),
        "method": (layer.method, trick),
        "method that reads self": (layer.stateful, scaled),
        "the same, on an activation": (lambda x: layer.stateful(x * 2), lambda x: scaled(x * 2)),
        "GradFrom": (GradFrom(step, arctangent), trick),
        "keywords": (lambda x: keyword(x=x, k=1.0), scaled),
        "nested argument": (lambda x: nested({"x": [x]}), trick),
        "stack of two": (lambda x: stack(x, x), lambda x: trick(x) + x),
        "NumPy": (grad_from(arctangent)(np.sign), arrays),
        "compiled": (
            torch.compile(lambda x: plain(x), dynamic=False),
            torch.compile(lambda x: trick(x), dynamic=False),
        ),
    }
    rows = []
    for name, (ours, theirs) in pairs.items():
        times = [
            race_functions({"ours": ours, "theirs": theirs}, randoms(shape))
            for shape in SIZES.values()
        ]
        rows.append(
            [
                name,
                *[f"{each['ours']:,.0f} ({ratio(each['theirs'], each['ours'])})" for each in times],
            ]
        )
    table("Interfaces: µs, and the gain over the detach trick", ["Interface", *SIZES], rows)


def overheads():
    x, f = torch.randn(64), grad_from(arctangent)(step)
    with torch.no_grad():
        times = race({"ours": lambda: f(x), "bare": lambda: step(x)})
    rows = [["Under no_grad, over the undecorated call", f"{times['ours'] - times['bare']:.1f} µs"]]

    def crop(image, grid):
        return image[..., 16:144, 16:144].clone()

    image, grid = torch.randn(8, 3, 256, 256), torch.rand(8, 128, 128, 2, requires_grad=True)
    ways = {"ours": grad_from(bilinear)(crop), "theirs": detach_trick(crop, bilinear)}
    times = race({name: lambda way=way: way(image, grid) for name, way in ways.items()})
    rows.append(
        [
            "Crop with grid_sample's gradient, forward, vs the detach trick",
            ratio(times["theirs"], times["ours"]),
        ]
    )

    k = 1.0
    soft = lambda x: torch.sigmoid(k * x)  # noqa: E731
    ways = {"ours": grad_from(soft)(step), "theirs": recomputing(step, soft)}
    for size in (64, 65_536):
        data = torch.randn(size + 200_000)
        for what in ("constant", "shape"):

            def drifting(way, what=what, size=size, data=data):
                turns = itertools.count()

                def run():
                    nonlocal k
                    turn = next(turns)
                    k = 1 + turn * 1e-6 if what == "constant" else 1.0
                    # A stride of its own makes each call new, at the same amount of work.
                    x = (
                        data.as_strided((1, size + turn % 8), (turn, 1))
                        if what == "shape"
                        else data[:size]
                    )
                    x = x.detach().requires_grad_()
                    torch.autograd.grad(way(x), x, x.detach())

                return run

            times = race({name: drifting(way) for name, way in ways.items()}, seconds=1)
            rows.append(
                [
                    f"A new {what} on every call, {size:,} elements, vs the recomputing Function",
                    ratio(times["theirs"], times["ours"]),
                ]
            )

    program = "import time, torch; t = time.time(); import gradswap; print(time.time() - t)"
    compileall.compile_dir(Path(gradswap.__file__).parent, quiet=1)  # as an installer does
    seconds = statistics.median(
        float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5)
    )
    table(
        "Overheads",
        ["Case", "Result"],
        [*rows, ["import gradswap, after torch and NumPy", f"{seconds * 1e3:.0f} ms"]],
    )


def memories():
    def deep(x):
        return torch.sigmoid(torch.tanh(x * 3).sin() * x.cos())

    rows = []
    for name, soft in (("arctangent", arctangent), ("six steps", deep)):
        ways = {
            "gradswap": grad_from(soft)(step),
            "detach trick": detach_trick(step, soft),
            "recomputing": recomputing(step, soft),
        }
        rows += [
            [name, way, *memory(function, randoms(SIZES[4_000_000]))]
            for way, function in ways.items()
        ]
    table(
        "Memory for a 16 MB input (MB)",
        ["Approximation", "Way", "Saved beyond the input", "Peak"],
        rows,
    )


def training():
    def quantized(swap):
        weights, activations = swap(torch.sign, torch.tanh), swap(step, arctangent)
        layers = [nn.Linear(a, b) for a, b in itertools.pairwise((784, 512, 512, 10))]

        def model(x):
            for layer in layers:
                x = F.linear(activations(x), weights(layer.weight), layer.bias) / 20
            return x

        return model, layers, torch.randn(128, 784)

    def trainer(build, swap):
        torch.manual_seed(0)
        model, layers, x = build(swap)
        optimizer, labels = (
            torch.optim.SGD(nn.ModuleList(layers).parameters(), 1e-3),
            torch.arange(len(x)) % 10,
        )

        def run():
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), labels)).backward()
            optimizer.step()
            return loss

        return run

    slopes = {arctangent: arctangent_slope, torch.tanh: POINTWISE["tanh"][2]}
    swaps = {
        "gradswap": lambda exact, soft: grad_from(soft)(exact),
        "Detach trick": detach_trick,
        "Recomputing": recomputing,
        "Paper": lambda exact, soft: on_paper(exact, slopes[soft]),
    }
    rows = []
    for name, build in (("Binary MLP, 784-512-512-10, batch 128", quantized),):
        runs = {way: trainer(build, swap) for way, swap in swaps.items()}
        losses = [run() for run in runs.values()]
        torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-2, atol=0)
        rows.append([name, *race(runs, seconds=1).values()])
    table("Whole training steps (µs)", ["Model", *swaps], rows)


def spiking():
    snntorch, jelly = map(
        optional, ("snntorch.surrogate", "spikingjelly.activation_based.surrogate")
    )

    class Network(nn.Module):
        def __init__(self, spike, width):
            super().__init__()
            torch.manual_seed(0)
            self.first, self.last = nn.Linear(64, width), nn.Linear(width, 10)
            self.alpha, self.spike = 2.0, spike(self)

        def soft(self, x):
            return torch.atan(math.pi / 2 * self.alpha * x) / math.pi + 0.5

        def forward(self, x):
            current, voltage, total = self.first(x), 0, 0
            for _ in range(100):
                voltage = 0.9 * voltage + current
                fired = self.spike(voltage - 1)
                voltage, total = voltage - fired, total + fired
            return self.last(total / 100)

    def trainer(spike, batch, width):
        model = Network(spike, width)
        optimizer, x = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(batch, 64)

        labels = torch.arange(batch) % 10

        def run():
            model.alpha += 1e-4
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), labels)).backward()
            optimizer.step()
            return loss

        return run

    spikes = {
        "gradswap": lambda net: grad_from(net.soft)(step),
        "Detach trick": lambda net: detach_trick(step, net.soft),
    }
    if snntorch:
        spikes["snnTorch"] = lambda net: lambda x: snntorch.ATan.apply(x, net.alpha)
    if jelly:
        spikes["SpikingJelly"] = lambda net: lambda x: jelly.ATan.spiking_function(x, net.alpha)
    rows = []
    for batch, width in ((64, 256), (128, 512), (256, 1024)):
        runs = {name: trainer(spike, batch, width) for name, spike in spikes.items()}
        losses = [run() for run in runs.values()]
        torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-2, atol=0)
        for _ in range(FUSE_WORK // 400 // (batch * width) if batch * width >= FUSE_FROM else 0):
            runs["gradswap"]()
        ours, *others = race(runs, seconds=2, rounds=21).values()
        rows.append([f"{batch} x {width}", ours / 1e3, *[ratio(each, ours) for each in others]])
    header = ["Batch x neurons", "gradswap (ms)", *[f"vs {name}" for name in list(spikes)[1:]]]
    table("A training step of a 100-step spiking network, with `self.alpha` annealed", header, rows)


SECTIONS = [
    deferred,
    pointwise,
    spiking,
    approximations,
    fused,
    straight_through,
    interfaces,
    overheads,
    memories,
    training,
]
