"""`ep-backends demo`: one MoE layer against a single process, or a real model's text."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.table import Table

from mnnvl_memory.commands import (
    DeviceOption,
    PlotOption,
    RanksOption,
    console,
    run_on_ranks,
)
from mnnvl_memory.local import RankContext
from moe_a2a import ExpertPlacement

from .. import MoEEpCommParams
from .backends import create_layer, path_taken, span_of
from .experts import BF16_TOLERANCE, SeededExperts, relative_error
from .load import show_load
from .model_demo import generate_and_report
from .workload import Tokens

_HIDDEN_SIZE = 512
_EXPERT_SIZE = 256
_TOP_K = 4
_HOT_EXPERTS = 2
_SPARE_SLOTS_A_RANK = 2
_TOKEN_COUNTS = (64, 17, 40, 5)
_PROMPTS = ("Explain in two sentences why the sky is blue.", "Name three rivers in Europe.")


@dataclass(frozen=True)
class _LayerReport:
    path: str
    experts: range
    tokens: int
    sent: list[int]
    #: Before and after a rebalance, as is `errors`.
    rows_computed: list[int]
    errors: list[float]


def _run_layer(context: RankContext) -> _LayerReport:
    # Neither the experts nor the tokens divide evenly among the ranks.
    ranks, rank = context.world_size, context.rank
    params = MoEEpCommParams(4 * ranks + 2, _TOP_K, max(_TOKEN_COUNTS), _HIDDEN_SIZE)
    count = _TOKEN_COUNTS[rank % len(_TOKEN_COUNTS)]
    tokens = Tokens(params, count, rank, context.device, hot=_HOT_EXPERTS)
    batch = tokens.rows, tokens.ids, tokens.weights
    experts = SeededExperts(_HIDDEN_SIZE, _EXPERT_SIZE, params.token_dtype, context.device)
    wanted, rows_computed, errors = experts.reference(*batch), [], []
    spare = _SPARE_SLOTS_A_RANK * ranks
    with create_layer(context, params, _EXPERT_SIZE, "auto", redundant_experts=spare) as layer:
        for is_first in (True, False):
            output = layer(*batch)
            rows_computed.append(int(layer.expert_load()[rank].sum()))
            errors.append(relative_error(output, wanted))
            if is_first:
                layer.rebalance()
        path = path_taken(context, layer.exchange)
    sent = ExpertPlacement(params.num_experts, ranks).destinations(tokens.ids).sum(dim=0).tolist()
    return _LayerReport(path, layer.local_experts, count, sent, rows_computed, errors)


def _print_layer(reports: Sequence[_LayerReport], plot: Path | None) -> None:
    out = console()
    layer = f"{reports[-1].experts.stop} SwiGLU experts, top-{_TOP_K}, hidden {_HIDDEN_SIZE}, BF16"
    out.print(f"Layer: {layer}\nPath:  {reports[0].path}")
    table = Table(title="Tokens sent to each rank")
    destinations = [f"to {rank}" for rank in range(len(reports))]
    for heading in ("rank", "experts", "tokens", *destinations, "rows computed"):
        table.add_column(heading, justify="right")
    for rank, it in enumerate(reports):
        cells = rank, span_of(it.experts), it.tokens, *it.sent, it.rows_computed[0]
        table.add_row(*map(str, cells))
    out.print(table)
    before, after = zip(*(it.rows_computed for it in reports), strict=True)
    title = f"Rows computed, when every token picks experts {span_of(range(_HOT_EXPERTS))}"
    show_load(title, {"before a rebalance": before, "after it": after}, plot)
    error = float(torch.tensor([it.errors for it in reports]).max())  # This max keeps a NaN.
    summary = f"Largest error against one process in FP32: {error:.2%} of a token's norm"
    if not error <= BF16_TOLERANCE:
        raise RuntimeError(f"{summary}, above the {BF16_TOLERANCE:.0%} that BF16 explains")
    out.print(f"{summary}. [green]OK[/]")


def demo(
    model: Annotated[
        str | None, typer.Option(help="Generate text with this transformers MoE model or folder.")
    ] = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="For --model. Repeat it; the ranks share them out.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="For --model.")] = 64,
    eager: Annotated[
        bool, typer.Option("--eager", help="For --model on a GPU: compile no CUDA graphs.")
    ] = False,
    ranks: RanksOption = None,
    device: DeviceOption = None,
    plot: PlotOption = None,
) -> None:
    """Run an MoE layer on 4 ranks and check it against one process, or a real model on 2."""
    if model is None:
        if prompt:
            raise ValueError("--prompt needs --model")
        _print_layer(run_on_ranks(_run_layer, ranks=ranks, device=device, processes=True), plot)
        return
    if plot:
        raise ValueError("--plot draws the layer's load: leave out --model")
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("--model needs transformers: run `pip install 'transformers>=5.17'`")
    generate_and_report(model, prompt or _PROMPTS, max_new_tokens, not eager, ranks, device)
