// The order of a rank's tiles, and the warp that draws them for its block.
//
// All blocks draw tickets from one counter. The tiles of the second GEMM follow those of the first
// at a distance, so results leave while other experts still run. A tile waits only for peers and
// for lower tickets, and a block takes its tickets in order, so the lowest can always go on.
#pragma once

#include "flags.cuh"

namespace moe_a2a::one_launch {

// The GEMMs take turns of so many units, and so many of an expert's units share their weights.
constexpr uint32_t kTurnUnits = 8;

struct Numbered {
  Gemm gemm;
  uint32_t index;
};

__device__ __forceinline__ Numbered tile_of_ticket(const Shape& shape, uint32_t units,
                                                   uint32_t ticket) {
  const uint32_t across_first = shape.column_tiles(kFirst), across = shape.column_tiles(kSecond);
  // Units that share weights may straddle two turns, and every block may hold two tiles.
  const uint32_t lead = 2 * (kTurnUnits * across_first + gridDim.x);
  uint32_t firsts_before = ticket;
  bool is_turn_of_first = true;
  if (ticket >= lead) {
    const uint32_t period = kTurnUnits * (across_first + across);
    const int into_turn = (ticket - lead) % period - kTurnUnits * across;
    is_turn_of_first = into_turn >= 0;
    firsts_before = lead + (ticket - lead) / period * kTurnUnits * across_first + max(into_turn, 0);
  }
  if (is_turn_of_first && firsts_before < units * across_first) return {kFirst, firsts_before};
  const uint32_t index = ticket - min(firsts_before, units * across_first);
  return {index < units * across ? kSecond : kGemms, index};
}

__device__ __forceinline__ uint32_t units_of_rank(const Args& args) {
  return shared().first_units[args.shape.experts_of(args.rank)];
}

__device__ __forceinline__ uint32_t* progress_of(const Args& args, int unit) {
  return args.local<uint32_t>(args.regions.progress) + unit;
}

// A whole warp runs this. Lane 0 alone follows the block's other warps.
class Scheduler {
 public:
  __device__ explicit Scheduler(const Args& args) : args_(args), shape_(args.shape) {}

  __device__ __forceinline__ void run() {
    uint32_t ticket = draw();
    is_sound_ = await_all_ranks(args_, kRoutes);
    count_units();
    while (post(__shfl_sync(kWholeWarp, ticket, 0))) {
      const uint32_t parity = posted_.count++ % 2;
      retire_until([&] {
        return posted_.count - retired_.count < kPostedTiles &&
               ptx::mbarrier_test(&shared().wants_tile, parity);
      });
      ticket = draw();
    }
    retire_until([&] { return retired_.count == posted_.count; });
  }

 private:
  __device__ __forceinline__ uint32_t draw() const {
    return lane() == 0 ? atomicAdd(&args_.control().tickets, 1) : 0;
  }

  __device__ __forceinline__ void count_units() const {
    Shared& block = shared();
    const uint4* starts = args_.local<uint4>(args_.regions.starts);
#pragma unroll 4
    for (int i = lane(); 4 * i < shape_.ranks * shape_.starts_pitch; i += kWarpSize) {
      reinterpret_cast<uint4*>(block.starts)[i] = starts[i];
    }
    __syncwarp();
    const int experts = shape_.experts_of(args_.rank);
    uint32_t units = 0;
#pragma unroll 1
    for (int expert = lane(); expert - lane() <= experts; expert += kWarpSize) {
      uint32_t rows = 0;
      if (expert < experts) {
        for (int source = 0; source < shape_.ranks && is_sound_; ++source) {
          const uint32_t* start = &block.starts[source * shape_.starts_pitch + expert];
          rows += start[1] - start[0];
        }
        block.expert_rows[expert] = rows;
        if (blockIdx.x == 0)
          atomicAdd(reinterpret_cast<unsigned long long*>(args_.load + expert), rows);
      }
      const uint32_t first_unit = running_sum(ceil_div<uint32_t>(rows, kTileRows), units);
      if (expert <= experts) block.first_units[expert] = first_unit;
    }
    __syncwarp();
  }

  // False if this ticket ends the block's work.
  __device__ __forceinline__ bool post(uint32_t ticket) {
    Tile& tile = shared().tiles[posted_.place()];
    const auto [gemm, index] = tile_of_ticket(shape_, is_sound_ ? units_of_rank(args_) : 0, ticket);
    if (lane() == 0) tile.gemm = gemm;
    const uint32_t first_row = gemm == kGemms ? 0 : place(tile, gemm, index);
    posted_.signal(shared().posted);
    if (gemm != kGemms) {
      list_rows(tile, first_row);
      await_rows(tile);
    }
    // After a failure too: the tile then reads stale rows, and its results are never announced.
    posted_.signal(shared().ready);
    return gemm != kGemms;
  }

  // Units vary fastest, so blocks that run together read the same weights. Returns how many of the
  // expert's rows come before the tile's.
  __device__ __forceinline__ uint32_t place(Tile& tile, Gemm gemm, uint32_t index) const {
    const Shared& block = shared();
    const uint32_t across = shape_.column_tiles(gemm), experts = shape_.experts_of(args_.rank);
    uint32_t earlier = 0;
#pragma unroll 1
    for (uint32_t other = lane(); other < experts; other += kWarpSize) {
      earlier += block.first_units[other + 1] * across <= index;
    }
    const uint32_t expert = __reduce_add_sync(kWholeWarp, earlier);
    const uint32_t first_unit = block.first_units[expert], rows = block.expert_rows[expert];
    const uint32_t units = block.first_units[expert + 1] - first_unit;
    index -= first_unit * across;
    const uint32_t units_before = index / (kTurnUnits * across) * kTurnUnits;
    const uint32_t sharing = min(kTurnUnits, units - units_before);
    index -= units_before * across;
    const uint32_t unit = units_before + index % sharing;
    const uint32_t first_row = unit * kTileRows;
    if (lane() == 0) {
      tile.expert = expert, tile.unit = first_unit + unit, tile.column = index / sharing;
      tile.rows = min(kTileRows, rows - first_row);
      tile.has_sole_use = units == 1;
    }
    return first_row;
  }

  // An expert's rows are its parts of the sources' lists, one after another.
  __device__ __forceinline__ void list_rows(Tile& tile, uint32_t first_row) const {
    constexpr int kRowsPerLane = kTileRows / kWarpSize;
    const uint32_t list_length = shape_.capacity * shape_.most_picks;
    uint32_t found[kRowsPerLane] = {};  // The source, and the place in its list.
    uint32_t row = first_row + lane();  // From the start of the source's part.
#pragma unroll 2
    for (uint32_t source = 0; source < shape_.ranks; ++source) {
      const uint32_t* start = &shared().starts[source * shape_.starts_pitch + tile.expert];
      const uint32_t count = start[1] - start[0];
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i) {
        const uint32_t within = row + i * kWarpSize;
        if (within < count) found[i] = source << kOwnerShift | (start[0] + within);
      }
      row -= count;
    }
    const uint32_t* lists = args_.local<uint32_t>(args_.regions.lists);
    uint32_t picks[kRowsPerLane];
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      picks[i] = lists[(found[i] >> kOwnerShift) * list_length + found[i] % (1 << kOwnerShift)];
    }
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const uint32_t index = i * kWarpSize + lane(), source = found[i] >> kOwnerShift;
      const uint32_t token = source * shape_.capacity + picks[i] / shape_.most_picks;
      const uint32_t received = args_.regions.rows / kLineBytes + token * shape_.row_lines;
      tile.lines[index] = tile.gemm == kFirst ? received : inner_line(args_, tile.unit, index);
      tile.homes[index] = source << kOwnerShift | picks[i];
    }
  }

  __device__ __forceinline__ void await_rows(const Tile& tile) {
    if (tile.gemm == kSecond) {
      bool arrived = true;
      if (lane() == 0) {
        // The tiles awaited may be this block's own.
        arrived = patient_watchdog(args_).wait({args_.rank, kRows, shared().round}, [&] {
          retire();
          return ptx::ld_acquire_gpu(progress_of(args_, tile.unit)) == shape_.column_tiles(kFirst);
        });
      }
      is_sound_ = __all_sync(kWholeWarp, arrived);
    } else if (tile.expert >= shape_.early_experts && !has_all_rows_) {
      is_sound_ = has_all_rows_ = await_all_ranks(args_, kRows);
    }
  }

  // Frees the oldest tile if it is finished. Releasing it here spares the math warps the wait.
  __device__ __forceinline__ void retire() {
    if (retired_.count == posted_.count) return;
    if (!ptx::mbarrier_test(&shared().finished[retired_.place()], retired_.parity())) return;
    const Tile& tile = shared().tiles[retired_.place()];
    if (tile.gemm == kFirst) ptx::add_release_gpu(progress_of(args_, tile.unit), 1);
    ++retired_.count;
  }

  template <class Condition>
  __device__ __forceinline__ void retire_until(Condition condition) {
    if (lane() == 0) {
      for (; !condition(); retire()) __nanosleep(40);
    }
    __syncwarp();
  }

  const Args& args_;
  const Shape& shape_;
  Turn<kPostedTiles> posted_, retired_;
  bool is_sound_ = true;
  bool has_all_rows_ = false;
};

}  // namespace moe_a2a::one_launch
