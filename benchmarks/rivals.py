"""The ways to swap a gradient without gradswap."""

import itertools

import torch
from timing import optional

softtorch = optional("softtorch")
_serials = itertools.count()


def detach_trick(exact, soft):
    def function(*inputs):
        approximate = soft(*inputs)
        with torch.no_grad():
            value = exact(*inputs)
        return approximate + (value - approximate).detach()

    return function


def _recompute(soft, ctx, upstream):
    with torch.enable_grad():
        inputs = [
            x.detach().requires_grad_(needed)
            for x, needed in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=True)
        ]
        output = soft(*inputs)
    found = iter(torch.autograd.grad(output, [x for x in inputs if x.requires_grad], upstream))
    return tuple(next(found) if x.requires_grad else None for x in inputs)


def function_of(exact, backward, saves=True):
    class Written(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            if saves:
                ctx.save_for_backward(*inputs)
            return exact(*inputs)

    Written.backward = staticmethod(backward)
    return Written.apply


def recomputing(exact, soft):
    return function_of(exact, lambda ctx, upstream: _recompute(soft, ctx, upstream))


def on_paper(exact, derivative):
    return function_of(exact, lambda ctx, upstream: derivative(upstream, *ctx.saved_tensors))


def custom_op(exact, soft, count):
    schema = f"({', '.join(f'Tensor x{index}' for index in range(count))}) -> Tensor"
    operator = torch.library.custom_op(
        f"rival::op{next(_serials)}", exact, mutates_args=(), schema=schema
    )
    operator.register_autograd(
        lambda ctx, upstream: _recompute(soft, ctx, upstream),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return operator


def general(exact, soft, count=1):
    """Every way that takes an arbitrary approximation."""
    ways = {
        "detach trick": detach_trick(exact, soft),
        "recomputing": recomputing(exact, soft),
        "custom_op": custom_op(exact, soft, count),
    }
    if softtorch:
        ways["softtorch"] = softtorch.grad_replace(
            lambda *inputs, forward: (exact if forward else soft)(*inputs)
        )
    return ways
