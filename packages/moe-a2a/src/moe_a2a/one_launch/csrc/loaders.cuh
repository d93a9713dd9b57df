// The warps that fill the stages: weights by the copy engine, and rows from wherever they lie.
//
// Rows are gathered straight from where they arrived, so a token that several experts of a rank
// need is neither sent nor stored twice.
#pragma once

#include "block.cuh"

namespace moe_a2a::one_launch {

// Weights are addressed in groups of rows: 8, or a run of gate rows and one of up rows. A box takes
// one run from each of its groups, so in shared memory gate and up always lie apart. Where a size
// is no multiple of 128, the last box has other rows too, whose sums nobody keeps.
__device__ __forceinline__ int3 corner_of(const Args& args, const Tile& tile, int box) {
  const int rows = args.weight_rows(tile.bank(args), tile.gemm), run = tile.run(args);
  const int row = tile.expert * rows + tile.weight_row(args, box, 0);
  return {0, run * box, row >> (run == 0 ? 3 : __ffs(run))};
}

// A warp copies the scales of a tile's 256 weight rows. They are too narrow for the copy engine.
template <class P>
class GroupScaleLoader {
 public:
  __device__ GroupScaleLoader(const Args& args, const Tile& tile) {
    const Bank& bank = tile.bank(args);
    const int rows = args.weight_rows(bank, tile.gemm), depth = args.depth(bank, tile.gemm);
    pitch_ = depth * kBytes / kBlock, is_ragged_ = depth % kBlock != 0;
    scales_ =
        static_cast<const char*>(bank.scales[tile.gemm]) + int64_t{tile.expert} * rows * pitch_;
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int row = tile.weight_row(args, i / 4, i % 4 * kWarpSize + lane());
      starts_[i] = min(row, rows - 1) * pitch_;
    }
    // The small copies then wait for L2 only. Interleaved boxes lie within the tile's 256 rows.
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      const int first =
          tile.run(args) == 0 ? tile.weight_row(args, box, 0) : (2 * tile.column + box) * kBlock;
      if (kBytes > 0 && lane() == 0 && first < rows) {
        ptx::bulk_prefetch_to_l2(scales_ + first * pitch_, min(rows - first, kBlock) * pitch_);
      }
    }
  }

  __device__ __forceinline__ void copy(int step, Scales<P>& scales) const {
    if (P::kIsFp8 || !is_ragged_) {
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i) {
        copy_words<kWholeBytes>(&scales.groups[i * kWarpSize + lane()], first_word(i, step));
      }
    } else {
      // A row may begin in the middle of a word. Beyond its end, the scales are zero.
#pragma unroll
      for (int i = 0; i < 2 * kRowsPerLane; ++i) {
        const int word = first_word(i / 2, step) + i % 2 * 4, left = starts_[i / 2] + pitch_ - word;
        uint32_t* words = reinterpret_cast<uint32_t*>(&scales.groups[i / 2 * kWarpSize + lane()]);
        copy_words<4>(words + i % 2, left > 0 ? word : 0, min(max(left, 0), 4));
      }
    }
  }

 private:
  static constexpr int kBytes = P::Weights::kScaleBytes, kWholeBytes = kBytes < 4 ? 4 : kBytes;
  static constexpr int kRowsPerLane = 2 * kBlock / kWarpSize;

  __device__ __forceinline__ int first_word(int i, int step) const {
    return (starts_[i] + step * kBytes) & ~3;
  }

  template <int kSize>
  __device__ __forceinline__ void copy_words(void* target, uint32_t offset,
                                             int read = kSize) const {
    asm volatile(
        "cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(ptx::shared_address(target)),
        "l"(scales_ + offset), "n"(kSize), "r"(read)
        : "memory");
  }

  const char* scales_;
  int pitch_, starts_[kRowsPerLane];
  bool is_ragged_;
};

template <class P>
__device__ __forceinline__ void load_tile_weights(const Args& args, const Tile& tile,
                                                  Turn<kStages>& stage) {
  // Late enough that idle blocks get the next tickets, and early enough to hide the drawing.
  constexpr int kStepsOfNotice = 5;
  Shared& block = shared();
  const TensorMap* map = &args.weights[tile.is_shared()][tile.gemm];
  const int steps = steps_of<P>(args.depth(tile.bank(args), tile.gemm));
  const uint64_t policy = ptx::l2_policy(tile.has_sole_use);
  const GroupScaleLoader<P> group_scales(args, tile);
  int3 corners[] = {corner_of(args, tile, 0), corner_of(args, tile, 1)};
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++stage.count) {
    stage.await_last(block.drained);
    uint64_t* filled = &block.filled[stage.place()];
    if (kWeightThreads == 1 || lane() == 0) {
      Operands<P>& operands = block.operands[stage.place()].of<P>();
      ptx::mbarrier_arrive_expecting(filled, sizeof(operands.weights));
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        corners[box].x = step * P::kWeightBytes;
        ptx::load_box(operands.weights[2 * box], map, corners[box], filled, policy);
      }
      if (step == max(steps - kStepsOfNotice, 0)) ptx::mbarrier_arrive(&block.wants_tile);
    }
    if constexpr (kWeightThreads > 1) {
      __syncwarp();
      if constexpr (P::Weights::kScaleBytes > 0) {
        group_scales.copy(step, block.scales[stage.place()].of<P>());
      }
      ptx::mbarrier_arrive_after_copies(filled);
    }
  }
}

// kWeightThreads run this.
__device__ __forceinline__ void load_weights(const Args& args) {
  Turn<kStages> stage;
  for (Turn<kPostedTiles> turn;; ++turn.count) {
    turn.await(shared().posted);
    const Tile& tile = shared().tiles[turn.place()];
    if (tile.gemm == kGemms) return;
    with_product(tile.is_shared(),
                 [&](auto product) { load_tile_weights<decltype(product)>(args, tile, stage); });
  }
}

// The block scales, one per step, of a quarter of the tile's weights.
__device__ __forceinline__ const float* block_scales_of(const Args& args, const Tile& tile,
                                                        int quarter) {
  const Bank& bank = tile.bank(args);
  const uint32_t blocks = args.weight_rows(bank, tile.gemm) / uint32_t{kBlock};
  const uint32_t steps = args.depth(bank, tile.gemm) / uint32_t{kBlock};
  const uint32_t block = tile.weight_row(args, quarter / 2, quarter % 2 * 64) / uint32_t{kBlock};
  return static_cast<const float*>(bank.scales[tile.gemm]) +
         (tile.expert * blocks + min(block, blocks - 1)) * steps;
}

// Eight neighbours copy one line of a row.
template <class P>
__device__ __forceinline__ void load_tile_rows(const Args& args, const Tile& tile,
                                               Turn<kStages>& stage) {
  constexpr int kAtOnce = kRowThreads / kLineVectors;
  Shared& block = shared();
  const int thread = threadIdx.x % kRowThreads;
  const int vector = thread % kLineVectors, first_row = thread / kLineVectors;
  const int rows = tile.rows, steps = steps_of<P>(args.depth(tile.bank(args), tile.gemm));
  const float* block_scales = block_scales_of(args, tile, thread % 4);
  uint32_t lines[P::kUnitRows / kAtOnce], scale_lines[kTileRows / kRowThreads];
#pragma unroll
  for (int i = 0; i < P::kUnitRows / kAtOnce; ++i) lines[i] = tile.lines[first_row + i * kAtOnce];
#pragma unroll
  for (int i = 0; i < kTileRows / kRowThreads; ++i) {
    scale_lines[i] = tile.lines[thread + i * kRowThreads] + steps;
  }
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++stage.count) {
    stage.await_last(block.drained);
    const char* values =
        args.memory + (step * P::kRowLines * kLineVectors + vector) * sizeof(uint4);
    Operands<P>& operands = block.operands[stage.place()].of<P>();
#pragma unroll
    for (int i = 0; i < P::kUnitRows / kAtOnce; ++i) {
      const char* source = ptx::lines_after(values, lines[i]);
#pragma unroll
      for (int line = 0; line < P::kRowLines; ++line) {
        ptx::copy_async_if(i * kAtOnce < rows - first_row,
                           &operands.rows[line][first_row][vector ^ first_row] + i * kRowThreads,
                           source + line * kLineBytes);
      }
    }
    Scales<P>& scales = block.scales[stage.place()].of<P>();
    if constexpr (P::kIsFp8) {
#pragma unroll
      for (int i = 0; i < kTileRows / kRowThreads; ++i) {
        ptx::copy_async_if(i * kRowThreads < rows - thread, &scales.rows[thread + i * kRowThreads],
                           ptx::lines_after(args.memory + step * sizeof(float), scale_lines[i]));
      }
    }
    if constexpr (P::Weights::kHasBlockScales) {
      ptx::copy_async_if(thread < 4, scales.blocks + thread, block_scales + step);
    }
    ptx::mbarrier_arrive_after_copies(&block.filled[stage.place()]);
  }
}

// kRowThreads run this.
__device__ __forceinline__ void load_rows(const Args& args) {
  Turn<kStages> stage;
  for (Turn<kPostedTiles> turn;; ++turn.count) {
    turn.await(shared().ready);
    const Tile& tile = shared().tiles[turn.place()];
    if (tile.gemm == kGemms) return;
    with_product(tile.is_shared(),
                 [&](auto product) { load_tile_rows<decltype(product)>(args, tile, stage); });
  }
}

}  // namespace moe_a2a::one_launch
