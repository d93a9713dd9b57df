// The reduce-scatters and the all-gather by token.
#include "kernel.cuh"
#include "transports/gather_rows.cuh"
#include "transports/scatter_rows.cuh"

namespace allreduce {
namespace {

template <class T>
struct ReduceScatters {
  template <class Epilogue>
  using With = BothSchedules<ScatterRows<T>, AllShares<T>, OnOwnShare<Epilogue>>;

  explicit ReduceScatters(const std::string& dtype) {
    With<Store<T>>{"scatter_rows_rows_store_" + dtype};
    With<Norm<T>>{"scatter_rows_rows_norm_" + dtype};
  }
};

const ReduceScatters<__nv_bfloat16> bfloat16("bfloat16");
const ReduceScatters<__half> float16("float16");
const ReduceScatters<float> float32("float32");
const BothSchedules<GatherRows, OwnShare, Gathered> gather("gather_rows_share_gathered");

}  // namespace
}  // namespace allreduce
