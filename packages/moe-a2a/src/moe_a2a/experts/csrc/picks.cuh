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

  // -1 for an id that names no expert.
  __device__ __forceinline__ int slot(uint32_t token, int pick) const {
    int slots[1];
    look_up(pick, [&](int) { return token; }, slots);
    return slots[0];
  }

  // The same for token_of(0) and on. Each branch is around all its loads, so they are in flight
  // together.
  template <int N, class TokenOf>
  __device__ __forceinline__ void look_up(int pick, TokenOf token_of, int (&slots)[N]) const {
    const auto load = [&](const auto* typed_ids) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int64_t id = typed_ids[uint32_t{token_of(i) * top_k + pick}];
        slots[i] = static_cast<uint64_t>(id) < experts ? id : -1;
      }
    };
    ids_are_int64 ? load(static_cast<const int64_t*>(ids)) : load(static_cast<const int32_t*>(ids));
    if (table == nullptr) return;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t ticket = (token_of(i) * kTokenStep + phase) >> (32 - kTicketBits);
      slots[i] = table[(max(slots[i], 0) << kTicketBits) + ticket] | slots[i] >> 31;
    }
  }
};

}  // namespace moe_a2a
