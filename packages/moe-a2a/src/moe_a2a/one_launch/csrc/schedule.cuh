// The warp that draws a block's tiles, in the order of order.cuh, and waits for what they need.
//
// All blocks draw tickets from one counter. A tile waits only for peers and for lower tickets, and
// a block takes its tickets in order, so the lowest can always go on.
//
// The activations lie in a ring. A unit's first GEMM waits until the second GEMM has finished with
// the unit that had its room before.
//
// The shared expert needs no peer. Its first GEMM has the lowest tickets, and so fills the wait for
// the routes. Its second has the highest, and runs while the last results travel.
#pragma once

#include "flags.cuh"

namespace moe_a2a::one_launch {

__device__ __forceinline__ uint32_t routed_units(const Args& args) {
  return shared().first_units[args.shape.experts_of(args.rank)];
}

__device__ __forceinline__ uint32_t shared_units(const Args& args) {
  return kHasSharedExpert ? ceil_div<uint32_t>(args.picks.tokens, OfShared::kUnitRows) : 0;
}

// The shared expert's counters come first.
__device__ __forceinline__ uint32_t* progress_of(const Args& args, const Tile& tile) {
  return args.local<uint32_t>(args.regions.progress) + tile.unit +
         (tile.is_shared() ? 0 : shared_units(args));
}

// A whole warp runs this. Lane 0 alone follows the block's other warps.
class Scheduler {
 public:
  __device__ explicit Scheduler(const Args& args) : args_(args), shape_(args.shape) {}

  __device__ __forceinline__ void run() {
    uint32_t ticket = draw();
    if constexpr (kHasSharedExpert) {
      for (; is_sound_ && uniform(ticket) < shared_tiles(kFirst); ticket = draw_next()) {
        post({kFirst, static_cast<uint32_t>(uniform(ticket))}, true);
      }
    }
    const Arrival routes = await_all_ranks(args_, kRoutes);
    is_sound_ &= routes.is_sound, has_all_rows_ = routes.covers_rows;
    count_units();
    while (post_ticket(uniform(ticket) - shared_tiles(kFirst))) ticket = draw_next();
    retire_until([&] { return retired_.count == posted_.count; });
  }

 private:
  __device__ __forceinline__ uint32_t draw() const {
    return lane() == 0 ? atomicAdd(&args_.control().tickets, 1) : 0;
  }

  // Once the tile that was just posted is nearly loaded.
  __device__ __forceinline__ uint32_t draw_next() {
    const uint32_t parity = posted_.count++ % 2;
    retire_until([&] {
      return posted_.count - retired_.count < kPostedTiles &&
             ptx::mbarrier_test(&shared().wants_tile, parity);
    });
    return draw();
  }

  __device__ __forceinline__ uint32_t shared_tiles(Gemm gemm) const {
    return shared_units(args_) * args_.column_tiles(args_.banks[1], gemm);
  }

  // Of one unit.
  __device__ __forceinline__ uint32_t routed_tiles(Gemm gemm) const {
    return args_.column_tiles(args_.banks[0], gemm);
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
      const uint32_t first_unit = running_sum(ceil_div<uint32_t>(rows, OfRouted::kUnitRows), units);
      if (expert <= experts) block.first_units[expert] = first_unit;
    }
    __syncwarp();
  }

  // False if this ticket ends the block's work.
  __device__ __forceinline__ bool post_ticket(uint32_t ticket) {
    const TileOrder order = {routed_tiles(kFirst), routed_tiles(kSecond), gridDim.x,
                             is_sound_ ? routed_units(args_) : 0};
    const Numbered tile = order.tile_of(ticket);
    const bool is_shared = is_sound_ && tile.gemm == kGemms && tile.index < shared_tiles(kSecond);
    post({is_shared ? kSecond : tile.gemm, tile.index}, is_shared);
    return is_shared || tile.gemm != kGemms;
  }

  __device__ __forceinline__ void post(Numbered numbered, bool is_shared) {
    Tile& tile = shared().tiles[posted_.place()];
    const auto [gemm, index] = numbered;
    if (lane() == 0) tile.gemm = gemm;
    if (kHasSharedExpert && lane() == 0) tile.of_shared_expert = is_shared;
    const uint32_t unit = gemm == kGemms ? 0 : place(tile, gemm, index, is_shared);
    posted_.signal(shared().posted);
    if (gemm != kGemms) {
      is_shared ? list_own_tokens(tile, unit) : list_rows(tile, unit);
      await_rows(tile);
    }
    // After a failure too: the tile then reads stale rows, and its results are never announced.
    posted_.signal(shared().ready);
  }

  // Returns which of the expert's units the tile has.
  __device__ __forceinline__ uint32_t place(Tile& tile, Gemm gemm, uint32_t index,
                                            bool is_shared) const {
    const Shared& block = shared();
    const uint32_t across = args_.column_tiles(args_.banks[is_shared], gemm);
    uint32_t expert = 0, first_unit = 0, rows = args_.picks.tokens, units = shared_units(args_);
    if (!is_shared) {
      const uint32_t experts = shape_.experts_of(args_.rank);
      uint32_t earlier = 0;
#pragma unroll 1
      for (uint32_t other = lane(); other < experts; other += kWarpSize) {
        earlier += block.first_units[other + 1] * across <= index;
      }
      expert = __reduce_add_sync(kWholeWarp, earlier);
      first_unit = block.first_units[expert], rows = block.expert_rows[expert];
      units = block.first_units[expert + 1] - first_unit;
    }
    const auto [unit, column] = place_tile(index - first_unit * across, units, across);
    const uint32_t unit_rows = is_shared ? OfShared::kUnitRows : OfRouted::kUnitRows;
    if (lane() == 0) {
      tile.expert = expert, tile.unit = first_unit + unit, tile.column = column;
      tile.room = is_shared ? unit : (first_unit + unit) % shape_.ring_units;
      tile.rows = min(unit_rows, rows - unit * unit_rows);
      tile.has_sole_use = units == 1;
    }
    return unit;
  }

  // `token` counts in the bank's region of rows.
  __device__ __forceinline__ static void set_row(Tile& tile, const Bank& bank, uint32_t index,
                                                 uint32_t token, uint32_t home) {
    const uint32_t received = bank.rows / kLineBytes + token * bank.row_lines;
    tile.lines[index] = tile.gemm == kFirst ? received : inner_line(bank, tile.room, index);
    tile.homes[index] = home;
  }

  __device__ __forceinline__ void list_own_tokens(Tile& tile, uint32_t unit) const {
#pragma unroll 1
    for (uint32_t index = lane(); index < kTileRows; index += kWarpSize) {
      const uint32_t token = unit * OfShared::kUnitRows + index;
      set_row(tile, args_.banks[1], index, token,
              args_.rank << kOwnerShift | shared_result(shape_, token));
    }
  }

  __device__ __forceinline__ void list_rows(Tile& tile, uint32_t unit) const {
    const uint32_t all_rows = uniform(shared().expert_rows[tile.expert]);
    if (all_rows <= kWarpSize) return look_up(tile, {static_cast<uint32_t>(lane())});
    uint32_t rows[OfRouted::kUnitRows / kWarpSize];
#pragma unroll
    for (int i = 0; i < OfRouted::kUnitRows / kWarpSize; ++i) {
      rows[i] = row_of(all_rows, OfRouted::kUnitRows, unit, i * kWarpSize + lane());
    }
    look_up(tile, rows);
  }

  // An expert's rows are its parts of the sources' lists, one after another from the next rank on.
  template <int kRowsPerLane>
  __device__ __forceinline__ void look_up(Tile& tile,
                                          const uint32_t (&of_expert)[kRowsPerLane]) const {
    uint32_t found[kRowsPerLane] = {};  // The source, and the place in its list.
    uint32_t rows[kRowsPerLane];        // From the start of the source's part.
    memcpy(rows, of_expert, sizeof(rows));
#pragma unroll 2
    for (uint32_t after = args_.rank + 1; after <= args_.rank + shape_.ranks; ++after) {
      const uint32_t source = min(after, after - shape_.ranks);
      const uint32_t* start = &shared().starts[source * shape_.starts_pitch + tile.expert];
      const uint32_t count = start[1] - start[0];
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i) {
        if (rows[i] < count) found[i] = source << kOwnerShift | (start[0] + rows[i]);
        rows[i] -= count;
      }
    }
    const uint32_t* lists = args_.local<uint32_t>(args_.regions.lists);
    uint32_t picks[kRowsPerLane];
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      picks[i] =
          lists[(found[i] >> kOwnerShift) * shape_.list_pitch + found[i] % (1 << kOwnerShift)];
    }
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const uint32_t index = i * kWarpSize + lane(), source = found[i] >> kOwnerShift;
      const uint32_t token = picks[i] >> kPickBits, pick = picks[i] % (1 << kPickBits);
      set_row(tile, args_.banks[0], index, source * shape_.capacity + token,
              source << kOwnerShift | (token * shape_.most_picks + pick));
    }
  }

  __device__ __forceinline__ void await_rows(const Tile& tile) {
    const uint32_t* progress = progress_of(args_, tile);
    if (tile.gemm == kSecond) {
      await_tiles(progress, args_.column_tiles(tile.bank(args_), kFirst));
    } else if (tile.is_shared()) {
      is_sound_ = await_own_routes(args_);
    } else {
      if (tile.expert >= shape_.early_experts && !has_all_rows_) {
        is_sound_ = has_all_rows_ = await_all_ranks(args_, kRows).is_sound;
      }
      if (tile.unit >= shape_.ring_units) {
        await_tiles(progress - shape_.ring_units, routed_tiles(kFirst) + routed_tiles(kSecond));
      }
    }
  }

  // They may be this block's own.
  __device__ __forceinline__ void await_tiles(const uint32_t* progress, uint32_t tiles) {
    bool arrived = true;
    if (lane() == 0) {
      arrived = patient_watchdog(args_).wait({args_.rank, kRows, shared().round}, [&] {
        retire();
        return ptx::ld_acquire_gpu(progress) >= tiles;
      });
    }
    is_sound_ &= __all_sync(kWholeWarp, arrived);
  }

  // Only such tiles are counted, so no count comes after the round has been closed.
  __device__ __forceinline__ bool is_awaited(const Tile& tile) const {
    if (tile.gemm == kFirst) return true;
    return !tile.is_shared() && tile.unit + shape_.ring_units < routed_units(args_);
  }

  // Frees the oldest tile if it is finished. Releasing it here spares the math warps the wait.
  __device__ __forceinline__ void retire() {
    if (retired_.count == posted_.count) return;
    if (!ptx::mbarrier_test(&shared().finished[retired_.place()], retired_.parity())) return;
    const Tile& tile = shared().tiles[retired_.place()];
    if (is_awaited(tile)) ptx::add_release_gpu(progress_of(args_, tile), 1);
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
