// PTX primitives for Hopper's tensor cores.
#pragma once

#include <mnnvl/copy.cuh>

namespace mnnvl::ptx {

// Describes rows of 128 bytes in shared memory, whose 16-byte vectors are swizzled in eights.
__device__ __forceinline__ uint64_t swizzled_matrix(const void* shared) {
  constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32, kSwizzle = uint64_t{1} << 62;
  return kSwizzle | kEightRows | (shared_address(shared) & 0x3ffff) / 16;
}

// d (+)= a · bᵀ for 64 rows of a and 2 N rows of b, 32 E4M3 values deep. In warp w, lane l holds
// rows 16 w + l / 4 (d[4 j], d[4 j + 1]) and 8 further (d[4 j + 2], d[4 j + 3]), of the two columns
// from 8 j + 2 (l % 4).
#define MNNVL_WGMMA(width)                                                                     \
  __device__ __forceinline__ void wgmma(float (&d)[width / 2], uint64_t a, uint64_t b,         \
                                        uint32_t adds) {                                       \
    asm volatile(                                                                              \
        "{ .reg .pred adds; setp.ne.u32 adds, %2, 0;"                                          \
        "  wgmma.mma_async.sync.aligned.m64n" #width "k32.f32.e4m3.e4m3 {" MNNVL_NAMES_##width \
        "}, %0, %1, adds, 1, 1; }"                                                             \
        : "+l"(a), "+l"(b), "+r"(adds), MNNVL_VALUES_##width);                                 \
  }
#define MNNVL_EIGHT(i)                                                                        \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define MNNVL_VALUES_16 MNNVL_EIGHT(0)
#define MNNVL_VALUES_32 MNNVL_VALUES_16, MNNVL_EIGHT(8)
#define MNNVL_VALUES_48 MNNVL_VALUES_32, MNNVL_EIGHT(16)
#define MNNVL_VALUES_64 MNNVL_VALUES_48, MNNVL_EIGHT(24)
#define MNNVL_VALUES_128 \
  MNNVL_VALUES_64, MNNVL_EIGHT(32), MNNVL_EIGHT(40), MNNVL_EIGHT(48), MNNVL_EIGHT(56)
#define MNNVL_NAMES_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define MNNVL_NAMES_32 MNNVL_NAMES_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define MNNVL_NAMES_48 MNNVL_NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define MNNVL_NAMES_64 MNNVL_NAMES_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define MNNVL_NAMES_128                                                              \
  MNNVL_NAMES_64                                                                     \
  ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50" \
  ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
MNNVL_WGMMA(16)
MNNVL_WGMMA(32)
MNNVL_WGMMA(48)
MNNVL_WGMMA(64)
MNNVL_WGMMA(128)

// Keeps the compiler from moving uses of `values` across this point.
template <int N>
__device__ __forceinline__ void pin(float (&values)[N]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <int N>
__device__ __forceinline__ void wgmma_begin(float (&d)[N]) {
  pin(d);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int N>
__device__ __forceinline__ void wgmma_wait(float (&d)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(d);
}

}  // namespace mnnvl::ptx
