// Which tokens are a rank's own in a reduce-scatter or an all-gather by token, and the sources and
// epilogues that need to know.
//
// Shares are consecutive and in rank order. The first tokens % ranks have one token more than the
// others, which may have none. plan.py does the same.
#pragma once

#include "sources.cuh"

namespace allreduce {

class Shares {
 public:
  __device__ __forceinline__ explicit Shares(const Args& args)
      : least_(args.plan.tokens / static_cast<uint32_t>(args.workspace.ranks)),
        longer_(args.plan.tokens - least_ * args.workspace.ranks) {}

  __device__ __forceinline__ int size(int rank) const { return least_ + (rank < longer_); }
  __device__ __forceinline__ int token(int rank, int row) const {
    return rank * least_ + min(rank, longer_) + row;
  }

 private:
  const int least_;
  const int longer_;
};

// An all-gather takes the shares' rows in turn, so that all ranks send from its start.
struct InTurn {
  int rank;
  int row;  // In that rank's share.

  __device__ __forceinline__ InTurn(const Args& args, uint32_t index)
      : rank(index % args.workspace.ranks), row(index / args.workspace.ranks) {}
};

// The source of a reduce-scatter, whose transport has several loads in flight.
template <class T>
struct AllShares : Rows<T> {
  __device__ __forceinline__ void prefetch(int) const {}
};

// A reduce-scatter's plan has the rows of the longest share. Its epilogue sees only this rank's.
template <class Epilogue>
struct OnOwnShare {
  const Args& args;

  template <class Team, class Receive>
  __device__ __forceinline__ void finish(Team& team, int row, Receive receive) const {
    Args own = args;
    own.plan.rows = Shares(args).size(args.workspace.rank);
    if (row < own.plan.rows) Epilogue{own}.finish(team, row, receive);
  }

  __device__ __forceinline__ void prefetch(int row) const {
    if (row < Shares(args).size(args.workspace.rank)) Epilogue{args}.prefetch(row);
  }
};

// On the links a row's scales follow its values, as whole vectors. This calls visit(i, address) for
// the bytes of one of those that are not padding.
template <class Visit>
__device__ __forceinline__ void each_scale_byte(const ScaledRows& rows, int row, uint32_t column,
                                                Visit visit) {
  const uint32_t first = (column - rows.vectors) * kVectorBytes;
#pragma unroll
  for (uint32_t i = 0; i < kVectorBytes; ++i) {
    const uint32_t byte = first + i, scale = byte >> rows.scale_shift;
    const int64_t offset = rows.layout == formats::ScaleLayout::kLinear
                               ? row * rows.row_stride + scale * rows.column_stride +
                                     (byte - (scale << rows.scale_shift))
                               : formats::scale_offset(rows.layout, row, byte, rows.scale_bytes);
    if (byte < rows.scale_bytes) visit(i, rows.scales + offset);
  }
}

// The source of an all-gather.
struct OwnShare {
  const Args& args;

  template <class Team>
  __device__ __forceinline__ void prepare(Team&, int) const {}

  template <class Team>
  __device__ __forceinline__ uint4 load(Team&, int row, uint32_t column) const {
    ScaledRows in = args.share;
    in.layout = formats::ScaleLayout::kLinear;  // It always is, and this spares the other code.
    if (column < in.vectors) {
      return read_once<Team>(args.plan, in.values + int64_t{row} * in.vectors + column);
    }
    uint32_t words[4] = {};
    each_scale_byte(in, row, column, [&](uint32_t i, const uint8_t* byte) {
      words[i / 4] |= uint32_t{*byte} << i % 4 * 8;
    });
    return {words[0], words[1], words[2], words[3]};
  }

  __device__ __forceinline__ void prefetch(int index) const {
    const ScaledRows& in = args.share;
    const InTurn from(args, index);
    if (from.rank != args.workspace.rank) return;
    prefetch_row(in.values + int64_t{from.row} * in.vectors, in.vectors);
  }
};

// Its epilogue, which puts each row in its token's place.
struct Gathered {
  const Args& args;

  template <class Team, class Receive>
  __device__ __forceinline__ void finish(Team& team, int index, Receive receive) const {
    const ScaledRows& out = args.gathered;
    const InTurn from(args, index);
    const int token = Shares(args).token(from.rank, from.row);
    uint4* values = out.values + int64_t{token} * out.vectors;
    team.each(args.plan.vectors, [&](uint32_t column) {
      const uint4 vector = receive(column);
      if (column < out.vectors) return write_once<Team>(args.plan, values + column, vector);
      const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
      each_scale_byte(out, token, column,
                      [&](uint32_t i, uint8_t* byte) { *byte = words[i / 4] >> i % 4 * 8; });
    });
  }

  __device__ __forceinline__ void prefetch(int) const {}
};

}  // namespace allreduce
