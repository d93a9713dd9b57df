// What becomes of a row. The whole team calls finish(), which calls receive(column) once a column.
// One thread may call prefetch() earlier.
//
// A thread reads its vector of every input before it writes that vector of any output, so outputs
// may alias inputs. Between passes it keeps its vectors in a stash that no other thread touches.
#pragma once

#include "quantizers.cuh"
#include "row_team.cuh"

namespace allreduce {

template <class T>
struct Store {
  const Args& args;

  template <class Team, class Receive>
  __device__ __forceinline__ void finish(Team& team, int row, Receive receive) const {
    uint4* output = args.store.output + int64_t{row} * args.plan.vectors;
    team.each(args.plan.vectors, [&](uint32_t column) {
      write_once<Team>(args.plan, output + column, receive(column));
    });
  }

  __device__ __forceinline__ void prefetch(int) const {}
};

// Residual add, RMSNorm and quantisation.
template <class T>
struct Norm {
  static constexpr int N = formats::kVectorValues<T>;

  const Args& args;

  template <class Team, class Receive>
  __device__ __forceinline__ void finish(Team& team, int row, Receive receive) const {
    const NormOperands& io = args.norm;
    const int vectors = args.plan.vectors;
    const int64_t start = int64_t{row} * vectors;
    typename Team::template Stash<uint4> stash(args, io.residual_out + start);
    typename Team::Squares squares;
    // A spread team has registers for the gain, and time to load it while the data is on its way.
    float gain[N];
    const auto fetch_gain = [&](uint32_t column) {
      load_gain<T>(io.gamma, io.gamma_is_float, column, io.gain_center, gain);
    };
    const auto write = [&](uint4* tensor, uint32_t column, uint4 vector) {
      write_once<Team>(args.plan, tensor + start + column, vector);
    };
    float scale = io.scale_tensor ? *io.scale_tensor : io.scale;

    team.each(vectors, [&](uint32_t column) {
      const uint4 residual =
          io.residual ? read_once<Team>(args.plan, io.residual + start + column) : uint4{};
      if constexpr (Team::kIsSpread) fetch_gain(column);
      const uint4 sum = receive(column);
      const uint4 rounded = add_vectors<T>(sum, residual);
      if (io.sum_out) write(io.sum_out, column, sum);
      if (io.residual_out) write(io.residual_out, column, rounded);
      stash[column] = rounded;
      float values[N];
      formats::unpack<T>(rounded, values);
      squares.add(column, sum_of_squares(values));
    });
    const float factor = inverse_rms(args.plan, team.sum(squares), io.eps);

    const auto normalize = [&](uint32_t column) {
      if constexpr (!Team::kIsSpread) fetch_gain(column);
      float values[N];
      formats::unpack<T>(stash[column], values);
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] = values[j] * factor * gain[j];
      return formats::pack<T>(values);
    };
    if (io.quantizer == Quantizer::kNone) {
      team.each(vectors, [&](uint32_t column) { write(io.norm_out, column, normalize(column)); });
      return;
    }

    if (io.quantizer == Quantizer::kRowFp8) {
      uint32_t amax = 0;
      team.each(vectors, [&](uint32_t column) {
        float values[N];
        formats::unpack<T>(normalize(column), values);
        amax = max(amax, __float_as_uint(formats::shared_amax(values, 1)));
      });
      scale = row_fp8_scale(team.max(__uint_as_float(amax)));
    }
    // Whole warps, because the quantisers shuffle.
    team.each(ceil_div(vectors, kWarpSize) * kWarpSize, [&](uint32_t column) {
      const uint4 normed = column < vectors ? normalize(column) : uint4{};
      if (io.norm_out && column < vectors) write(io.norm_out, column, normed);
      float values[N];
      formats::unpack<T>(normed, values);
      QuantizedRow<N>{io, args.plan, row, scale}.store(column, values);
    });
  }

  __device__ __forceinline__ void prefetch(int row) const {
    const uint32_t vectors = args.plan.vectors;
    if (args.norm.residual) prefetch_row(args.norm.residual + int64_t{row} * vectors, vectors);
  }
};

// Normalises the row, gates it into an FP32 residual, and normalises that.
template <class T>
struct DualNorm {
  static constexpr int N = formats::kVectorValues<T>;

  const Args& args;

  template <class Team, class Receive>
  __device__ __forceinline__ void finish(Team& team, int row, Receive receive) const {
    const DualNormOperands& io = args.dual_norm;
    const int vectors = args.plan.vectors;
    const int64_t start = int64_t{row} * vectors;
    struct alignas(uint4) Floats {
      float values[N];
    };
    typename Team::template Stash<Floats> stash(args, io.residual_out + start * (N / 4));
    // A spread team has registers for these, and time to load them while the data is on its way.
    float residual[N], alpha[N], beta[N], gain[N];
    const auto fetch_gates = [&](uint32_t column) {
      load_floats(io.residual, start + column, residual);
      load_floats(io.alpha, column, alpha);
      load_floats(io.beta, column, beta);
    };
    const auto fetch_gain = [&](uint32_t column) {
      load_gain<T>(io.next_weight, false, column, io.next_gain_center, gain);
    };

    typename Team::Squares branch_squares, squares;
    team.each(vectors, [&](uint32_t column) {
      if constexpr (Team::kIsSpread) fetch_gates(column), fetch_gain(column);
      float post_gain[N];
      if (io.post_weight)
        load_gain<T>(io.post_weight, false, column, io.post_gain_center, post_gain);
      Floats branch;
      formats::unpack<T>(receive(column), branch.values);
      if (io.post_weight) {
#pragma unroll
        for (int j = 0; j < N; ++j) branch.values[j] *= post_gain[j];
      }
      stash[column] = branch;
      branch_squares.add(column, sum_of_squares(branch.values));
    });
    float factor = inverse_rms(args.plan, team.sum(branch_squares), io.post_eps);

    team.each(vectors, [&](uint32_t column) {
      if constexpr (!Team::kIsSpread) fetch_gates(column);
      Floats kept = stash[column];
      float (&values)[N] = kept.values;
#pragma unroll
      for (int j = 0; j < N; ++j) {
        values[j] = __fmul_rn(alpha[j], residual[j]) + __fmul_rn(beta[j] * values[j], factor);
      }
      store_floats(io.residual_out, start + column, values);
      stash[column] = kept;
      squares.add(column, sum_of_squares(values));
    });
    factor = inverse_rms(args.plan, team.sum(squares), io.next_eps);

    team.each(vectors, [&](uint32_t column) {
      if constexpr (!Team::kIsSpread) fetch_gain(column);
      Floats kept = stash[column];
#pragma unroll
      for (int j = 0; j < N; ++j) kept.values[j] = kept.values[j] * factor * gain[j];
      write_once<Team>(args.plan, io.norm_out + start + column, formats::pack<T>(kept.values));
    });
  }

  __device__ __forceinline__ void prefetch(int) const {}  // Fetching FP32 rows early is slower.
};

}  // namespace allreduce
