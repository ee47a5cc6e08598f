"""Fixtures that run one suite on the CPU's reference back end and on the GPU's kernels."""

import functools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from fp4kit.ops import dispatch
from support.contract import BACKEND_OF

# The fixtures are immutable values, so sharing them between examples is harmless.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["cuda", "triton"],
        default="triton" if torch.version.hip else "cuda",
        help="the back end that the GPU tests run on",
    )


def pytest_configure(config):
    if config.getoption("backend") == "triton":
        BACKEND_OF["cuda"] = "triton"
        # Calls that name no back end must reach it too.
        fastest = dispatch._fastest.__wrapped__
        dispatch._fastest = functools.cache(lambda device: fastest(device).replace("cuda", "triton"))


def _is_for_the_other_back_end(item):
    if BACKEND_OF["cuda"] == "cuda":
        return item.get_closest_marker("triton") is not None
    return item.path.parent.name == "cuda" and item.get_closest_marker("gpu") is not None


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if _is_for_the_other_back_end(item)])
    items[:] = [item for item in items if not _is_for_the_other_back_end(item)]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cpu") if request.param == "cpu" else torch.device("cuda", 0)


@pytest.fixture
def backend(device):
    return BACKEND_OF[device.type]


@pytest.fixture(params=["mxfp4", "nvfp4"])
def format(request):
    return request.param


@pytest.fixture
def release_gpu_memory():
    """For tests that take gigabytes: the other workers share the GPU."""
    yield
    torch.cuda.empty_cache()
