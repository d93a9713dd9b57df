// The all-gathers, and the all-reduce of normalised expert rows.
#include "kernel.cuh"

namespace allreduce {

Kernel find_bfloat16_only(const Variant& variant) {
  using T = __nv_bfloat16;
  const EpilogueKind epilogue = variant.epilogue;
  if (variant.source == SourceKind::kNormedExperts && epilogue == EpilogueKind::kStore) {
    return all_reduce_kernel<T, NormedExperts, Store>(variant);
  }
  if (variant.source != SourceKind::kRows || variant.transport != Transport::kAllGather) {
    return nullptr;
  }
  if (epilogue == EpilogueKind::kStore) return kernel<AllGather<T>, Rows<T>, Store<T>>(variant);
  if (epilogue == EpilogueKind::kNorm) return kernel<AllGather<T>, Rows<T>, Norm<T>>(variant);
  return kernel<AllGather<T>, Rows<T>, DualNorm<T>>(variant);
}

}  // namespace allreduce
