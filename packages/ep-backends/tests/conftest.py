import gc

import pytest
import torch
import variants


@pytest.fixture(autouse=True)
def _prepare_variant(request, monkeypatch):
    arguments = getattr(getattr(request.node, "callspec", None), "params", {})
    if "variant" in arguments:
        variants.prepare(monkeypatch, arguments["variant"], arguments["device"])


@pytest.fixture(autouse=True)
def _return_gpu_memory():
    """Each lane caches memory of its own, which adds up."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**32:
        gc.collect()
        torch.cuda.empty_cache()
