"""`ep-backends demo`: one MoE layer against a single process, or a real model's text."""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.table import Table
from rich.text import Text

from mnnvl_memory.commands import (
    DeviceOption,
    Hardware,
    PlotOption,
    RanksOption,
    console,
    run_on_ranks,
)
from mnnvl_memory.local import RankContext
from mnnvl_memory.votes import vote
from moe_a2a import ExpertPlacement

from .. import MoEEpCommParams
from ..hf import shard_experts
from .backends import create_layer, protocols_of
from .experts import BF16_TOLERANCE, SeededExperts, relative_error
from .load import show_load
from .workload import Tokens

_HIDDEN_SIZE = 512
_EXPERT_SIZE = 256
_TOP_K = 4
_HOT_EXPERTS = 2
_SPARE_SLOTS_A_RANK = 2
_TOKEN_COUNTS = (64, 17, 40, 5)
_PROMPTS = ("Explain in two sentences why the sky is blue.", "Name three rivers in Europe.")


def _path_taken(context: RankContext, backend: Any) -> str:
    protocols = protocols_of(backend)
    how = f", {protocols} protocol" if protocols else ""
    return f"{Hardware.of(context)}; backend {backend.backend_name}{how}"


def _span(experts: range) -> str:
    return f"{experts[0]}-{experts[-1]}" if experts else "none"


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
        path = _path_taken(context, layer.exchange)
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
        cells = rank, _span(it.experts), it.tokens, *it.sent, it.rows_computed[0]
        table.add_row(*map(str, cells))
    out.print(table)
    before, after = zip(*(it.rows_computed for it in reports), strict=True)
    title = f"Rows computed, when every token picks experts {_span(range(_HOT_EXPERTS))}"
    show_load(title, {"before a rebalance": before, "after it": after}, plot)
    error = float(torch.tensor([it.errors for it in reports]).max())  # This max keeps a NaN.
    summary = f"Largest error against one process in FP32: {error:.2%} of a token's norm"
    if not error <= BF16_TOLERANCE:
        raise RuntimeError(f"{summary}, above the {BF16_TOLERANCE:.0%} that BF16 explains")
    out.print(f"{summary}. [green]OK[/]")


@dataclass(frozen=True)
class _ModelReport:
    path: str
    experts: range
    parameters: tuple[int, int]
    answers: list[tuple[str, str]]


def _load(context: RankContext, name: str) -> tuple[Any, Any]:
    import transformers

    # The progress bar's own lock is a semaphore, which a rank's process would leave behind.
    transformers.logging.tqdm.set_lock(threading.RLock())
    if context.rank != 0:
        transformers.logging.disable_progress_bar()
    dtype = torch.float32 if context.device.type == "cpu" else torch.bfloat16
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def _run_model(
    context: RankContext, name: str, prompts: Sequence[str], max_new_tokens: int
) -> _ModelReport:
    tokenizer, model = vote(context.comm, f"loading {name}", lambda: _load(context, name))
    whole = model.num_parameters()
    sharded = shard_experts(model, context.process_group, device=context.device)
    answers = []
    with sharded.serving():
        for prompt in prompts[context.rank :: context.world_size]:
            if tokenizer.chat_template:
                chat = [{"role": "user", "content": prompt}]
                inputs = tokenizer.apply_chat_template(
                    chat, add_generation_prompt=True, return_tensors="pt"
                )
            else:
                inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
            tokens = model.generate(
                **inputs.to(context.device), max_new_tokens=max_new_tokens, do_sample=False
            )
            new_tokens = tokens[0, inputs["input_ids"].shape[1] :]
            answer = tokenizer.decode(
                new_tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            answers.append((prompt, answer))
    context.synchronize()
    backend = sharded.backends[0]
    path = _path_taken(context, backend)
    sharded.destroy()
    return _ModelReport(path, backend.local_experts, (model.num_parameters(), whole), answers)


def _print_model(reports: Sequence[_ModelReport]) -> None:
    out = console()
    out.print(f"Path: {reports[0].path}")
    for rank, report in enumerate(reports):
        kept, whole = report.parameters
        share = f"experts {_span(report.experts)}, {kept:,} of {whole:,} parameters"
        out.print(f"\n[bold]Rank {rank}[/] holds {share}")
        for prompt, answer in report.answers:
            out.print(Text(f"> {prompt}", style="dim"), Text(answer.strip()), sep="\n")


def demo(
    model: Annotated[
        str | None, typer.Option(help="Generate text with this transformers MoE model or folder.")
    ] = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="For --model. Repeat it; the ranks share them out.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="For --model.")] = 64,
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
    job = (model, prompt or _PROMPTS, max_new_tokens)
    _print_model(
        run_on_ranks(_run_model, *job, ranks=ranks, default_ranks=2, device=device, processes=True)
    )
