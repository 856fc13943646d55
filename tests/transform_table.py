"""The rows and columns of the table in docs/transforms.md."""

import warnings

import numpy as np
import torch
import torch.autograd.forward_ad as forward_ad
from helpers import oracle, require_torchscript, uneven
from torch import func, nn
from torch.utils.checkpoint import checkpoint

from gradswap import GradFrom, Rule, estimators, grad_from, identity, jacobian, vjp


def soft(x):
    return torch.sin(2 * x) * x


def soft_vjp(g, x):
    return g * (torch.sin(2 * x) + 2 * x * torch.cos(2 * x))


def soft_vjp_numpy(g, x):
    return g * (np.sin(2 * x) + 2 * x * np.cos(2 * x))


def fix_numpy(x):
    return np.fix(x)  # Dynamo's imitation rounds instead


def fix_torch(x):
    return x.trunc()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return soft(x * self.gain)


class Host(nn.Module):
    """Calls `swapped` inside a larger function; with `reference`, the oracle instead."""

    reference = False

    def __init__(self, swapped=None, approximation=soft):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([2.0, -4.0, 1.0]))
        self.approximation = approximation
        if swapped is not None:
            self.swapped = swapped

    def expected(self, h):
        return oracle(h.trunc(), self.approximation(h))

    def forward(self, x):
        h = x * self.weight
        return (self.expected(h) if self.reference else self.swapped(h)) * x * 2


def method(exact, numpy):
    class Method(Host):
        @grad_from(lambda self, x: self.approximation(x), numpy=numpy)
        def swapped(self, x):
            return exact(x)

    return Method(approximation=Scaled())


def module(exact, numpy):
    approximation = Scaled()
    host = Host(GradFrom(exact, approximation, numpy=numpy))
    host.expected = lambda h: oracle(h.trunc(), host.swapped.rule(h))
    return host


def stacked(exact, numpy):
    @grad_from(identity, wrt="x")
    @grad_from(lambda pair, shift: soft(pair["y"]) * shift, wrt="pair", numpy=numpy)
    def g(x, pair, shift=1):
        return exact(x)

    return Host(lambda h: g(h, pair={"y": h / 2}, shift=3), lambda h: h + 3 * soft(h / 2))


def nested_outputs(exact, numpy):
    f = grad_from(lambda x: {"y": soft(x), "at": None}, numpy=numpy)(
        lambda x: {"y": exact(x), "at": x.argmax()}
    )
    return Host(lambda h: f(h)["y"])


def estimated(exact, numpy):
    # On a grid of whole numbers, trunc's interpolant is the identity.
    return Host(
        grad_from(estimators.interpolate(), numpy=numpy, batching="elementwise")(exact), lambda h: h
    )


class Secant(Rule):
    """A stranger's rule: the slope between points a unit apart, which is 1 for trunc away from 0."""

    def slope(self, call):
        x = call.arguments["x"]
        away = abs(x) / x
        return (call.exact(x=x + away) - call.output) * away

    def vjp(self, call, grad_output, wanted):
        return {"x": grad_output * self.slope(call)}


class SecantBothWays(Secant):
    def jvp(self, call, tangents):
        return tangents["x"] * self.slope(call)


def written(make_rule):
    return lambda exact, numpy: Host(
        grad_from(make_rule(np if numpy else torch), numpy=numpy)(exact)
    )


def own(rule):
    return lambda exact, numpy: Host(grad_from(rule(), numpy=numpy)(exact), lambda h: h)


def with_output(exact, numpy):
    f = grad_from(lambda x, *, output: soft(x) * output, numpy=numpy)(exact)
    return Host(f, lambda h: soft(h) * h.detach().trunc())


def soft_slope(x, xp):
    return xp.sin(2 * x) + 2 * x * xp.cos(2 * x)


def soft_jacobian(xp):
    return jacobian(lambda x: xp.diag(soft_slope(x, xp).reshape(-1)))


def soft_both_ways(xp):
    product = lambda seed, x: seed * soft_slope(x, xp)
    return vjp(product, jvp=product)


TORCH, NUMPY = (fix_torch, False), (fix_numpy, True)
APPROXIMATIONS = {
    "function": written(lambda xp: soft),
    "method": method,
    "module": module,
    "stacked": stacked,
    "nested": nested_outputs,
    "output": with_output,
}
VJP = {"vjp": written(lambda xp: vjp(soft_vjp if xp is torch else soft_vjp_numpy))}
BOTH_WAYS = {"vjp and jvp": written(soft_both_ways)}
OPAQUE = {"estimator": estimated, "own rule": own(Secant)}
OPAQUE_BOTH_WAYS = {"jacobian": written(soft_jacobian), "own rule with jvp": own(SecantBothWays)}
# (how to build each call pattern, the kind of exact function, its column, whether it has a `jvp`)
GROUPS = [
    (APPROXIMATIONS, TORCH, "approximation, torch", True),
    (APPROXIMATIONS, NUMPY, "approximation, NumPy", True),
    (VJP, TORCH, "vjp, torch", False),
    (BOTH_WAYS, TORCH, "vjp, torch", True),
    (OPAQUE, TORCH, "other rule, torch", False),
    (OPAQUE_BOTH_WAYS, TORCH, "other rule, torch", True),
    (VJP | OPAQUE, NUMPY, "any rule, NumPy", False),
    (BOTH_WAYS | OPAQUE_BOTH_WAYS, NUMPY, "any rule, NumPy", True),
]


def loss(model):
    return lambda x: (model(x) * uneven(x)).sum()


def backward(model, x, run=None):
    y = (model if run is None else run)(x := x.clone().requires_grad_())
    return y, torch.autograd.grad(y, [x, *model.parameters()], uneven(y))


def double_backward(model, x):
    y = model(x := x.clone().requires_grad_())
    (first,) = torch.autograd.grad(y, x, uneven(y), create_graph=True)
    return y, torch.autograd.grad(first.square().sum(), [x, *model.parameters()])


def batched_grads(model, x):
    y = model(x := x.clone().requires_grad_())
    return y, torch.autograd.grad(y, x, uneven(torch.stack([y, y])), is_grads_batched=True)


def retain_graph(model, x):
    y = model(x := x.clone().requires_grad_())
    return y, [torch.autograd.grad(y, x, k * uneven(y), retain_graph=True) for k in (1, 2)]


def dual(model, x):
    with torch.no_grad(), forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, uneven(x)))))


def func_vjp(model, x):
    y, pull = func.vjp(model, x)
    return y, pull(uneven(y))


def linearize(model, x):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Attempted to insert a get_attr")
        y, push = func.linearize(model.requires_grad_(False), x)
    return y, push(uneven(x))


def per_sample(model, x):
    parameters = {name: p.detach() for name, p in model.named_parameters()}
    one = lambda parameters, row: (func.functional_call(model, parameters, row) * uneven(row)).sum()
    return func.vmap(model)(x), func.vmap(func.grad(one), (None, 0))(parameters, x)


def ensemble(model, x):
    """Only the last parameter differs between the members, and the exact function may not read it."""
    name, last = list(model.named_parameters())[-1]
    members = torch.stack([last.detach(), last.detach() * 2]).requires_grad_()
    y = func.vmap(lambda member: func.functional_call(model, {name: member}, x))(members)
    return y, torch.autograd.grad(y, members, uneven(y))


def nested_vmap(model, x):
    return backward(
        model, x, lambda x: func.vmap(func.vmap(model, 1), 2)(torch.stack([x.T, -x.T], 2))
    )


def compiled(function, model, **options):
    options.setdefault("backend", "aot_eager")
    return function if model.reference else torch.compile(function, fullgraph=True, **options)


def dynamic(model, x):
    run = compiled(model, model, dynamic=True)
    results = [backward(model, x, run)]
    with torch.compiler.set_stance("fail_on_recompile"):
        results += [backward(model, x.repeat(n, 1), run) for n in (2, 5)]
    return torch.cat([y for y, _ in results]), [each for _, each in results]


def exported(model, x, strict):
    program = model if model.reference else torch.export.export(model, (x,), strict=strict).module()
    y = program(x := (x * -1.5).requires_grad_())
    return y, {
        name: g
        for (name, _), g in zip(
            [("x", x), *program.named_parameters()],
            torch.autograd.grad(y, [x, *program.parameters()], uneven(y)),
            strict=True,
        )
    }


def exported_for_inference(model, x):
    with torch.no_grad():
        if model.reference:
            return model(-x), ()
        program = torch.export.export(model, (x,))
        assert "sin" not in str(program.graph)
        return program.module()(-x), ()


def jit_trace(model, x):
    require_torchscript()
    return backward(model, -x, model if model.reference else torch.jit.trace(model, x))


def autocast(model, x, dtype):
    def run(x):
        with torch.autocast("cpu", dtype):
            return model(x @ torch.eye(3))

    return backward(model, x, run)


def offloaded(model, x):
    with torch.autograd.graph.save_on_cpu():
        return backward(model, x)


def checkpointed(model, x, reentrant):
    y = checkpoint(model, x := x.clone().requires_grad_(), use_reentrant=reentrant)
    model.zero_grad()
    y.backward(uneven(y))
    return y, [x.grad, *[p.grad for p in model.parameters()]]


def meta(model, x):
    y, grads = backward(model.to("meta"), x.to("meta"))
    return x, [torch.tensor(each.shape) for each in (y, *grads)]


# row -> ways to run it. Each returns the exact values, and the derivatives.
TRANSFORMS = {
    "`backward`, `retain_graph`": [backward, retain_graph],
    "double backward": [double_backward],
    "`is_grads_batched`": [batched_grads],
    "dual tensors, `jvp`, `jacfwd`, `linearize`": [
        dual,
        lambda m, x: func.jvp(m, (x,), (uneven(x),)),
        lambda m, x: (x, func.jacfwd(m)(x)),
        linearize,
    ],
    "`grad`, `vjp`, `jacrev`": [
        lambda m, x: (x, func.grad(loss(m))(x)),
        func_vjp,
        lambda m, x: (x, func.jacrev(m)(x)),
    ],
    "`jacrev` twice": [lambda m, x: (x, func.jacrev(func.jacrev(loss(m)))(x))],
    "`hessian`": [lambda m, x: (x, func.hessian(loss(m))(x))],
    "`jacfwd` twice": [lambda m, x: (x, func.jacfwd(func.jacfwd(loss(m)))(x))],
    "`vmap`, `functional_call`": [nested_vmap, per_sample, ensemble],
    "`compile`: Inductor, `aot_eager`, dynamic shapes": [
        lambda m, x: backward(m, x, compiled(m, m, backend="inductor")),
        lambda m, x: backward(m, x, compiled(m, m)),
        dynamic,
    ],
    "`compile` around `grad`, `vmap`": [
        lambda m, x: (x, compiled(func.vmap(func.grad(lambda r: m(r).sum())), m)(x))
    ],
    "`compile` around `jvp`": [
        lambda m, x: compiled(lambda x: func.jvp(m, (x,), (x.cos(),)), m)(x)
    ],
    "`export` with gradients": [
        lambda m, x: exported(m, x, False),
        lambda m, x: exported(m, x, True),
    ],
    "`export` under `no_grad`": [exported_for_inference],
    "`jit.trace`": [jit_trace],
    "autocast": [
        lambda m, x: autocast(m, x, torch.bfloat16),
        lambda m, x: autocast(m, x, torch.float16),
    ],
    "checkpointing, `save_on_cpu`": [
        lambda m, x: checkpointed(m, x, True),
        lambda m, x: checkpointed(m, x, False),
        offloaded,
    ],
    "meta device": [meta],
}
