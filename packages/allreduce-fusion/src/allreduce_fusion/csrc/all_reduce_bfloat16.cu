#include "kernel.cuh"

const allreduce::AllReduces<__nv_bfloat16> registered("bfloat16");
