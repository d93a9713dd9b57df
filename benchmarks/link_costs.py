"""What a phase costs on real links besides its rows, counted from the kernels' launch plans."""

from __future__ import annotations

from typing import NamedTuple

import torch

from mnnvl_memory.sizes import ceil_div
from moe_a2a.one_sided import CombineShape, DispatchShape, Options, _abi
from moe_a2a.one_sided._protocols import Protocol, _grid, fence

HIDDEN, TOP_K, EXPERTS = 7168, 8, 256


class Costs(NamedTuple):
    #: One after another, before the rows can be used.
    crossings: int
    #: System-scope releases. An acquire only empties its SM's L1.
    releases: int
    #: Flags to each peer.
    flags: int
    #: To all peers: those flags, headers and presence words.
    small_stores: int


def costs(protocol: Protocol, ranks: int, sms: int, tokens: int) -> dict[str, Costs]:
    """For a rank with `tokens` BF16 rows. Those of a copied combine are upper bounds."""
    presence_words = ceil_div(tokens, _abi.GROUP_TOKENS)

    def phase(crossings: int, releases: int, flags: int, words: int = 0) -> Costs:
        return Costs(crossings, releases, flags, (ranks - 1) * (1 + flags + words))

    if protocol != "fence":
        releases = int(protocol == "cft")  # The proxy fence before the header.
        combine = phase(1, releases, 0)
        dispatch = phase(1, releases, 0, presence_words)
        return {"dispatch": dispatch, "in place": combine, "copied": combine}

    payloads = (4 * TOP_K, 4 * TOP_K, 2 * HIDDEN), (torch.int32, torch.float32, torch.bfloat16)
    sent = DispatchShape(tokens, tokens, TOP_K, EXPERTS, *payloads)
    returned, options = CombineShape(HIDDEN, torch.bfloat16), Options(sms)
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
