import pytest
import torch
from hypothesis import HealthCheck, settings

from gradswap import registry
from gradswap._derive import cache as _derived

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def hot(monkeypatch):
    """Derive each backward on its first pass, and use it from the second."""
    registry.clear()
    monkeypatch.setattr(_derived, "HOT_WORK", 0)
    monkeypatch.setattr(_derived, "HOT_CALLS", 1)


@pytest.fixture(params=[None, False], ids=["default", "recorded"])
def defer(request):
    return request.param


def pytest_addoption(parser):
    parser.addoption(
        "--download", action="store_true", help="also run the test that fetches distilgpt2"
    )
