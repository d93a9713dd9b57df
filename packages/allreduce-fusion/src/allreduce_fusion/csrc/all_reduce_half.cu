#include "kernel.cuh"

const allreduce::AllReduces<__half> registered("float16");
