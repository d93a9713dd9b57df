// The all-gathers, and the all-reduce of normalised expert rows.
#include "kernel.cuh"

namespace allreduce {
namespace {

using T = __nv_bfloat16;

const BothShots<T, NormedExperts, Store> normed_experts("normed_experts_store_bfloat16");
const BothSchedules<AllGather<T>, Rows<T>, Store<T>> store("all_gather_rows_store_bfloat16");
const BothSchedules<AllGather<T>, Rows<T>, Norm<T>> norm("all_gather_rows_norm_bfloat16");
const BothSchedules<AllGather<T>, Rows<T>, DualNorm<T>> dual("all_gather_rows_dual_norm_bfloat16");

}  // namespace
}  // namespace allreduce
