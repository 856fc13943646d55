"""DDP and FSDP2 on two gloo processes."""

import copy
import os

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

from gradswap import GradFrom, apply, grad_from, ops


class Block(nn.Module):
    def __init__(self, defer):
        super().__init__()
        self.linear, self.slope = nn.Linear(4, 4), nn.Parameter(torch.full((4,), 0.7))
        self.soft = GradFrom(np.sign, nn.Sequential(nn.Linear(4, 4), nn.Tanh()), defer=defer)

    @grad_from(lambda self, x: (self.slope * x).sin())
    def rounded(self, x):
        return x.round()

    @grad_from(lambda x, w: x @ w.tanh())
    def binary(self, x, w):
        return x @ w.sign()

    def forward(self, x):
        return self.soft(self.rounded(self.linear(x) * 3)) + self.binary(x, self.linear.weight)


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*[block.soft.rule for block in model[:1]], *model, model):
        fully_shard(module, mesh=mesh)
    return model


def worker(rank, file):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2)
    for wrap in (nn.parallel.DistributedDataParallel, shard):
        torch.manual_seed(0)
        alone = nn.Sequential(Block(None), Block(None), Block(True))
        together = copy.deepcopy(alone)
        for model in (alone, together):
            apply(model, ops.quantize, to="[01].linear.weight")
        together = wrap(together)
        optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in (alone, together)]
        for data in torch.randn(3, 2, 5, 4):
            alone(data.flatten(0, 1)).square().mean().backward()
            together(data[rank]).square().mean().backward()
            for mine, theirs in zip(alone.parameters(), together.parameters(), strict=True):
                found = theirs.grad.full_tensor() if wrap is shard else theirs.grad
                assert mine.grad.any()
                assert_close(found, mine.grad, rtol=1e-4, atol=1e-4)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    x = torch.randn(4, 60, requires_grad=True)
    for operation in (ops.rank, ops.sort):
        shared = distribute_tensor(
            x.detach(), init_device_mesh("cpu", (2,)), [Shard(0)]
        ).requires_grad_()
        operation(shared).square().sum().backward()
        (expected,) = torch.autograd.grad(operation(x).square().sum(), x)
        assert_close(shared.grad.full_tensor(), expected, rtol=1e-4, atol=1e-3)
    dist.destroy_process_group()


def test_gradients_match_one_process(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)
