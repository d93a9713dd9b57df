"""Packages that vLLM imports and these tests never use. Any name exists, and calling it raises."""

import os
import sys
from importlib.machinery import ModuleSpec

from wrapt import when_imported

ABSENT = (
    *("compressed_tensors", "llguidance", "mistral_common", "outlines_core", "xgrammar"),
    "vllm.vllm_flash_attn",
)

os.environ.update(
    VLLM_HAS_FLASHINFER_CUBIN="1", VLLM_USE_DEEP_GEMM="0", VLLM_USE_FLASHINFER_SAMPLER="0"
)


class Placeholder(type):
    """A class, so that it can be a base class or part of an annotation."""

    def __getattr__(cls, name):
        return placeholder(cls.__name__, name)

    def __getitem__(cls, item):
        return cls

    def __call__(cls, *args, **kwargs):
        if ".structural_tag." not in cls.__name__:  # vLLM's parsers create these at import.
            raise NotImplementedError(f"{cls.__name__} is absent from the stand-in environment")
        return object.__new__(cls)


def placeholder(owner, name):
    if name.startswith("__" if owner in sys.modules else "_"):
        raise AttributeError(name)
    return Placeholder(f"{owner}.{name}", (), {})


class Importer:
    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{it}.") for it in ABSENT):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = lambda name: placeholder(module.__name__, name)


sys.meta_path.insert(0, Importer())


@when_imported("vllm.v1.worker.gpu_worker")
def skip_the_warm_up_of_other_models_kernels(module):
    module.kernel_warmup = lambda *args, **kwargs: None


@when_imported("vllm.v1.worker.gpu.model_runner")
def skip_the_warm_up_of_random_sampling(module):
    module.GPUModelRunner._dummy_sampler_run = lambda self, hidden_states: None


@when_imported("vllm.model_executor.models.registry")
def inspect_the_model_without_another_process(module):
    module._run_in_subprocess = lambda inspect: inspect()
