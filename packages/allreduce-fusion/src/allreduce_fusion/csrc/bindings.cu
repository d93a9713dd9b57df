// The functions that Python calls. It has checked every argument.
#include <mnnvl/ffi.cuh>
#include <mnnvl/launch.cuh>

#include "arguments.cuh"

namespace allreduce {
namespace {

Kernel find_kernel(Dtype dtype, const Variant& variant) {
  if (dtype == Dtype::kHalf) return find_all_reduce<__half>(variant);
  if (dtype == Dtype::kFloat) return find_all_reduce<float>(variant);
  const Kernel kernel = find_all_reduce<__nv_bfloat16>(variant);
  return kernel ? kernel : find_bfloat16_only(variant);
}

template <class Enum, class Visit>
void for_each(Visit visit) {
  for (int value = 0; value < static_cast<int>(Enum::kCount); ++value) visit(Enum{value});
}

// `anchor` is any tensor on the workspace's device.
void preload_kernels(ffi::Tensor anchor) {
  const ffi::DeviceScope scope(anchor);
  for_each<Dtype>([](Dtype dtype) {
    for_each<Transport>([&](Transport transport) {
      for_each<SourceKind>([&](SourceKind source) {
        for_each<EpilogueKind>([&](EpilogueKind epilogue) {
          for (const bool spread : {false, true}) {
            const Kernel kernel = find_kernel(dtype, {transport, source, epilogue, spread});
            if (kernel) ffi::check(preload(kernel, kMaxKeptBytes + kMaxStashBytes));
          }
        });
      });
    });
  });
}

void run_round(ffi::Tensor anchor, int64_t channel, int64_t plan, int source_kind, int64_t source,
               int epilogue_kind, int64_t epilogue, int stash_bytes, bool pdl,
               bool trigger_at_end) {
  Args args = {ffi::mirrored<Channel>(channel), ffi::mirrored<Plan>(plan),
               ffi::mirrored<SourceOperands>(source)};
  const EpilogueKind kind{epilogue_kind};
  if (kind == EpilogueKind::kStore) args.store = ffi::mirrored<StoreOperands>(epilogue);
  if (kind == EpilogueKind::kNorm) args.norm = ffi::mirrored<NormOperands>(epilogue);
  if (kind == EpilogueKind::kDualNorm) args.dual_norm = ffi::mirrored<DualNormOperands>(epilogue);
  args.stash_is_shared = stash_bytes > 0;
  args.trigger_at_end = trigger_at_end;
  const bool spread = args.plan.blocks_per_row > 0;
  const Kernel kernel =
      find_kernel(args.plan.dtype, {args.plan.transport, SourceKind{source_kind}, kind, spread});
  TVM_FFI_CHECK(kernel, ValueError) << "no kernel was built for this operation";
  const ffi::DeviceScope scope(anchor);
  const int threads = args.plan.row_threads + args.plan.reducer_threads + (spread ? kWarpSize : 0);
  const int kept_bytes = args.plan.kept_rows * args.plan.slice * kVectorBytes;
  const int shared_bytes = spread ? 0 : kept_bytes + stash_bytes;
  ffi::check(launch(kernel, {args.plan.blocks, threads, scope.stream(), pdl, shared_bytes}, args));
}

}  // namespace
}  // namespace allreduce

TVM_FFI_DLL_EXPORT_TYPED_FUNC(preload_kernels, allreduce::preload_kernels);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run_round, allreduce::run_round);
