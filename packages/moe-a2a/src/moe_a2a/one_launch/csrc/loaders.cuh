// The warps that fill the stages: weights by the copy engine, and rows from wherever they lie.
//
// Rows are gathered straight from where they arrived, so a token that several experts of a rank
// need is neither sent nor stored twice.
#pragma once

#include "block.cuh"

namespace moe_a2a::one_launch {

// Weights are addressed in groups of rows: 8, or 16 where 8 gate rows and 8 up rows alternate. A
// box takes 8 rows from each of 16 groups, so in shared memory gate and up always lie apart.
__device__ __forceinline__ int3 corner_of(const Args& args, const Tile& tile, int box) {
  const Shape& shape = args.shape;
  if (tile.gemm == kSecond) {
    return {0, 0, tile.expert * (shape.hidden / 8) + (2 * tile.column + box) * 16};
  }
  const int groups = shape.intermediate / 8;
  if (args.interleaved) return {0, 8 * box, tile.expert * groups + tile.column * 16};
  return {0, 0, (2 * tile.expert + box) * groups + tile.column * 16};
}

// One thread runs this.
__device__ __forceinline__ void load_weights(const Args& args) {
  // Late enough that idle blocks get the next tickets, and early enough to hide the drawing.
  constexpr int kStepsOfNotice = 3;
  Shared& block = shared();
  Turn<kStages> stage;
  for (Turn<kPostedTiles> turn;; ++turn.count) {
    turn.await(block.posted);
    const Tile& tile = block.tiles[turn.place()];
    if (tile.gemm == kGemms) return;
    const TensorMap* map = &args.weights[tile.gemm];
    const int depth = args.shape.depth(tile.gemm);
    const uint64_t policy = ptx::l2_policy(tile.has_sole_use);
    int3 corners[] = {corner_of(args, tile, 0), corner_of(args, tile, 1)};
#pragma unroll 1
    for (int done = 0; done < depth; done += kBlock, ++stage.count) {
      stage.await_last(block.drained);
      uint64_t* filled = &block.filled[stage.place()];
      ptx::mbarrier_arrive_expecting(filled, sizeof(Operands::weights));
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        corners[box].x = done;
        ptx::load_box(block.operands[stage.place()].weights[2 * box], map, corners[box], filled,
                      policy);
      }
      if (done == max(depth - kStepsOfNotice * kBlock, 0)) ptx::mbarrier_arrive(&block.wants_tile);
    }
  }
}

// The scales, one a step, of a quarter of the tile's weights.
__device__ __forceinline__ const float* weight_scales_of(const Args& args, const Tile& tile,
                                                         int quarter) {
  const int hidden = args.shape.hidden / kBlock, inner = args.shape.intermediate / kBlock;
  if (tile.gemm == kSecond) {
    const int row = tile.expert * hidden + min(2 * tile.column + quarter / 2, hidden - 1);
    return args.weight_scales[kSecond] + row * inner;
  }
  const int row =
      args.interleaved ? 2 * tile.column + quarter % 2 : quarter / 2 * inner + tile.column;
  return args.weight_scales[kFirst] + (2 * tile.expert * inner + row) * hidden;
}

// kRowThreads run this. Eight neighbours copy one row's line.
__device__ __forceinline__ void load_rows(const Args& args) {
  constexpr int kAtOnce = kRowThreads / kLineVectors;
  Shared& block = shared();
  const int thread = threadIdx.x % kRowThreads;
  const int vector = thread % kLineVectors, first_row = thread / kLineVectors;
  Turn<kStages> stage;
  for (Turn<kPostedTiles> turn;; ++turn.count) {
    turn.await(block.ready);
    const Tile& tile = block.tiles[turn.place()];
    if (tile.gemm == kGemms) return;
    const int rows = tile.rows, steps = args.shape.depth(tile.gemm) / kBlock;
    const float* weight_scales = weight_scales_of(args, tile, thread % 4);
    uint32_t lines[kTileRows / kAtOnce], scale_lines[kTileRows / kRowThreads];
#pragma unroll
    for (int i = 0; i < kTileRows / kAtOnce; ++i) lines[i] = tile.lines[first_row + i * kAtOnce];
#pragma unroll
    for (int i = 0; i < kTileRows / kRowThreads; ++i) {
      scale_lines[i] = tile.lines[thread + i * kRowThreads] + steps;
    }
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++stage.count) {
      stage.await_last(block.drained);
      const char* values = args.memory + (step * kLineVectors + vector) * sizeof(uint4);
      uint4* target = &block.operands[stage.place()].rows[first_row][vector ^ first_row];
#pragma unroll
      for (int i = 0; i < kTileRows / kAtOnce; ++i) {
        ptx::copy_async_if(i * kAtOnce < rows - first_row, target + i * kRowThreads,
                           ptx::lines_after(values, lines[i]));
      }
      Scales& scales = block.scales[stage.place()];
#pragma unroll
      for (int i = 0; i < kTileRows / kRowThreads; ++i) {
        ptx::copy_async_if(i * kRowThreads < rows - thread, &scales.rows[thread + i * kRowThreads],
                           ptx::lines_after(args.memory + step * sizeof(float), scale_lines[i]));
      }
      ptx::copy_async_if(thread < 4, scales.weights + thread, weight_scales + step);
      ptx::mbarrier_arrive_after_copies(&block.filled[stage.place()]);
    }
  }
}

}  // namespace moe_a2a::one_launch
