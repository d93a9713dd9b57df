// PTX primitives for Hopper's tensor cores.
#pragma once

#include <mnnvl/copy.cuh>

namespace mnnvl::ptx {

// Describes rows of 128 bytes in shared memory, whose 16-byte vectors are swizzled in eights.
__device__ __forceinline__ uint64_t swizzled_matrix(const void* shared) {
  constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32, kSwizzle = uint64_t{1} << 62;
  return kSwizzle | kEightRows | (shared_address(shared) & 0x3ffff) / 16;
}

// d (+)= a · bᵀ for 64 rows of a and kWidth rows of b, 32 bytes deep. In warp w, lane l holds rows
// 16 w + l / 4 (d[4 j], d[4 j + 1]) and 8 further (d[4 j + 2], d[4 j + 3]), of the two columns from
// 8 j + 2 (l % 4).
//
// Functions are named after the type of a; b is BF16 or E4M3. Where a lies in registers, a[0] and
// a[1] are word l % 4 of those two rows, and a[2] and a[3] are word 4 + l % 4.
template <int kWidth>
struct Wgmma;

#define MNNVL_PRODUCT(width, depth_and_types, adds, operands)                              \
  "{ .reg .pred adds; setp.ne.u32 adds, " adds                                             \
  ", 0; wgmma.mma_async.sync.aligned.m64n" #width depth_and_types " {" MNNVL_NAMES_##width \
      "}, " operands "; }" : MNNVL_SUMS_##width

// The arguments after the width name the operands that follow d.
#define MNNVL_WGMMA(width, adds_, b_, a0, a1, a2, a3)                                         \
  template <>                                                                                 \
  struct Wgmma<width> {                                                                       \
    __device__ __forceinline__ static void e4m3(float* d, uint64_t a, uint64_t b, int adds) { \
      asm volatile(MNNVL_PRODUCT(width, "k32.f32.e4m3.e4m3", adds_, a0 "," b_ ", adds, 1, 1") \
                   : "r"(adds), "l"(b), "l"(a));                                              \
    }                                                                                         \
    __device__ __forceinline__ static void e5m2(float* d, const uint32_t* a, uint64_t b,      \
                                                int adds) {                                   \
      asm volatile(MNNVL_PRODUCT(width, "k32.f32.e5m2.e4m3", adds_,                           \
                                 "{" a0 "," a1 "," a2 "," a3 "}," b_ ", adds, 1, 1")          \
                   : "r"(adds), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));          \
    }                                                                                         \
    __device__ __forceinline__ static void bf16(float* d, uint64_t a, uint64_t b) {           \
      asm volatile(                                                                           \
          MNNVL_PRODUCT(width, "k16.f32.bf16.bf16", adds_, a0 "," b_ ", adds, 1, 1, 0, 0")    \
          : "r"(1), "l"(b), "l"(a));                                                          \
    }                                                                                         \
    __device__ __forceinline__ static void bf16(float* d, const uint32_t* a, uint64_t b) {    \
      asm volatile(MNNVL_PRODUCT(width, "k16.f32.bf16.bf16", adds_,                           \
                                 "{" a0 "," a1 "," a2 "," a3 "}," b_ ", adds, 1, 1, 0")       \
                   : "r"(1), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));             \
    }                                                                                         \
  };
#define MNNVL_EIGHT(i)                                                                        \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define MNNVL_SUMS_16 MNNVL_EIGHT(0)
#define MNNVL_SUMS_32 MNNVL_SUMS_16, MNNVL_EIGHT(8)
#define MNNVL_SUMS_48 MNNVL_SUMS_32, MNNVL_EIGHT(16)
#define MNNVL_SUMS_64 MNNVL_SUMS_48, MNNVL_EIGHT(24)
#define MNNVL_SUMS_80 MNNVL_SUMS_64, MNNVL_EIGHT(32)
#define MNNVL_SUMS_96 MNNVL_SUMS_80, MNNVL_EIGHT(40)
#define MNNVL_SUMS_112 MNNVL_SUMS_96, MNNVL_EIGHT(48)
#define MNNVL_SUMS_128 MNNVL_SUMS_112, MNNVL_EIGHT(56)
#define MNNVL_SUMS_256                                                                \
  MNNVL_SUMS_128, MNNVL_EIGHT(64), MNNVL_EIGHT(72), MNNVL_EIGHT(80), MNNVL_EIGHT(88), \
      MNNVL_EIGHT(96), MNNVL_EIGHT(104), MNNVL_EIGHT(112), MNNVL_EIGHT(120)
#define MNNVL_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define MNNVL_NAMES_32 MNNVL_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MNNVL_NAMES_48 MNNVL_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define MNNVL_NAMES_64 MNNVL_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define MNNVL_NAMES_80 MNNVL_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define MNNVL_NAMES_96 MNNVL_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define MNNVL_NAMES_112 MNNVL_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define MNNVL_NAMES_128 MNNVL_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define MNNVL_NAMES_256                                                            \
  MNNVL_NAMES_128                                                                  \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76"              \
  ", %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89"              \
  ", %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102"           \
  ", %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115" \
  ", %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
MNNVL_WGMMA(16, "%8", "%9", "%10", "%11", "%12", "%13")
MNNVL_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21")
MNNVL_WGMMA(48, "%24", "%25", "%26", "%27", "%28", "%29")
MNNVL_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37")
MNNVL_WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45")
MNNVL_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53")
MNNVL_WGMMA(112, "%56", "%57", "%58", "%59", "%60", "%61")
MNNVL_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69")
MNNVL_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133")

// These keep the compiler from moving the making or the use of N values across this point.
template <int N>
__device__ __forceinline__ void pin(float* values) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int N>
__device__ __forceinline__ void pin(uint32_t* values) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// Between writing registers and a product that uses them.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// For all but the latest kInFlight groups.
template <int kInFlight>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kInFlight) : "memory");
}

}  // namespace mnnvl::ptx
