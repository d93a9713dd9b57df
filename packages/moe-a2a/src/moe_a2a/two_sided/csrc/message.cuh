// What one rank sends to another in an exchange, and how a warp copies it to and from FIFO slots.
//
// A message is a run of 16-byte vectors: all rows of the first field, then all of the next. Each
// row is padded to whole vectors, so slots are accessed 16 bytes at a time whatever the width, and
// the two ranks need not align their tensors alike.
#pragma once

#include "workspace.cuh"

namespace two_sided {

constexpr int kMaxFields = MAX_FIELDS;
constexpr int kNoRow = -1;
constexpr int kMaxLoadsInFlight = 8;

// A tensor whose rows travel.
struct Field {
  const char* input;
  char* output;
  int64_t input_stride;
  int64_t output_stride;
  int32_t row_bytes;
  uint32_t fill;   // Stands in for every 32-bit word that does not arrive.
  int32_t padded;  // Whether the rows after the last one received get `fill` too.

  __device__ int row_vectors() const { return ceil_div(row_bytes, kVectorBytes); }
  __device__ uint4 fill_vector() const { return {fill, fill, fill, fill}; }
};

// The rows that a rank sends, or receives: peer p has positions cumsum[p - 1] to cumsum[p].
// The lists are the caller's device data, so nothing in them is trusted to be in range.
struct RowList {
  const int32_t* cumsum;
  const int32_t* indices;  // The row at each position. Null if that is the position itself.
  int32_t positions;
  int32_t rows;

  __device__ int end_of(int peer) const {
    return peer < 0 ? 0 : min(max(cumsum[peer], 0), positions);
  }

  __device__ int row_at(int position) const {
    const int row = indices ? indices[position] : position;
    return row >= 0 && row < rows ? row : kNoRow;
  }
};

// Walks one lane through a field's vectors, a warp's width at a time, without dividing.
struct Cursor {
  int position, column;
  int row_vectors, position_step, column_step;

  __device__ Cursor(int first_position, int64_t first_vector, int row_vectors)
      : row_vectors(row_vectors),
        position_step(kWarpSize / row_vectors),
        column_step(kWarpSize % row_vectors) {
    const int64_t vector = first_vector + threadIdx.x % kWarpSize;
    position = first_position + vector / row_vectors;
    column = vector % row_vectors;
  }

  __device__ void advance() {
    position += position_step;
    column += column_step;
    if (column >= row_vectors) {
      column -= row_vectors;
      ++position;
    }
  }
};

// A vector's worth of a row, which has `bytes` left, in accesses of type Unit.
template <class Unit>
__device__ __forceinline__ uint4 load_vector(const char* address, int bytes) {
  if constexpr (sizeof(Unit) == kVectorBytes) {
    return *reinterpret_cast<const uint4*>(address);
  } else {
    uint32_t words[4] = {};
#pragma unroll
    for (int at = 0; at < kVectorBytes; at += sizeof(Unit)) {
      if (at >= bytes) continue;
      words[at / 4] |= uint32_t{*reinterpret_cast<const Unit*>(address + at)} << at % 4 * 8;
    }
    return {words[0], words[1], words[2], words[3]};
  }
}

template <class Unit>
__device__ __forceinline__ void store_vector(char* address, int bytes, uint4 vector) {
  if constexpr (sizeof(Unit) == kVectorBytes) {
    *reinterpret_cast<uint4*>(address) = vector;
  } else {
    const uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int at = 0; at < kVectorBytes; at += sizeof(Unit)) {
      if (at >= bytes) continue;
      *reinterpret_cast<Unit*>(address + at) = static_cast<Unit>(words[at / 4] >> at % 4 * 8);
    }
  }
}

// Vectors a lane moves at once. Narrow units take more registers a vector.
template <class Unit>
constexpr int kBatch = sizeof(Unit) == kVectorBytes ? kMaxLoadsInFlight : 2;

// The rows of a lane's next vectors, of which `left` (counted across the warp) remain.
template <int kCount>
__device__ __forceinline__ void look_up_rows(const RowList& list, Cursor cursor, int left,
                                             int (&rows)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i, cursor.advance()) {
    rows[i] = i * kWarpSize < left ? list.row_at(cursor.position) : kNoRow;
  }
}

template <class Unit>
__device__ __forceinline__ void rows_to_slot(const Field& field, const RowList& list, Cursor cursor,
                                             int count, uint4* slot) {
  for (int first = threadIdx.x % kWarpSize; first < count; first += kBatch<Unit> * kWarpSize) {
    int rows[kBatch<Unit>];
    look_up_rows(list, cursor, count - first, rows);
    uint4 vectors[kBatch<Unit>];
#pragma unroll
    for (int i = 0; i < kBatch<Unit>; ++i, cursor.advance()) {
      const int offset = cursor.column * kVectorBytes;
      vectors[i] = field.fill_vector();
      if (rows[i] == kNoRow) continue;
      vectors[i] = load_vector<Unit>(field.input + rows[i] * field.input_stride + offset,
                                     field.row_bytes - offset);
    }
#pragma unroll
    for (int i = 0; i < kBatch<Unit>; ++i) {
      if (first + i * kWarpSize < count) slot[first + i * kWarpSize] = vectors[i];
    }
  }
}

// Without a slot, the rows get the field's fill.
template <class Unit>
__device__ __forceinline__ void slot_to_rows(const Field& field, const RowList& list, Cursor cursor,
                                             int count, const uint4* slot) {
  for (int first = threadIdx.x % kWarpSize; first < count; first += kBatch<Unit> * kWarpSize) {
    uint4 vectors[kBatch<Unit>];
#pragma unroll
    for (int i = 0; i < kBatch<Unit>; ++i) {
      const int index = first + i * kWarpSize;
      vectors[i] = field.fill_vector();
      if (slot && index < count) vectors[i] = ptx::ld_relaxed_sys(slot + index);
    }
    int rows[kBatch<Unit>];
    look_up_rows(list, cursor, count - first, rows);
#pragma unroll
    for (int i = 0; i < kBatch<Unit>; ++i, cursor.advance()) {
      const int offset = cursor.column * kVectorBytes;
      if (rows[i] == kNoRow) continue;
      store_vector<Unit>(field.output + rows[i] * field.output_stride + offset,
                         field.row_bytes - offset, vectors[i]);
    }
  }
}

// Calls copy(Unit{}) with the widest unit that every row of a tensor is aligned to.
template <class Copy>
__device__ __forceinline__ void with_widest_unit(const char* base, int64_t stride, int row_bytes,
                                                 Copy copy) {
  const uint64_t bits = reinterpret_cast<uint64_t>(base) | stride | row_bytes;
  if (bits % sizeof(uint4) == 0) {
    copy(uint4{});
  } else if (bits % sizeof(uint32_t) == 0) {
    copy(uint32_t{});
  } else {
    copy(uint8_t{});
  }
}

struct Payload {
  Field fields[kMaxFields];
  int32_t field_count;
};

// A message is cut into chunks of at most a slot; chunk i travels on channel i % channels. A short
// one has short chunks, so that it still spreads over the channels, and an empty one has one chunk.
class Message {
 public:
  __device__ Message(const Payload& payload, const RowList& list, int peer, int channels)
      : payload_(payload), list_(list), first_position_(list.end_of(peer - 1)) {
    constexpr int64_t kOneBatch = kMaxLoadsInFlight * kWarpSize;
    rows_ = max(list.end_of(peer) - first_position_, 0);
    vectors_ = 0;
    for (int index = 0; index < payload.field_count; ++index) {
      vectors_ += int64_t{rows_} * payload.fields[index].row_vectors();
    }
    const int batches = min(ceil_div(vectors_, kOneBatch), int64_t{channels} * kSlotVectors);
    chunk_vectors_ = min(max(ceil_div(batches, channels), 1) * kOneBatch, int64_t{kSlotVectors});
  }

  __device__ int rows() const { return rows_; }
  __device__ bool has_chunk(int64_t chunk) const {
    return chunk == 0 || chunk * chunk_vectors_ < vectors_;
  }

  __device__ __forceinline__ void write_chunk(int64_t chunk, uint4* slot) const {
    for_each_part(chunk, [&](const Field& field, Cursor cursor, int count, int offset) {
      with_widest_unit(field.input, field.input_stride, field.row_bytes, [&](auto unit) {
        rows_to_slot<decltype(unit)>(field, list_, cursor, count, slot + offset);
      });
    });
  }

  __device__ __forceinline__ void read_chunk(int64_t chunk, const uint4* slot) const {
    for_each_part(chunk, [&](const Field& field, Cursor cursor, int count, int offset) {
      with_widest_unit(field.output, field.output_stride, field.row_bytes, [&](auto unit) {
        slot_to_rows<decltype(unit)>(field, list_, cursor, count, slot ? slot + offset : nullptr);
      });
    });
  }

 private:
  // Visits the part of each field that lies in a chunk, with its length and offset in the slot.
  template <class Visit>
  __device__ __forceinline__ void for_each_part(int64_t chunk, Visit visit) const {
    int64_t start = chunk * chunk_vectors_;  // Where the chunk starts, counted from the field.
    for (int index = 0; index < payload_.field_count; ++index) {
      const Field& field = payload_.fields[index];
      const int64_t field_vectors = int64_t{rows_} * field.row_vectors();
      const int64_t begin = max(start, int64_t{0});
      const int64_t end = min(start + chunk_vectors_, field_vectors);
      if (begin < end) {
        const Cursor cursor(first_position_, begin, field.row_vectors());
        visit(field, cursor, int(end - begin), int(begin - start));
      }
      start -= field_vectors;
    }
  }

  const Payload& payload_;
  const RowList& list_;
  int first_position_;
  int rows_;
  int chunk_vectors_;
  int64_t vectors_;
};

}  // namespace two_sided
