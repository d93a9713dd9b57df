// What becomes of a row. The whole team calls finish(), which calls receive(column) once a column.
//
// A thread reads its vector of every input before it writes that vector of any output, so outputs
// may alias inputs. Between passes it keeps its vectors in a stash that no other thread touches.
// inputs(row, visit) and weights(visit) name the memory worth prefetching, as in sources.cuh.
#pragma once

#include "quantizers.cuh"
#include "row_team.cuh"

namespace allreduce {

__device__ __forceinline__ uint4* stash_or(const Args& args, uint4* row_in_memory) {
  extern __shared__ uint4 shared_stash[];
  return args.stash_is_shared ? shared_stash : row_in_memory;
}

template <class T>
struct Store {
  const Args& args;

  template <class Visit>
  __device__ __forceinline__ void weights(Visit) const {}

  template <class Visit>
  __device__ __forceinline__ void inputs(int, Visit) const {}

  template <class Receive>
  __device__ __forceinline__ void finish(RowTeam& team, int row, Receive receive) const {
    uint4* output = args.store.output + int64_t{row} * args.plan.vectors;
    team.each(args.plan.vectors, [&](int column) { output[column] = receive(column); });
  }
};

// Residual add, RMSNorm and quantisation.
template <class T>
struct Norm {
  static constexpr int N = formats::kVectorValues<T>;

  const Args& args;

  template <class Visit>
  __device__ __forceinline__ void weights(Visit visit) const {
    visit(args.norm.gamma, args.plan.vectors * (args.norm.gamma_is_float ? N / 4 : 1));
  }

  template <class Visit>
  __device__ __forceinline__ void inputs(int row, Visit visit) const {
    const int vectors = args.plan.vectors;
    if (args.norm.residual) visit(args.norm.residual + int64_t{row} * vectors, vectors);
  }

  template <class Receive>
  __device__ __forceinline__ void finish(RowTeam& team, int row, Receive receive) const {
    const NormOperands& io = args.norm;
    const int vectors = args.plan.vectors;
    const int64_t start = int64_t{row} * vectors;
    uint4* stash = stash_or(args, io.residual_out + start);

    float squares = 0.0f;
    team.each(vectors, [&](int column) {
      const uint4 residual = io.residual ? io.residual[start + column] : uint4{};
      const uint4 sum = receive(column);
      const uint4 rounded = add_vectors<T>(sum, residual);
      if (io.sum_out) io.sum_out[start + column] = sum;
      if (io.residual_out) io.residual_out[start + column] = rounded;
      stash[column] = rounded;
      float values[N];
      formats::unpack<T>(rounded, values);
      squares += sum_of_squares(values);
    });
    float scale = io.scale_tensor ? *io.scale_tensor : io.scale;
    const float factor = inverse_rms(args.plan, team.sum(row, squares), io.eps);

    const auto normalize = [&](int column) {
      float values[N], gain[N];
      load_gain<T>(io.gamma, io.gamma_is_float, column, io.gain_center, gain);
      formats::unpack<T>(stash[column], values);
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] = values[j] * factor * gain[j];
      return formats::pack<T>(values);
    };

    if (io.quantizer == Quantizer::kRowFp8) {
      uint32_t amax = 0;
      team.each(vectors, [&](int column) {
        float values[N];
        formats::unpack<T>(normalize(column), values);
        amax = max(amax, __float_as_uint(formats::shared_amax(values, 1)));
      });
      scale = row_fp8_scale(team.max(row, __uint_as_float(amax)));
    }

    // Whole warps stay in this loop, because the quantisers shuffle.
#pragma unroll 1
    for (int column = team.index(); column - lane() < vectors; column += team.size()) {
      const uint4 normed = column < vectors ? normalize(column) : uint4{};
      if (io.norm_out && column < vectors) io.norm_out[start + column] = normed;
      if (io.quantizer == Quantizer::kNone) continue;
      float values[N];
      formats::unpack<T>(normed, values);
      QuantizedRow<N>{io, args.plan, row, scale}.store(column, values);
    }
  }
};

// Normalises the row, gates it into an FP32 residual, and normalises that.
template <class T>
struct DualNorm {
  static constexpr int N = formats::kVectorValues<T>;

  const Args& args;

  template <class Visit>
  __device__ __forceinline__ void weights(Visit visit) const {
    const DualNormOperands& io = args.dual_norm;
    visit(io.alpha, args.plan.vectors * (N / 4));
    visit(io.beta, args.plan.vectors * (N / 4));
    visit(io.next_weight, args.plan.vectors);
    if (io.post_weight) visit(io.post_weight, args.plan.vectors);
  }

  template <class Visit>
  __device__ __forceinline__ void inputs(int row, Visit visit) const {
    const int vectors = args.plan.vectors * (N / 4);
    visit(args.dual_norm.residual + int64_t{row} * vectors, vectors);
  }

  template <class Receive>
  __device__ __forceinline__ void finish(RowTeam& team, int row, Receive receive) const {
    const DualNormOperands& io = args.dual_norm;
    const int vectors = args.plan.vectors;
    const int64_t start = int64_t{row} * vectors;
    uint4* stash = stash_or(args, io.residual_out + start * (N / 4));
    float values[N], gain[N];

    float squares = 0.0f;
    team.each(vectors, [&](int column) {
      formats::unpack<T>(receive(column), values);
      if (io.post_weight) {
        load_gain<T>(io.post_weight, false, column, io.post_gain_center, gain);
#pragma unroll
        for (int j = 0; j < N; ++j) values[j] *= gain[j];
      }
      store_floats(stash, column, values);
      squares += sum_of_squares(values);
    });
    float factor = inverse_rms(args.plan, team.sum(row, squares), io.post_eps);

    squares = 0.0f;
    team.each(vectors, [&](int column) {
      float residual[N], alpha[N], beta[N];
      load_floats(io.residual, start + column, residual);
      load_floats(io.alpha, column, alpha);
      load_floats(io.beta, column, beta);
      load_floats(stash, column, values);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        values[j] = __fmul_rn(alpha[j], residual[j]) + __fmul_rn(beta[j] * values[j], factor);
      }
      store_floats(io.residual_out, start + column, values);
      store_floats(stash, column, values);
      squares += sum_of_squares(values);
    });
    factor = inverse_rms(args.plan, team.sum(row, squares), io.next_eps);

    team.each(vectors, [&](int column) {
      load_gain<T>(io.next_weight, false, column, io.next_gain_center, gain);
      load_floats(stash, column, values);
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] = values[j] * factor * gain[j];
      io.norm_out[start + column] = formats::pack<T>(values);
    });
  }
};

}  // namespace allreduce
