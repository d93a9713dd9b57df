// The one-launch kernel's own order of tiles and rows, for schedule.py to call.
#include "order.cuh"

using namespace moe_a2a::one_launch;

extern "C" {

Numbered tile_of_ticket(uint32_t across_first, uint32_t across, uint32_t blocks, uint32_t units,
                        uint32_t ticket) {
  return TileOrder{across_first, across, blocks, units}.tile_of(ticket);
}

Placed place_in_expert(uint32_t index, uint32_t units, uint32_t across) {
  return place_tile(index, units, across);
}

void rows_of_unit(uint32_t rows, uint32_t unit_rows, uint32_t unit, uint32_t count,
                  int64_t* found) {
  for (uint32_t index = 0; index < count; ++index)
    found[index] = row_of(rows, unit_rows, unit, index);
}
}
