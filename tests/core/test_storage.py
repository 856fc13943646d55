"""Copies, pickles and stored models."""

import copy
import io
import multiprocessing
import pickle
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import pytest
import torch
from helpers import leaf
from stored_models import Everything, Later, WithLambdas, binarize, cube, cube_vjp, results
from torch.testing import assert_close

from gradswap import GradSwapError, estimators, grad_from, jacobian, storage, vjp

FIXTURES = Path(__file__).parents[1] / "fixtures"


def through_torch(model):
    torch.save(model, file := io.BytesIO())
    assert b"Backward" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIERS = [
    copy.deepcopy,
    through_torch,
    lambda m: pickle.loads(pickle.dumps(m)),
    lambda m: pickle.loads(cloudpickle.dumps(m)),
]


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_trains_its_own_parameters(copier):
    model = WithLambdas()
    results(model)
    twin = copier(model)
    assert_close(results(twin), results(model))
    twin(leaf([1.0, 2.0])).sum().backward()
    assert all(p.grad is not None for p in twin.parameters())
    assert all(p.grad is None for p in model.parameters())
    assert copier(binarize) is binarize


def test_spawned_worker():
    model = WithLambdas()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(results, pickle.loads(pickle.dumps(model))).result()
    assert_close(found, results(model))


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("*.pt")), ids=lambda file: file.name)
def test_stored_models_still_open(file):
    if "py" in file.stem and not file.stem.endswith(f"py3{sys.version_info.minor}"):
        with pytest.raises(GradSwapError, match="bytecode of Python"):
            torch.load(file, weights_only=False)
        return
    stored = torch.load(file, weights_only=False)
    assert_close(results(stored["model"]), stored["results"])


def test_stored_state_dict_still_loads():
    stored, model = torch.load(FIXTURES / "format1-state.pth"), Everything()
    model.load_state_dict(stored["state"])
    assert_close(results(model), stored["results"])


def test_lambda_from_a_script_opens_in_another(tmp_path):
    save = "import torch as t, gradswap; K = 3\n"
    save += "t.save(gradswap.grad_from(lambda x: t.tanh(K * x))(t.sign), 'f.pt')"
    subprocess.run([sys.executable, "-c", save], cwd=tmp_path, check=True)
    assert (
        torch.func.grad(torch.load(tmp_path / "f.pt", weights_only=False))(torch.tensor(0.0)) == 3
    )


def test_a_schedule_still_reaches_a_copy():
    slope = 1.0
    twin = copy.deepcopy(grad_from(lambda x: slope * x)(torch.sign))
    slope = 5.0
    assert torch.func.grad(twin)(torch.tensor(0.0)) == 5


def test_executor_is_shared_by_copies_and_not_stored():
    with ThreadPoolExecutor(1) as pool:
        f = grad_from(estimators.interpolate(), executor=pool)(torch.floor)
        assert copy.deepcopy(f)._self_swap.exact.executor is pool
    assert torch.func.grad(through_torch(f))(torch.tensor(0.5)) == 1


def test_files_from_the_future_are_refused():
    with pytest.raises(GradSwapError, match="newer gradswap"):
        storage.load_swap(storage.FORMAT + 1, None, [], (), False)
    with pytest.raises(GradSwapError, match=r"Python 2\.7"):
        storage.load_function((2, 7), b"", None, {}, (), None, {})


def test_pickles_name_public_paths_only():
    written = [vjp(cube_vjp, jvp=cube_vjp), jacobian(cube)]
    things = Everything(), Later(), WithLambdas(), [grad_from(rule)(cube) for rule in written]
    modules = re.findall(rb"c(gradswap[\w.]*)\n(\w+)", pickle.dumps(things, protocol=2))
    assert len(modules) > 30
    assert not [each for each in modules if b"._" in b".".join(each)]
