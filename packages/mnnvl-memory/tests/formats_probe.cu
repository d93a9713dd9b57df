// Runs each function of formats.cuh over a matrix, for test_formats.py.
#include <mnnvl/bindings.cuh>
#include <mnnvl/formats.cuh>

namespace {

using namespace mnnvl;
using namespace mnnvl::formats;

enum Format { kFp8, kBlockFp8, kMxfp8, kMxfp4, kNvfp4, kThroughE4m3 };

struct Args {
  const uint4* input;
  char* values;
  char* scales;
  int format;
  ScaleLayout layout;
  int columns;
  float scale;
};

template <class T>
__global__ void probe(Args args) {
  constexpr int N = kVectorValues<T>;
  const int vector = blockIdx.x * blockDim.x + threadIdx.x;
  float values[N];
  unpack<T>(args.input[vector], values);
  const auto store = [&](auto codes) {
    reinterpret_cast<decltype(codes)*>(args.values)[vector] = codes;
  };
  const auto store_block = [&](auto result, int size) {
    const int row = vector * N / args.columns, column = vector * N % args.columns / size;
    const int64_t offset = scale_offset(args.layout, row, column, args.columns / size);
    reinterpret_cast<decltype(result.scale)*>(args.scales)[offset] = result.scale;
    store(result.values);
  };
  if (args.format == kFp8) store(quantize_fp8(values, 1.0f / args.scale));
  if (args.format == kBlockFp8) store_block(quantize_block_fp8(values), kBlockFp8Size);
  if (args.format == kMxfp8) store_block(quantize_mxfp8(values), kMxBlockSize);
  if (args.format == kMxfp4) store_block(quantize_mxfp4(values), kMxBlockSize);
  if (args.format == kNvfp4) store_block(quantize_nvfp4(values, args.scale), kNvfp4BlockSize);
  if (args.format == kThroughE4m3) {
    from_e4m3(to_e4m3(values), values);
    store(pack<T>(values));
  }
}

const Registered registered[] = {
    {"float16", probe<__half>}, {"bfloat16", probe<__nv_bfloat16>}, {"float32", probe<float>}};

}  // namespace
