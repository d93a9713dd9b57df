"""What a phase costs on real links besides its rows, counted from the kernels' launch plans."""

from __future__ import annotations

from typing import NamedTuple

import torch

from mnnvl_memory.sizes import ceil_div
from moe_a2a.one_launch._abi import PHASES, TURN_UNITS
from moe_a2a.one_sided import CombineShape, DispatchShape, Options, _abi
from moe_a2a.one_sided._protocols import Protocol, _grid, fence

from .schedule import Schedule

HIDDEN, TOP_K, EXPERTS = 7168, 8, 256
#: A unit's tiles in each GEMM, for experts of size 2048.
ACROSS = 2 * 2048 // 256, HIDDEN // 256


class Costs(NamedTuple):
    #: One after another, before the rows can be used.
    crossings: int
    #: System-scope releases. An acquire only empties its SM's L1.
    releases: int
    #: Flags to each peer.
    flags: int
    #: To all peers: those flags, headers and presence words.
    small_stores: int


def costs(
    protocol: Protocol, ranks: int, sms: int, tokens: int, *, grouped: bool = False
) -> dict[str, Costs]:
    """For a rank with `tokens` BF16 rows. Those of a copied combine are upper bounds.

    Rows that are `grouped` by expert are never in place, and their combine counts as copied. Only
    the fence protocol can stage them, whichever has dispatched them.
    """
    presence_words = ceil_div(tokens, _abi.GROUP_TOKENS)

    def phase(crossings: int, releases: int, flags: int, words: int = 0) -> Costs:
        return Costs(crossings, releases, flags, (ranks - 1) * (1 + flags + words))

    if protocol != "fence":
        releases = int(protocol == "cft")  # The proxy fence before the header.
        pushed = phase(1, releases, 0)
        copied = costs("fence", ranks, sms, tokens, grouped=True)["copied"] if grouped else pushed
        dispatch = phase(1, releases, 0, presence_words)
        return {"dispatch": dispatch, "in place": pushed, "copied": copied}

    payloads = (4 * TOP_K, 4 * TOP_K, 2 * HIDDEN), (torch.int32, torch.float32, torch.bfloat16)
    sent = DispatchShape(tokens, tokens, TOP_K, EXPERTS, *payloads)
    returned, options = CombineShape(HIDDEN, torch.bfloat16, grouped=grouped), Options(sms)
    combine_cut = fence.cut_combine(returned, sent, ranks, options)
    staging = combine_cut.launch.grid
    senders, stagers = (
        1 if _grid.relays(ranks) else grid.blocks
        for grid in (fence.cut_dispatch(sent, ranks, options).launch.grid, staging)
    )
    tasks = tokens * ceil_div(_grid.sum_pieces(returned), combine_cut.span)
    waves = ceil_div(tasks, staging.blocks * staging.workers)
    # In combine, whoever would release also says when it has pulled: see regrouping.cuh.
    return {
        "dispatch": phase(3, senders, senders, presence_words),
        "in place": phase(3, 0, stagers),
        "copied": phase(5, stagers * waves, stagers * (waves + 1)),
    }


def layer_costs(ranks: int) -> Costs:
    """Upper bounds for a whole round of the one-launch layer, with any number of tokens and SMs."""
    flags = len(PHASES)
    # A peer's table of starts and its list go in stores of whole warps, and each has a last one.
    small_stores = (ranks - 1) * (flags + 2) + _abi.WARP_SIZE  # The last are hints.
    return Costs(crossings=6, releases=flags, flags=flags, small_stores=small_stores)


def busiest_peer(ranks: int, sms: int, tokens: int) -> float:
    """The most that one peer gets of a turn of the layer's results, over its share.

    Routing is uniform. A turn is as many tiles of the second GEMM as follow each other at once.
    """
    scores = torch.rand(ranks, tokens, EXPERTS, generator=torch.Generator().manual_seed(0))
    is_picked = scores >= scores.topk(TOP_K).values[..., -1:]
    schedule = Schedule(is_picked[..., : ceil_div(EXPERTS, ranks)].sum(1))
    by_unit = torch.stack([schedule.results(it) for it in range(len(schedule.units))])
    sent = by_unit[[it.unit for it in schedule.tiles(ACROSS, sms) if it.gemm]]
    turn = min(TURN_UNITS * ACROSS[1], len(sent))
    turns = sent.unfold(0, turn, turn).sum(2).double()
    return float((turns.amax(1) / turns.mean(1)).max())
