"""Sizes, offsets and the choice of transport and grid. Pure functions."""

from __future__ import annotations

import functools
import math
import zlib
from typing import NamedTuple

import torch

from mnnvl_memory.sizes import ceil_div, round_up

from .abi import (
    BLOCK_WARPS,
    DTYPES,
    HALF_TABLE,
    MAX_KEPT_BYTES,
    MAX_SPREAD_THREADS,
    TABLE_WORDS,
    VECTOR_BYTES,
    WARP_SIZE,
    Plan,
    Transport,
)

#: Ranks compare this at creation. Raise it with any change to what one rank expects of another.
LAYOUT_VERSION = 3
MAX_RANKS = 64
MAX_ROWS = 1 << 24
MAX_ROW_VECTORS = 1 << 21  # A row of all ranks' inboxes then has 32-bit offsets.

_LINE_VECTORS = 8
_MIN_SPREAD_WARPS = 4  # Row warps in a block: one for each scheduler of an SM.
_MAX_SPREAD_WARPS = 14
_MAX_BLOCKS_PER_SM = 2
_MAX_GROUP = 8
_LOOKAHEAD = 2
# An eighth of an SM's share of L2: there are four tensors, and two buffers of twice their size.
_CACHED_BYTES_PER_SM = 48 << 10
_BUFFER_ALIGNMENT = 4096  # Slightly faster for large rounds than a cache line.
# Up to here, receiving every peer's rows costs less than a second crossing.
_ONE_SHOT_RECEIVED_BYTES = 512 << 10
# Room for callers that ask for one-shot by thresholds of their own.
_ONE_SHOT_RESERVE_BYTES = 32 << 20


class ChannelSpec(NamedTuple):
    """What is fixed when a workspace is created, and equal on all its ranks."""

    ranks: int
    buffer_bytes: int
    sms: int = 1
    multicast: bool = False
    in_switch: bool = False
    #: The most sums over a row that a round takes.
    tables: int = 2


class ChannelLayout(NamedTuple):
    """Byte offsets into a GPU rank's memory. From `tables` on, it starts as empty slots."""

    states: int
    headers: int
    flags: int
    tables: int
    table_bytes: int
    buffers: int
    buffer_bytes: int
    max_blocks: int

    @classmethod
    def of(cls, spec: ChannelSpec) -> ChannelLayout:
        line = _LINE_VECTORS * VECTOR_BYTES
        max_blocks = spec.sms * _MAX_BLOCKS_PER_SM
        headers = round_up(max_blocks * VECTOR_BYTES, line)
        flags = headers + round_up(2 * spec.ranks * 8, line)
        tables = flags + round_up(max_blocks * spec.ranks * 8, line)
        table_bytes = spec.sms * spec.tables * TABLE_WORDS * 4
        buffers = round_up(tables + 2 * table_bytes, _BUFFER_ALIGNMENT)
        buffer_bytes = round_up(spec.buffer_bytes, _BUFFER_ALIGNMENT)
        return cls(0, headers, flags, tables, table_bytes, buffers, buffer_bytes, max_blocks)

    @property
    def size(self) -> int:
        return self.buffers + 2 * self.buffer_bytes


def row_vectors(hidden: int, dtype: torch.dtype) -> int:
    """The length of a row in 16-byte vectors."""
    if dtype not in DTYPES:
        raise ValueError(f"the dtype must be float16, bfloat16 or float32, not {dtype}")
    vectors, rest = divmod(hidden * dtype.itemsize, VECTOR_BYTES)
    if rest or not 0 < vectors <= MAX_ROW_VECTORS:
        raise ValueError(
            f"a row must be a multiple of 16 bytes from 16 B to 32 MiB, but the hidden size is "
            f"{hidden} in {dtype}"
        )
    return vectors


def _slice_and_pitch(transport: Transport, ranks: int, vectors: int) -> tuple[int, int]:
    padded = round_up(vectors, _LINE_VECTORS)
    if transport == Transport.ALL_GATHER:
        return vectors // ranks, padded
    if transport == Transport.GATHER_ROWS:
        return vectors, 2 * padded
    if transport in (Transport.ONE_SHOT, Transport.SCATTER_ROWS):
        return vectors, ranks * padded
    columns = round_up(ceil_div(vectors, ranks), _LINE_VECTORS)
    return columns, ranks * columns + padded


def bytes_needed(transport: Transport, ranks: int, rows: int, vectors: int) -> int:
    """How much of a buffer a round takes."""
    return rows * _slice_and_pitch(transport, ranks, vectors)[1] * VECTOR_BYTES


def all_reduce_buffer_bytes(ranks: int, rows: int, vectors: int, force_one_shot: bool) -> int:
    one_shot = bytes_needed(Transport.ONE_SHOT, ranks, rows, vectors)
    two_shot = bytes_needed(Transport.TWO_SHOT, ranks, rows, vectors)
    scatter = bytes_needed(Transport.SCATTER_ROWS, ranks, share_size(rows, ranks, 0), vectors)
    return max(
        two_shot, scatter, one_shot if force_one_shot else min(one_shot, _ONE_SHOT_RESERVE_BYTES)
    )


def preferred_transport(ranks: int, rows: int, vectors: int) -> Transport:
    is_small = (ranks - 1) * rows * vectors * VECTOR_BYTES <= _ONE_SHOT_RECEIVED_BYTES
    # Between two ranks, both send as much.
    return Transport.ONE_SHOT if is_small or ranks <= 2 else Transport.TWO_SHOT


def choose_transport(
    spec: ChannelSpec, rows: int, vectors: int, use_oneshot: bool | None
) -> Transport:
    """The transport of an all-reduce. Raises ValueError if none that is allowed fits."""
    ranks = spec.ranks
    _check_token_count(rows)
    two_shot = Transport.IN_SWITCH if spec.in_switch else Transport.TWO_SHOT
    if use_oneshot is not None:
        choices = [Transport.ONE_SHOT if use_oneshot else two_shot]
    elif preferred_transport(ranks, rows, vectors) == Transport.ONE_SHOT:
        choices = [Transport.ONE_SHOT, two_shot]
    else:
        choices = [two_shot, Transport.ONE_SHOT]
    needs = [bytes_needed(choice, ranks, rows, vectors) for choice in choices]
    for choice, need in zip(choices, needs, strict=True):
        if need <= spec.buffer_bytes:
            return choice
    remedy = " or with force_oneshot_support" if use_oneshot else ""
    raise _too_small(spec, rows, vectors, min(needs), remedy)


def _check_token_count(tokens: int) -> None:
    if not 0 <= tokens <= MAX_ROWS:
        raise ValueError(f"a round takes 0 to {MAX_ROWS} tokens, not {tokens}")


def _too_small(
    spec: ChannelSpec, tokens: int, vectors: int, need: int, remedy: str = ""
) -> ValueError:
    return ValueError(
        f"the workspace is too small: {tokens} tokens of {vectors * VECTOR_BYTES} bytes need "
        f"{need} bytes per buffer, and it has {spec.buffer_bytes}. Create it with a larger "
        f"max_token_num{remedy}."
    )


def _team(spec: ChannelSpec, transport: Transport, rows: int, vectors: int) -> tuple[int, int]:
    """The blocks that a row is spread over (0 to pipeline rows instead) and their row threads."""
    warps = ceil_div(vectors, WARP_SIZE)
    if 0 < rows <= spec.sms and warps <= 2 * HALF_TABLE and transport != Transport.IN_SWITCH:
        in_a_block = min(max(ceil_div(warps, spec.sms // rows), _MIN_SPREAD_WARPS), warps)
        if in_a_block <= _MAX_SPREAD_WARPS:
            return ceil_div(warps, in_a_block), in_a_block * WARP_SIZE
    return 0, min(warps, BLOCK_WARPS) * WARP_SIZE


def _streams(spec: ChannelSpec, tokens: int, vectors: int) -> bool:
    return tokens * vectors * VECTOR_BYTES > spec.sms * _CACHED_BYTES_PER_SM


def _signature(*agreed: object) -> int:
    return zlib.crc32(repr(agreed).encode()) | 1


def signed(plan: Plan, *purpose: object) -> Plan:
    """A copy of `plan` whose round meets only those of the same `purpose`."""
    copy = Plan.from_buffer_copy(plan)
    copy.signature = _signature(plan.signature, *purpose)
    return copy


def make_plan(
    spec: ChannelSpec, transport: Transport, rows: int, hidden: int, dtype: torch.dtype
) -> Plan:
    vectors = row_vectors(hidden, dtype)
    columns, pitch = _slice_and_pitch(transport, spec.ranks, vectors)
    blocks_per_row, row_threads = _team(spec, transport, rows, vectors)
    blocks = rows * blocks_per_row or min(max(rows, 1), spec.sms * _MAX_BLOCKS_PER_SM)
    reducer_threads, group, kept_rows = 0, 1, 0
    if transport in (Transport.TWO_SHOT, Transport.IN_SWITCH) and blocks_per_row:
        wanted = round_up(ceil_div(columns, blocks_per_row), WARP_SIZE)
        reducer_threads = min(wanted, MAX_SPREAD_THREADS - WARP_SIZE - row_threads)
    elif transport in (Transport.TWO_SHOT, Transport.IN_SWITCH):
        group = max(min(row_threads // columns, ceil_div(rows, blocks), _MAX_GROUP), 1)
    lookahead = _LOOKAHEAD + group - 1
    is_pair = transport == Transport.ONE_SHOT and spec.ranks == 2
    keeps_slices = transport == Transport.TWO_SHOT and not spec.multicast
    if is_pair and blocks_per_row:
        kept_rows = 1
    elif (is_pair or keeps_slices) and not blocks_per_row:
        lookahead = 1 if is_pair else lookahead  # Its ring holds whole rows.
        ring = 1 << lookahead.bit_length()
        kept_rows = ring if ring * columns * VECTOR_BYTES <= MAX_KEPT_BYTES else 0
    shape = (DTYPES.index(dtype), int(transport), rows, vectors)
    return Plan(
        pitch * VECTOR_BYTES,
        *shape,
        slice=columns,
        blocks=blocks,
        blocks_per_row=blocks_per_row,
        row_threads=row_threads,
        reducer_threads=reducer_threads,
        tables=spec.tables,
        group=group,
        lookahead=lookahead,
        kept_rows=kept_rows,
        streams=_streams(spec, rows, vectors),
        signature=_signature(*shape),
        inverse_slice=0xFFFFFFFF // columns,
        inverse_hidden=1 / hidden,
    )


@functools.lru_cache(maxsize=4096)
def plan_all_reduce(
    spec: ChannelSpec,
    rows: int,
    hidden: int,
    dtype: torch.dtype,
    use_oneshot: bool | None,
) -> Plan:
    transport = choose_transport(spec, rows, row_vectors(hidden, dtype), use_oneshot)
    return make_plan(spec, transport, rows, hidden, dtype)


@functools.lru_cache(maxsize=4096)
def plan_column_gather(spec: ChannelSpec, rows: int, hidden: int, epilogue: str) -> Plan:
    plan = make_plan(spec, Transport.ALL_GATHER, rows, hidden, torch.bfloat16)
    return signed(plan, epilogue)


def share_size(tokens: int, ranks: int, rank: int) -> int:
    """How many of `tokens` are `rank`'s own. `tokens` may be symbolic."""
    return (tokens + ranks - 1 - rank) // ranks


def share_of(tokens: int, ranks: int, rank: int) -> slice:
    """Which tokens those are, as in `csrc/shares.cuh` and `torch.tensor_split`."""
    start = rank * (tokens // ranks) + min(rank, tokens % ranks)
    return slice(start, start + share_size(tokens, ranks, rank))


def plan_reduce_scatter(spec: ChannelSpec, tokens: int, hidden: int, dtype: torch.dtype) -> Plan:
    """Its rows are those of the longest share. Raises ValueError if it does not fit."""
    _check_token_count(tokens)
    ranks, transport = spec.ranks, Transport.SCATTER_ROWS
    plan = make_plan(spec, transport, share_size(tokens, ranks, 0), hidden, dtype)
    # The host's buffers count on no round taking less than an all-reduce.
    least = bytes_needed(Transport.ONE_SHOT, min(ranks, 2), tokens, plan.vectors)
    if (need := max(plan.rows * plan.pitch, least)) > spec.buffer_bytes:
        raise _too_small(spec, tokens, plan.vectors, need)
    plan.tokens, plan.streams = tokens, _streams(spec, tokens, plan.vectors)
    plan.lookahead = 1  # A turn already sends a row to every peer.
    plan.signature = _signature(int(transport), tokens, hidden, dtype)
    return plan


def plan_all_gather(
    spec: ChannelSpec, tokens: int, row_bytes: int, scale_bytes: int, dtypes: object
) -> Plan:
    """Ranks must agree on `dtypes`, which have no other effect. Raises as `plan_reduce_scatter`."""
    _check_token_count(tokens)
    if row_bytes % VECTOR_BYTES or not 0 < row_bytes <= MAX_ROW_VECTORS * VECTOR_BYTES:
        raise ValueError(f"a row must be a multiple of 16 bytes from 16 B to 32 MiB: {row_bytes}")
    words = round_up(row_bytes + scale_bytes, VECTOR_BYTES) // torch.float32.itemsize
    plan = make_plan(spec, Transport.GATHER_ROWS, tokens, words, torch.float32)
    if (need := tokens * plan.pitch) > spec.buffer_bytes:
        raise _too_small(spec, tokens, plan.vectors, need)
    # Ranks own the rows in turn. Only with a coprime grid does every block send its part of them.
    while not plan.blocks_per_row and plan.blocks < tokens:
        if math.gcd(plan.blocks, spec.ranks) == 1:
            break
        plan.blocks -= 1
    plan.tokens = tokens
    plan.signature = _signature(plan.transport, tokens, row_bytes, scale_bytes, dtypes)
    return plan
