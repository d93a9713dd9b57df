// The arithmetic of combine: how partial rows travel, how they are summed, how the sum is stored.
// Every protocol sums in FP32, from +0, in ascending rank order, and rounds once.
#pragma once

#include <math_constants.h>

#include <mnnvl/copy.cuh>
#include "handshake.cuh"

namespace moe_a2a {

using CombineHandshake = Handshake<CombineArgs>;

constexpr int kRowsInFlight = 8;

enum class Eviction { kNormal, kFirst };

// What one lane holds of a row of T: a 16-byte vector, or one value if the width allows no more.
template <class T, bool kWide = true>
struct Lanes {
  static constexpr int kValues = kWide ? formats::kVectorValues<T> : 1;
  using Bits = std::conditional_t<kWide, uint4, T>;
  using Values = float[kValues];

  __device__ __forceinline__ static void unpack(Bits bits, Values& values) {
    if constexpr (kWide) {
      formats::unpack<T>(bits, values);
    } else {
      values[0] = static_cast<float>(bits);
    }
  }

  __device__ __forceinline__ static Bits pack(const Values& values) {
    if constexpr (kWide) {
      return formats::pack<T>(values);
    } else {
      return static_cast<T>(values[0]);
    }
  }
};

// The part of a token's row that one warp handles at once. A task may span several.
template <class Bits>
struct Piece {
  static constexpr int kBytes = kWarpSize * sizeof(Bits);

  int token;
  int start;  // In bytes.
  int lanes;

  __device__ Piece(const CombineArgs& args, int task, int span = 1) {
    const auto [row, piece] = args.step.pieces.divide(task);
    token = row;
    move_to(args, piece * span * kBytes);
  }

  __device__ __forceinline__ void move_to(const CombineArgs& args, int byte) {
    start = byte;
    lanes = min(static_cast<int>((args.row_bytes() - start) / sizeof(Bits)), kWarpSize);
  }

  // Calls action(index, piece) for this and the following pieces, as far as the row goes.
  template <int kSpan, class Action>
  __device__ __forceinline__ void for_span(const CombineArgs& args, Action action) const {
    Piece piece = *this;
#pragma unroll
    for (int index = 0; index < kSpan; ++index) {
      if (index > 0 && piece.start >= args.row_bytes()) break;
      action(index, piece);
      piece.move_to(args, piece.start + kBytes);
    }
  }

  __device__ __forceinline__ bool live() const { return lane() < lanes; }

  // Where it begins in a matrix of rows, in the row of this token of `source`.
  __device__ __forceinline__ int64_t offset(const CombineArgs& args, int source) const {
    return args.step.row(source, token) * args.row_bytes() + start;
  }

  // An idle lane reads along with the last live one, which spares every load a branch.
  __device__ __forceinline__ uint32_t read_lane() const { return min(lane(), lanes - 1); }

  template <Eviction kEviction = Eviction::kFirst>
  __device__ __forceinline__ Bits load(const char* piece) const {
    const Bits* address = reinterpret_cast<const Bits*>(piece) + read_lane();
    return kEviction == Eviction::kFirst ? ptx::ld_evict_first(address) : *address;
  }
};

// Rows travel as they are. Evicting what has been read keeps L2 for the rows being staged.
template <class T, bool kWide = true, Eviction kEviction = Eviction::kFirst>
struct ExactWire : Lanes<T, kWide> {
  using Bits = typename Lanes<T, kWide>::Bits;
  using Packet = Bits;
  static constexpr bool kExact = true;

  __device__ static void store(const CombineArgs& args, const Piece<Bits>& piece, char* at,
                               Bits bits) {
    if (piece.live()) reinterpret_cast<Bits*>(at)[lane()] = bits;
  }
  __device__ static Packet load(const CombineArgs& args, const Piece<Bits>& piece, const char* at) {
    return piece.template load<kEviction>(at);
  }
  __device__ static void decode(Packet packet, typename Lanes<T, kWide>::Values& values) {
    Lanes<T, kWide>::unpack(packet, values);
  }
};

// Rows travel as e4m3, with or without one FP32 scale a piece. A piece shrinks into its own first
// bytes, so a row can be converted where it lies.
template <class T>
struct Fp8Wire : Lanes<T> {
  struct Packet {
    uint2 codes;
    float scale;
  };
  static constexpr bool kExact = false;
  static constexpr float kSmallestScale = 0x1p-126f;

  __device__ static void store(const CombineArgs& args, const Piece<uint4>& piece, char* at,
                               uint4 bits) {
    typename Lanes<T>::Values values;
    Lanes<T>::unpack(bits, values);
    float scale = 1.0f;
    if (args.scaled_fp8) {
      const float amax = formats::shared_amax(values, kWarpSize);
      scale = isnan(amax) ? amax : fmaxf(amax / formats::kE4m3Max, kSmallestScale);
    }
    const uint2 codes = formats::to_scaled_e4m3(values, 1.0f / scale);
    __syncwarp();  // Every lane has read the bytes that its neighbours now overwrite.
    if (piece.live()) reinterpret_cast<uint2*>(at)[lane()] = codes;
    if (args.scaled_fp8 && lane() == 0) reinterpret_cast<float*>(at)[2 * piece.lanes] = scale;
  }
  __device__ static Packet load(const CombineArgs& args, const Piece<uint4>& piece,
                                const char* at) {
    return {reinterpret_cast<const uint2*>(at)[piece.read_lane()],
            args.scaled_fp8 ? reinterpret_cast<const float*>(at)[2 * piece.lanes] : 1.0f};
  }
  __device__ static void decode(Packet packet, typename Lanes<T>::Values& values) {
    formats::from_e4m3<8>(packet.codes, values);
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, packet.scale);
  }
};

template <class Wire>
__device__ __forceinline__ void add(typename Wire::Packet packet, typename Wire::Values& sum) {
  typename Wire::Values values;
  Wire::decode(packet, values);
#pragma unroll
  for (int i = 0; i < Wire::kValues; ++i) sum[i] = __fadd_rn(sum[i], values[i]);
}

// For lane i, the i-th rank that a token went to. Lanes after the first -1 get any number.
__device__ __forceinline__ int target_of(const Step& step, int token) {
  return token < step.tokens && lane() < step.max_targets() ? step.targets(token)[lane()] : -1;
}

__device__ __forceinline__ int count_targets(int target) {
  return __clz(__brev(__ballot_sync(kWholeWarp, target < 0)));
}

// For protocols that push: calls action(task) for each chunk of a row that answers a peer's token.
template <class Action>
__device__ __forceinline__ void for_each_answer(const CombineArgs& args, Share share, int count,
                                                Action action) {
  const auto answers_token = [&](int task) {
    const RemoteTask place(args.step, args.chunks, task);
    return args.step.is_present(place.peer, place.token);
  };
  sift_tasks(share, count, answers_token, [&](Share tasks, uint32_t answers) {
    for (; answers != 0; answers &= answers - 1) action(tasks[__ffs(answers) - 1]), __syncwarp();
  });
}

// Where the partials of a piece lie. Each lane works out one address, and all share them.
class Partials {
 public:
  __device__ Partials(int target, const char* address)
      : address_(reinterpret_cast<uintptr_t>(address)), count_(count_targets(target)) {}

  __device__ __forceinline__ int count() const { return count_; }
  __device__ __forceinline__ char* operator[](int index) const {
    return reinterpret_cast<char*>(__shfl_sync(kWholeWarp, address_, index));
  }

 private:
  uintptr_t address_;
  int count_;
};

template <class Wire>
__device__ __forceinline__ void sum_partials(const CombineArgs& args,
                                             const Piece<typename Wire::Bits>& piece,
                                             const Partials& partials, typename Wire::Values& sum) {
  for (int base = 0; base < partials.count(); base += kRowsInFlight) {
    const int count = partials.count() - base;
    typename Wire::Packet packets[kRowsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const char* address = partials[base + i];
      if (i < count) packets[i] = Wire::load(args, piece, address);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (i < count) add<Wire>(packets[i], sum);
    }
  }
}

template <int N>
__device__ __forceinline__ void store_quantized(const CombineArgs& args, const Piece<uint4>& piece,
                                                const float (&values)[N]) {
  const Quantizer& quantizer = args.quantizer;
  const int vector = piece.start / sizeof(uint4) + lane();
  const int64_t index = int64_t{piece.token} * (args.row_bytes() / sizeof(uint4)) + vector;
  const auto store = [&](auto block, int block_size) {
    if (!piece.live()) return;
    reinterpret_cast<decltype(block.values)*>(args.output)[index] = block.values;
    if (vector * N % block_size != 0) return;
    args.output_scales[quantizer.scales.offset(piece.token, vector * N / block_size)] = block.scale;
  };
  if (quantizer.format == Format::kMxfp8) {
    store(formats::quantize_mxfp8(values), formats::kMxBlockSize);
  } else if (quantizer.format == Format::kMxfp4) {
    store(formats::quantize_mxfp4(values), formats::kMxBlockSize);
  } else {
    store(formats::quantize_nvfp4(values, quantizer.global_scale()), formats::kNvfp4BlockSize);
  }
}

// Rounds the sum and stores it, quantised if asked. A failed round gives NaN.
template <class Wire>
__device__ __forceinline__ void store_sum(const CombineArgs& args,
                                          const Piece<typename Wire::Bits>& piece,
                                          typename Wire::Values& sum, bool failed) {
  using Bits = typename Wire::Bits;
  if (failed) {
#pragma unroll
    for (float& value : sum) value = CUDART_NAN_F;
  }
  const Bits rounded = Wire::pack(sum);
  if constexpr (Wire::kValues > 1) {
    if (args.quantizer.format != Format::kPlain) {
      Wire::unpack(rounded, sum);
      return store_quantized(args, piece, sum);
    }
  }
  if (piece.live()) reinterpret_cast<Bits*>(args.output + piece.offset(args, 0))[lane()] = rounded;
}

}  // namespace moe_a2a
