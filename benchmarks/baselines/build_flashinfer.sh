#!/usr/bin/env bash
# Build FlashInfer 0.7.8's all-to-all and fused all-reduce from its PyPI wheel, as speed baselines.
# Usage: build_flashinfer.sh OUT_DIR   (needs nvcc and a python with apache-tvm-ffi; no GPU; about two minutes)
# OUT_DIR receives a2a.so and allreduce.so. Keep it out of git.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
mkdir -p "$1"
out=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

python -m pip download -q --no-deps flashinfer-python==0.7.8 "nvidia-cublas==13.0.*"
python -m zipfile -e flashinfer_python-*.whl .
unzip -q nvidia_cublas-*.whl '*include*' -d cublas
data=flashinfer/data
internal=$data/csrc/nv_internal
python "$here/patch_flashinfer.py" $data

ffi=$(python -c "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])")
wheel_libraries=$(dirname "$(command -v nvcc)")/../lib  # nvcc from PyPI does not look there.
compile() {
  nvcc -std=c++17 -O3 -use_fast_math -DNDEBUG -w -Xcompiler -fPIC --expt-relaxed-constexpr \
    -static-global-template-stub=false -gencode arch=compute_90a,code=sm_90a \
    -DENABLE_BF16 -DFLASHINFER_ENABLE_{F16,BF16,FP8_E4M3,FP8_E5M2} \
    -I$data/{include,csrc,spdlog/include,cutlass/include} -I$internal -I$internal/include \
    -I"$ffi/include" -I"$(dirname "$(find cublas -name cublasLt.h)")" \
    -shared -L"$ffi/lib" -L"$wheel_libraries" -ltvm_ffi "$@"
}
compile -o "$out/a2a.so" $data/csrc/nvlink_one_sided_{alltoall,sentinel}.cu \
  $internal/tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu \
  $internal/cpp/common/{envUtils,tllmException,logger,stringUtils}.cpp
compile -o "$out/allreduce.so" $data/csrc/trtllm_allreduce_fusion.cu
