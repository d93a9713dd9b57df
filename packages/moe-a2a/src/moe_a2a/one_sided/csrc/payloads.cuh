// Finding and accessing the parts of a token's payloads.
#pragma once

#include "args.cuh"

namespace moe_a2a {

// The payload among [begin, end) that holds piece or vector `index`.
__device__ __forceinline__ const Payload& payload_holding(const DispatchArgs& args, int index,
                                                          int begin, int end) {
  while (begin + 1 < end && args.payloads[begin + 1].first <= index) ++begin;
  return args.payloads[begin];
}

// Vector `index` of a record: the packed payloads one after another, each padded to whole vectors.
class RecordVector {
 public:
  __device__ RecordVector(const DispatchArgs& args, int index)
      : args_(args),
        payload_(payload_holding(args, index, args.first_packed, args.payload_count)),
        start_((index - payload_.first) * kVectorBytes) {}

  __device__ __forceinline__ uint4 load(int token) const {
    const char* source = payload_.source + int64_t{token} * payload_.row_bytes + start_;
    const int bytes = payload_.row_bytes - start_;
    if (args_.narrows(payload_)) {
      const auto id = [&](int word) -> uint32_t {
        return args_.id(token, min(start_ / 4 + word, args_.step.top_k() - 1));
      };
      return {id(0), id(1), id(2), id(3)};
    }
    if (payload_.unit == kVectorBytes) return *reinterpret_cast<const uint4*>(source);
    uint32_t words[4] = {};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      if (payload_.unit == 4) {
        if (4 * word < bytes) words[word] = reinterpret_cast<const uint32_t*>(source)[word];
        continue;
      }
#pragma unroll 1
      for (int byte = 4 * word; byte < min(4 * word + 4, bytes); ++byte) {
        words[word] |= uint32_t{static_cast<uint8_t>(source[byte])} << byte % 4 * 8;
      }
    }
    return {words[0], words[1], words[2], words[3]};
  }

  // Writes it, less the padding, to where this rank's experts read it.
  __device__ __forceinline__ void deliver(int64_t row, uint4 vector) const {
    char* target = args_.step.local(payload_.offset + row * payload_.row_bytes + start_);
    if (payload_.unit == kVectorBytes) {
      *reinterpret_cast<uint4*>(target) = vector;
      return;
    }
    const int bytes = payload_.row_bytes - start_;
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      if (payload_.unit == 4) {
        if (4 * word < bytes) reinterpret_cast<uint32_t*>(target)[word] = words[word];
        continue;
      }
#pragma unroll 1
      for (int byte = 4 * word; byte < min(4 * word + 4, bytes); ++byte) {
        target[byte] = static_cast<char>(words[word] >> byte % 4 * 8);
      }
    }
  }

 private:
  const DispatchArgs& args_;
  const Payload& payload_;
  const int start_;
};

}  // namespace moe_a2a
