// PTX primitives that only this kernel needs: tiled copies, their barriers, and the tensor cores.
#pragma once

#include <mnnvl/copy.cuh>

namespace mnnvl::ptx {

__device__ __forceinline__ void mbarrier_init(uint64_t* barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

__device__ __forceinline__ void mbarrier_arrive_expecting(uint64_t* barrier, uint32_t bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Arrives once this thread's `copy_async_if` calls have landed.
__device__ __forceinline__ void mbarrier_arrive_after_copies(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// Unlike mbarrier_try_wait, this returns at once.
__device__ __forceinline__ bool mbarrier_test(uint64_t* barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;"
      "  selp.u32 %0, 1, 0, done; }"
      : "=r"(done)
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
  return done;
}

// For warps of the same block, which always arrive.
__device__ __forceinline__ void mbarrier_wait(uint64_t* barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "  @!done bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

__device__ __forceinline__ void copy_async_if(bool wanted, uint4* shared, const void* global) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(uint32_t{wanted})
      : "memory");
}

__device__ __forceinline__ void copy_async_if(bool wanted, float* shared, const void* global) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(uint32_t{wanted})
      : "memory");
}

// base + 128 lines, in one instruction that the compiler cannot trade for a register.
__device__ __forceinline__ const char* lines_after(const char* base, uint32_t lines) {
  asm volatile("mad.wide.u32 %0, %1, 128, %0;" : "+l"(base) : "r"(lines));
  return base;
}

// An ordinary load, which the compiler cannot put off until its value is needed.
__device__ __forceinline__ uint4 ld_at_once(const uint4* address) {
  uint4 value;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
  return value;
}

__device__ __forceinline__ uint64_t l2_policy(bool evict_first) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evict_first ? first : normal;
}

__device__ __forceinline__ void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

__device__ __forceinline__ void load_box(void* shared, const void* map, int3 corner,
                                         uint64_t* barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
      "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(shared_address(barrier)),
      "l"(policy)
      : "memory");
}

// Four 8 × 8 matrices of 16-bit values. Lane 8 m + r says where row r of matrix m goes.
__device__ __forceinline__ void store_matrices(void* shared_row, uint4 matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(shared_row)),
               "r"(matrices.x), "r"(matrices.y), "r"(matrices.z), "r"(matrices.w)
               : "memory");
}

__device__ __forceinline__ void store_transposed(void* shared_row, uint4 matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(shared_row)),
               "r"(matrices.x), "r"(matrices.y), "r"(matrices.z), "r"(matrices.w)
               : "memory");
}

__device__ __forceinline__ void add_release_gpu(uint32_t* counter, uint32_t amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

__device__ __forceinline__ uint32_t ld_acquire_gpu(const uint32_t* address) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

// A whole warpgroup calls these.
template <int kCount>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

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
