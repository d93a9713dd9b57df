#include "kernel.cuh"

namespace allreduce {
template Kernel find_all_reduce<__nv_bfloat16>(const Variant&);
}
