"""A pytest plugin for tests of collectives: `pytest -p mnnvl_memory.testing`.

It adds the `gpu` marker, which skips without a GPU, and a `device` fixture that runs a test on the
CPU and on the GPU.
"""

from __future__ import annotations

import pytest
import torch

from .local._lanes import reserve_hardware_queues

__all__ = ["device", "pytest_configure", "pytest_runtest_setup"]


def pytest_configure(config: pytest.Config) -> None:
    reserve_hardware_queues()
    torch.set_num_threads(1)  # Ranks are the parallelism.
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> str:
    return str(request.param)
