"""Both routes against the oracle, and hot against cold, on generated cases."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from helpers import derived_count, gradients, oracle, same_bits
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from gradswap import grad_from, registry

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
PACKINGS = {
    "bare": (lambda t: t, lambda p: p),
    "list": (lambda t: [3, t], lambda p: p[1]),
    "tuple": (lambda t: (t, "a"), lambda p: p[0]),
    "nested": (lambda t: {"k": [(t, None)]}, lambda p: p["k"][0][0]),
}


def make(shape, dtype, layout):
    if layout == "expanded":
        return torch.randn(shape[-1:]).to(dtype).expand(shape)
    if layout == "sliced":
        return torch.randn(*shape, 2).to(dtype)[..., 1]
    tensor = torch.randn(shape[::-1] if layout == "transposed" else shape).to(dtype)
    return (
        tensor.permute(*reversed(range(len(shape)))) if layout == "transposed" and shape else tensor
    )


layouts = st.sampled_from(["contiguous", "transposed", "expanded", "sliced"])


@settings(max_examples=200)
@given(
    shape=st.lists(st.integers(0, 3), max_size=3),
    dtype=st.sampled_from([*DTYPES[:3], torch.complex64]),
    layout=layouts,
    packings=st.tuples(*[st.sampled_from(list(PACKINGS))] * 2),
    wrts=st.lists(st.sampled_from([None, "a", "b", 0, ("a", "b")]), min_size=1, max_size=3),
    defer=st.sampled_from([None, False]),
    keywords=st.booleans(),
    frozen=st.booleans(),
)
def test_routes_match_the_oracle(shape, dtype, layout, packings, wrts, defer, keywords, frozen):
    (pack_a, get_a), (pack_b, get_b) = (PACKINGS[name] for name in packings)
    a, b = make(shape, dtype, layout).requires_grad_(), make(shape, dtype, "contiguous")
    inputs = [a] if frozen else [a, b.requires_grad_()]

    def soft(k):
        return lambda a, b: torch.sin(k * get_a(a)) * get_b(b) ** 2

    exact = f = lambda a, b: get_a(a) * get_b(b) + 1
    for k, wrt in enumerate(wrts, 1):
        f = grad_from(soft(k), wrt=wrt, defer=defer)(f)
    y = f(b=pack_b(b), a=pack_a(a)) if keywords else f(pack_a(a), pack_b(b))

    value = wanted = exact(pack_a(a), pack_b(b)).detach()
    left = {"a", "b"}
    for k, wrt in [*reversed(list(enumerate(wrts, 1))), (0, None)]:
        owned = left & set({None: "ab", 0: "a"}.get(wrt, wrt))
        left -= owned
        part = (soft(k) if k else exact)(
            pack_a(a if "a" in owned else a.detach()), pack_b(b if "b" in owned else b.detach())
        )
        wanted = wanted + oracle(torch.zeros_like(value), part)

    same_bits(y, value)
    found, expected = (gradients(each, *inputs, create_graph=True) for each in (y, wanted))
    assert_close(found, expected)
    # Across two rules the oracle has constants; tests/core/test_silent_faults.py covers those terms.
    if dtype is not torch.bfloat16 and (frozen or wrts[-1] in (None, ("a", "b"))):
        assert_close(
            gradients(found[0] * y, *inputs),
            gradients(expected[0] * wanted, *inputs),
            rtol=1e-4,
            atol=1e-4,
        )


STEPS = [
    lambda x, y: x * 3.0,
    lambda x, y: x / 7,
    lambda x, y: -x,
    lambda x, y: 0.5 - x,
    lambda x, y: x * y,
    lambda x, y: x + y,
    lambda x, y: x * x,
    lambda x, y: x / (1 + y.abs()),
    lambda x, y: x.tanh(),
    lambda x, y: x.sigmoid(),
    lambda x, y: x.atan(),
    lambda x, y: x.sin() + x,
    lambda x, y: x.clamp(-0.5, 0.5) + x * 0.1,
    lambda x, y: torch.where(y > 0, x, x * 2),
    lambda x, y: F.gelu(x),
    lambda x, y: F.softplus(x),
    lambda x, y: x.softmax(-1),
    lambda x, y: x.T,
    lambda x, y: x.reshape(-1).flip(0).view(4, 4),
    lambda x, y: x @ y / 4,
    lambda x, y: x + (x @ y[0]) / 4,
    lambda x, y: x - x.mean(0),
    lambda x, y: x * x.sum() / 16,
    lambda x, y: x.cumsum(1) / 4,
    lambda x, y: torch.cat(x.chunk(2)[::-1]),
    lambda x, y: x + x[:1] * torch.tensor([1.0, 2.0, 0.5, 0.0], dtype=x.dtype),
    lambda x, y: x + x.max(1, keepdim=True).values,
    lambda x, y: x.sort().values,
    lambda x, y: F.normalize(x + 2),
    lambda x, y: (x.double() * 1.5).to(x.dtype),
    lambda x, y: x if y.sum() > 0 else x * 2,
    lambda x, y: x * float(y.detach().mean()),
    lambda x, y: x * torch.tensor([y.detach()[0, 0]]),
]


def compose(steps):
    first, *rest = steps
    following = compose(rest) if rest else None
    return (lambda x, y: following(first(x, y), y)) if rest else first


@settings(max_examples=400)
@given(
    steps=st.lists(st.sampled_from(STEPS), min_size=1, max_size=5),
    dtype=st.sampled_from(DTYPES),
    layouts=st.tuples(layouts, layouts, layouts),
    both=st.booleans(),
    threads=st.sampled_from([1, 1, 3]),
)
def test_hot_matches_cold(hot, steps, dtype, layouts, both, threads):
    registry.clear()
    approximation = compose(steps)
    f = grad_from(approximation)(lambda x, y: (x + y).sign().to(approximation(x, y).dtype))

    def compare(tensors):
        x, y, upstream = tensors
        before = [each.clone() for each in tensors]
        inputs = [each.requires_grad_() for each in (x, y)[: 1 + both]]
        cold, result = approximation(x, y), f(x, y)
        upstream = upstream.to(cold.dtype)
        expected = torch.autograd.grad(cold, inputs, upstream, materialize_grads=True)
        found = torch.autograd.grad(result, inputs, upstream)
        scale = 1 + max(float(each.detach().abs().max()) for each in expected)
        assert_close(found, expected, rtol=0, atol=50 * torch.finfo(dtype).eps * scale)
        assert_close(list(tensors), before, rtol=0, atol=0)

    cases = [[make((4, 4), dtype, layout) for layout in layouts] for _ in range(5)]
    cases[0][1] = (
        cases[0][0] if layouts[0] == layouts[1] else cases[0][1]
    )  # traced with one tensor twice
    compare(cases[0])
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(compare, cases[1:]))
    if not set(steps) & set(STEPS[-3:]):
        assert derived_count()
