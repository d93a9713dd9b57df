#include <mnnvl/bindings.cuh>

#include "arguments.cuh"
