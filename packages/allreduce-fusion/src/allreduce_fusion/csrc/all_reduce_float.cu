#include "kernel.cuh"

const allreduce::AllReduces<float> registered("float32");
