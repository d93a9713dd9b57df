// The order of a rank's tiles, and of their rows. It is plain arithmetic, which tests run on a CPU.
//
// A unit is some of one expert's rows, and a tile is a unit times 256 rows of that expert's
// weights. The tiles of the second GEMM follow those of the first at a distance, so results leave
// while other experts still run.
#pragma once

#include <cstdint>

namespace moe_a2a::one_launch {

enum Gemm : int32_t { kFirst, kSecond, kGemms };

// The GEMMs take turns of so many units, and so many of an expert's units share their weights.
constexpr uint32_t kTurnUnits = 8;

struct Numbered {
  Gemm gemm;
  uint32_t index;
};

// A unit's tiles of the first GEMM come after the second GEMM's of every unit that lies
// 4 × kTurnUnits + 2 × blocks / across_first or more before it. _layout.py sizes a ring by that.
struct TileOrder {
  uint32_t across_first;  // A unit's tiles in the first GEMM,
  uint32_t across;        // and in the second.
  uint32_t blocks;
  uint32_t units;

  // Beyond the last tile, the index says how far.
  constexpr Numbered tile_of(uint32_t ticket) const {
    // Units that share weights may straddle two turns, and every block may hold two tiles.
    const uint32_t lead = 2 * (kTurnUnits * across_first + blocks), firsts = units * across_first;
    uint32_t firsts_before = ticket;
    bool is_turn_of_first = true;
    if (ticket >= lead) {
      const uint32_t period = kTurnUnits * (across_first + across);
      const int into_turn = (ticket - lead) % period - kTurnUnits * across;
      is_turn_of_first = into_turn >= 0;
      firsts_before = lead + (ticket - lead) / period * kTurnUnits * across_first +
                      (is_turn_of_first ? into_turn : 0);
    }
    if (is_turn_of_first && firsts_before < firsts) return {kFirst, firsts_before};
    const uint32_t index = ticket - (firsts_before < firsts ? firsts_before : firsts);
    if (index < units * across) return {kSecond, index};
    return {kGemms, index - units * across};
  }
};

struct Placed {
  uint32_t unit;
  uint32_t column;
};

// Among one expert's tiles. Units vary fastest, so blocks that run together read the same weights.
constexpr Placed place_tile(uint32_t index, uint32_t units, uint32_t across) {
  if (units == 1) return {0, index};
  const uint32_t before = index / (kTurnUnits * across) * kTurnUnits;
  const uint32_t sharing = units - before < kTurnUnits ? units - before : kTurnUnits;
  index -= before * across;
  return {before + index % sharing, index / sharing};
}

// Deals `count` things into hands of `size`, so that each hand is evenly spaced among them, also a
// last one that is not full. Hand `hand` holds this one as its `index`.
constexpr uint32_t dealt(uint32_t count, uint32_t size, uint32_t hand, uint32_t index) {
  const uint32_t full = count / size, rest = count % size;
  if (hand >= full) return ((index + 1) * count - 1) / rest;
  const uint32_t among_full = index * full + hand;
  return among_full + among_full * rest / (count - rest);
}

// An expert's rows lie source by source. Every unit takes its part of each source's, and so does
// every turn, so that a rank's results go to all peers alike at any time.
constexpr uint32_t row_of(uint32_t rows, uint32_t unit_rows, uint32_t unit, uint32_t index) {
  const uint32_t full = rows / unit_rows;
  if (full == 0) return index;
  if (unit < full) unit = dealt(full, kTurnUnits, unit / kTurnUnits, unit % kTurnUnits);
  return dealt(rows, unit_rows, unit, index);
}

}  // namespace moe_a2a::one_launch
