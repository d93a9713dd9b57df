#include <mnnvl/bindings.cuh>

#include "args.cuh"  // For the checks of what Python mirrors.
