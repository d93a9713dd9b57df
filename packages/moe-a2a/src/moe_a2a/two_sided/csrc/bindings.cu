#include <mnnvl/bindings.cuh>

#include "exchange.cuh"
#include "route.cuh"
#include "sum.cuh"

namespace two_sided {
namespace {

const Registered registered[] = {
    {"route", route},
    {"exchange", exchange},
    {"sum_bfloat16", sum_returns<__nv_bfloat16, 8>},
    {"sum_float16", sum_returns<__half, 8>},
    {"sum_float32", sum_returns<float, 4>},
    {"sum_narrow_bfloat16", sum_returns<__nv_bfloat16, 1>},
    {"sum_narrow_float16", sum_returns<__half, 1>},
    {"sum_narrow_float32", sum_returns<float, 1>},
};

}  // namespace
}  // namespace two_sided
