// The all-gathers, and the all-reduce of normalised expert rows.
#include "kernel.cuh"

namespace allreduce {

Kernel find_bfloat16_only(Transport transport, SourceKind source, EpilogueKind epilogue) {
  using T = __nv_bfloat16;
  if (source == SourceKind::kNormedExperts && epilogue == EpilogueKind::kStore) {
    return all_reduce_kernel<T, NormedExperts, Store>(transport);
  }
  if (source != SourceKind::kRows || transport != Transport::kAllGather) return nullptr;
  if (epilogue == EpilogueKind::kStore) return fused_collective<AllGather<T>, Rows<T>, Store<T>>;
  if (epilogue == EpilogueKind::kNorm) return fused_collective<AllGather<T>, Rows<T>, Norm<T>>;
  return fused_collective<AllGather<T>, Rows<T>, DualNorm<T>>;
}

}  // namespace allreduce
