"""Three inputs require gradients, and a pass that asks for one computes only that one."""

import torch

from gradswap import grad_from, vjp

computed = []


def backward(grad, a, b, c, *, wanted):
    computed.extend(wanted)
    costly = {"a": lambda: grad * b * c, "b": lambda: grad * a * c, "c": lambda: grad * a * b}
    return {name: costly[name]() for name in wanted}


@grad_from(vjp(backward))
def product(a, b, c):
    return (a * b * c).round()


a, b, c = (torch.tensor(value, requires_grad=True) for value in (2.0, 3.0, 4.0))
for name, inputs in (("all", [a, b, c]), ("c", [c])):
    computed.clear()
    product(a, b, c).backward(inputs=inputs)
    print(f"gradients computed when asking for {name}: {len(computed)}")
