"""Runs sequences of rounds on a backend and checks each against the reference."""

import torch
from reference import Play
from variants import create

from ep_backends import MoEEpCommParams
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph


def params_for(rounds, ranks, experts=None, **fields):
    """The capacities that `rounds` need. FP32 rows take the room of twice as many BF16 values."""
    top_k = max(round.top_k for round in rounds)
    hidden = max(
        round.hidden * (1 + (round.format == "FP32" or round.combine == torch.float32))
        for round in rounds
    )
    tokens = max(round.row_count(ranks) for round in rounds)
    return MoEEpCommParams(experts or max(4 * ranks, top_k), top_k, tokens, hidden, **fields)


def play(context, backend, rounds, *, graph=False, seed=0):
    """Run `rounds` back to back, check them, and return the protocols that each used."""
    plays = [Play(context, backend, round, seed + index) for index, round in enumerate(rounds)]

    def run_all():
        for each in plays:
            each.run()

    if context.device.type == "cuda":  # First launches, while no rank is waiting.
        torch.cuda._sleep(1)
        for each in plays:
            each.load_kernels()
    launch = capture_graph(context, run_all).replay if graph else run_all
    for replay in range(1 + graph):
        for index, each in enumerate(plays * replay):
            each.redraw(seed + index + 1000)
        context.synchronize()
        launch()
        context.synchronize()
        backend.check()
        for each in plays:
            each.verify()
    context.synchronize()
    return [each.protocols for each in plays]


def _conform_on_rank(context, variant, params, settings, sequences, graphs):
    with create(context, variant, params, **settings) as backend:
        return [
            protocols
            for graph in graphs
            for index, rounds in enumerate(sequences)
            for protocols in play(context, backend, rounds, graph=graph, seed=100 * index)
        ]


def conform(
    variant, device, ranks, *sequences, params=None, graph=False, mode="threads", **settings
):
    """Check each sequence of rounds on one backend; with `graph`, on a GPU also in a graph."""
    rounds = [round for sequence in sequences for round in sequence]
    settings.setdefault("eplb_stats_num_experts", max(round.stats for round in rounds))
    graphs = (False, True) if graph and device == "cuda" else (False,)
    arguments = variant, params or params_for(rounds, ranks), settings, sequences, graphs
    return run_ranks(_conform_on_rank, ranks, *arguments, mode=mode, device=device)[0]
