"""Adapt FlashInfer's sources for a one-GPU benchmark. No kernel body changes."""

import sys
from pathlib import Path

DATA = Path(sys.argv[1])


def replace(path: str, start: str, end: str | None, new: str) -> None:
    """Replace the text from `start` up to `end`, or `start` alone."""
    file = DATA / path
    text = file.read_text()
    first = text.index(start)
    last = text.index(end, first) if end else first + len(start)
    file.write_text(text[:first] + new + text[last:])


INTERNAL = "csrc/nv_internal/tensorrt_llm/"
ALLREDUCE = "include/flashinfer/comm/trtllm_allreduce_fusion.cuh"

# Its sentinel protocol ships for Blackwell only; it runs correctly on Hopper too.
replace(
    "include/flashinfer/comm/moe_alltoall_sentinel.cuh",
    "(__CUDA_ARCH__ == 1000 ||",
    None,
    "(__CUDA_ARCH__ == 900 ||",
)
# Its all-reduce sizes the grid for a whole GPU; a lane has fewer SMs.
replace(
    ALLREDUCE, "int sm_count = get_sm_count();", None, 'int sm_count = atoi(getenv("LANE_SMS"));'
)

# The rest shortens the build: top-k 4 or 8, BF16 residual + RMSNorm, 2, 4 or 8 ranks.
replace(INTERNAL + "common/reduceKernelUtils.cuh", "#include <curand_kernel.h>", None, "")
replace(
    INTERNAL + "kernels/moe/communication/moeAlltoAllKernels.cu",
    "#define SWITCH_TOP_K",
    "#define SWITCH_DTYPE",
    "#define SWITCH_TOP_K(k, NAME, ...) if ((k) == 4) { constexpr int NAME = 4; __VA_ARGS__; } "
    "else { constexpr int NAME = 8; __VA_ARGS__; }\n",
)
replace(
    "csrc/nvlink_one_sided_sentinel.cu",
    "#define MOE_A2A_SENTINEL_SWITCH_TOP_K",
    "namespace flashinfer {",
    "#define MOE_A2A_SENTINEL_SWITCH_TOP_K(k, ...) "
    "if ((k) == 8) MOE_A2A_SENTINEL_TOP_K_CASE(8, true, __VA_ARGS__) "
    "else MOE_A2A_SENTINEL_TOP_K_CASE(8, false, __VA_ARGS__)\n",
)
CASES = "".join(
    f"if (params.nranks == {n}) "
    f"{{ DISPATCH_ACC_TYPE(T, AllReduceFusionPattern::kARResidualRMSNorm, {n}); }}\n"
    for n in (2, 4, 8)
)
replace(
    ALLREDUCE,
    "#define DISPATCH_PATTERN",
    "}  // namespace trtllm_allreduce_fusion",
    f"if constexpr (std::is_same_v<T, __nv_bfloat16>) {{ {CASES} }}\n"
    "return cudaErrorNotSupported; }\n",
)
