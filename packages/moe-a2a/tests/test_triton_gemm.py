"""The Triton GEMM compiles for GPUs that we lack. `./run test -s triton_gemm` brings Triton."""

import re

import pytest
import torch
from one_launch_support import Kind, Model

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SHARED_BYTES = {100: 227 << 10, 120: 99 << 10}
KINDS = [
    Kind("bf16", bias=True),
    Kind("block_fp8", "block_fp8"),
    Kind("channel_fp8"),
    Kind("mxfp4", "block_fp8"),
    Kind("int4"),
    Kind("nvfp4"),
]


def compiled_for(kind, capability):
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from moe_a2a.experts._triton_gemm import fixed_arguments, launch_options, multiply

    model = Model(kind, 2, 1024, 256, device="cpu")
    matrices = model.spec.matrices(model.spec.check(model.routed.pack, 2))[0]
    dtype = torch.float8_e4m3fn if model.spec.row_format else torch.bfloat16
    options = launch_options(matrices, dtype, capability // 10)
    values = (
        torch.empty(1, dtype=dtype),
        torch.empty(1) if model.spec.row_format else None,
        torch.empty(1, dtype=torch.int32),
        torch.empty(1, dtype=torch.bfloat16),
        *fixed_arguments(matrices),
        options.pop("TILE_ROWS"),
    )
    given = dict(zip(multiply.arg_names, values, strict=True))
    constants = {name: it for name, it in given.items() if not torch.is_tensor(it)}
    types = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in given}
    aligned = {
        (at,): [["tt.divisibility", 16]] for at, it in enumerate(values) if torch.is_tensor(it)
    }
    source = triton.compiler.ASTSource(multiply, types, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_it_fits_the_gpu_and_fills_the_tensor_cores_of_sm100(kind, capability):
    kernel = compiled_for(kind, capability)
    assert kernel.metadata.shared <= SHARED_BYTES[capability]
    if capability == 100:
        assert "tcgen05.mma" in kernel.asm["ptx"]
        assert set(re.findall(r"blockM = (\d+)", kernel.asm["ttgir"])) == {"128"}
