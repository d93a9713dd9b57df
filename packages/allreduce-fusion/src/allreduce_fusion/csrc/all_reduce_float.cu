#include "kernel.cuh"

namespace allreduce {
template Kernel find_all_reduce<float>(const Variant&);
}
