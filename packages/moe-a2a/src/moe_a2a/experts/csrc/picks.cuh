// Turns expert ids into slots. A token's place in the batch draws a ticket, and the table says
// which of an expert's copies serves that ticket.
#pragma once

#include <cstdint>

namespace moe_a2a {

constexpr int kTicketBits = 8;
constexpr uint32_t kTokenStep = 0x9E3779B9;

struct Picks {
  const void* ids;       // [tokens, top_k]
  const int32_t* table;  // [experts, 1 << kTicketBits], or null if each expert is its own slot
  int32_t tokens;
  int32_t top_k;
  int32_t experts;
  uint32_t phase;  // Where this rank's tickets start.
  bool ids_are_int64;

  // -1 for an id that names no expert. No branch waits for a load, so many can be in flight.
  __device__ __forceinline__ int slot(uint32_t token, int pick) const {
    const uint32_t index = token * top_k + pick;
    const int64_t id = ids_are_int64 ? static_cast<const int64_t*>(ids)[index]
                                     : static_cast<const int32_t*>(ids)[index];
    const int unknown = -(static_cast<uint64_t>(id) >= experts), expert = id & ~unknown;
    const uint32_t ticket = (token * kTokenStep + phase) >> (32 - kTicketBits);
    return (table == nullptr ? expert : table[(expert << kTicketBits) + ticket]) | unknown;
  }
};

}  // namespace moe_a2a
