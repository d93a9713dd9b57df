"""`ep-backends demo --model`: from a published checkpoint to text, with its speed and memory."""

from __future__ import annotations

import re
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from mnnvl_memory.commands import console, run_on_ranks
from mnnvl_memory.devices import DeviceLike
from mnnvl_memory.local import RankContext
from mnnvl_memory.votes import allgather, vote
from moe_a2a import ExpertPlacement

from .. import hf
from ..hf._files import folder_or_name
from .backends import path_taken, span_of
from .load import show_load

_NO_BAR = {"disable": True}


@dataclass(frozen=True)
class _Report:
    path: str
    experts: range
    weight_bytes: int
    peak_bytes: int
    #: Each prompt, and its answer.
    answers: list[tuple[str, str]]
    new_tokens: int
    seconds: float
    rows_by_rank: list[int]


def _proc_bytes(file: str, field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc", file).read_text())
    assert found is not None
    return 1024 * int(found[1])


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return _proc_bytes("meminfo", "MemAvailable")


def _empty_model(context: RankContext, name: str) -> tuple[Any, Any]:
    """The tokenizer, and the model on the meta device."""
    import transformers

    # The progress bar's own lock is a semaphore, which a rank's process would leave behind.
    transformers.logging.tqdm.set_lock(threading.RLock())
    if context.rank != 0:  # A download keeps its bar, since any rank may be the one that makes it.
        transformers.logging.set_tqdm_hook(lambda bar, it, named: bar(*it, **named | _NO_BAR))
    name = folder_or_name(name)
    config = transformers.AutoConfig.from_pretrained(name)
    is_text_only = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = "AutoModelForCausalLM" if is_text_only else "AutoModelForImageTextToText"
    dtype = torch.float32 if context.device.type == "cpu" else torch.bfloat16
    with torch.device("meta"):
        model = getattr(transformers, auto).from_config(config, dtype=dtype)
    if settings := getattr(config, "quantization_config", None):
        model.config.quantization_config = settings  # It may have only the config's text part.
    return _tokenizer_of(name), model


def _tokenizer_of(name: str) -> Any:
    """Without its files, transformers blames a missing library, or makes an empty one up."""
    from transformers import AutoTokenizer

    lack = f"{name} has no tokenizer that loads: save the original model's tokenizer there"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except ValueError as error:
        raise ValueError(f"{lack}. transformers says: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(lack)
    return tokenizer


def _require_room(context: RankContext, name: str, model: Any) -> None:
    ranks, step = context.world_size, "sizing the model"
    needed = vote(context.comm, step, lambda: hf.bytes_per_rank(model, name, ranks))
    place = socket.gethostname()
    if context.device.type == "cuda":
        place = str(torch.cuda.get_device_properties(context.device).uuid)
    sharers = allgather(context.comm, step, place).count(place)
    free = min(allgather(context.comm, step, _free_bytes(context.device) // sharers))
    summary = f"{name} needs {decimal(needed)} per rank for its weights on {ranks} ranks"
    if needed > free:
        raise ValueError(
            f"{summary}, but a rank has only {decimal(free)} free: spread it over more devices, or "
            "take a quantised checkpoint"
        )
    console(context).print(Text(f"{summary}, and each has {decimal(free)} free."), soft_wrap=True)


def _tokenize(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        batch = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        batch = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    if not batch.input_ids.numel():
        raise ValueError(f"the tokenizer gives no tokens for the prompt {prompt!r}")
    return batch


def _run(
    context: RankContext, name: str, prompts: Sequence[str], max_new_tokens: int, graphs: bool
) -> _Report:
    tokenizer, model = vote(context.comm, f"opening {name}", lambda: _empty_model(context, name))
    _require_room(context, name, model)
    device, own = context.device, prompts[context.rank :: context.world_size]
    inputs = vote(context.comm, "tokenizing", lambda: [_tokenize(tokenizer, it) for it in own])
    sharded = hf.shard_experts(model, context.process_group, device=device, checkpoint=name)
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "do_sample": False}

    def generate(batches: Sequence[Any]) -> list[torch.Tensor]:
        with sharded.serving():
            outputs = [model.generate(**it.to(device), **options)[0] for it in batches]
        return [it[given.input_ids.shape[1] :] for it, given in zip(outputs, batches, strict=True)]

    if device.type == "cuda":
        if graphs and model._can_compile_fullgraph:
            console(context).print("Compiling CUDA graphs, which --eager skips.")
            longest = max((it.input_ids.shape[1] for it in inputs), default=0)
            options.update(cache_implementation="static", max_cache_len=longest + max_new_tokens)
        generate(inputs[:1])  # So that no compilation is timed.
    before, started = sharded.rows_by_rank(), time.perf_counter()
    outputs = generate(inputs)
    seconds = time.perf_counter() - started
    rows = [now - it for now, it in zip(sharded.rows_by_rank(), before, strict=True)]
    backend = sharded.backends[0]
    how = ", in CUDA graphs" * ("cache_implementation" in options)
    path = path_taken(context, backend) + how
    experts = ExpertPlacement(backend.params.num_experts, context.world_size)
    sharded.destroy()
    plain = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    is_cuda = device.type == "cuda"
    return _Report(
        path,
        experts.experts_of(context.rank),
        sum(it.nbytes for it in (*model.parameters(), *model.buffers())),
        torch.cuda.max_memory_reserved(device) if is_cuda else _proc_bytes("self/status", "VmHWM"),
        list(zip(own, (tokenizer.decode(it, **plain) for it in outputs), strict=True)),
        sum(map(len, outputs)),
        seconds,
        rows,
    )


def generate_and_report(
    name: str,
    prompts: Sequence[str],
    max_new_tokens: int,
    graphs: bool,
    ranks: int | None,
    device: DeviceLike,
) -> None:
    job = name, prompts, max_new_tokens, graphs
    reports = run_on_ranks(_run, *job, ranks=ranks, default_ranks=2, device=device, processes=True)
    out = console()
    for prompt, answer in (it for report in reports for it in report.answers):
        out.print(Text(f"\n> {prompt}", style="dim"), Text(answer.strip()), sep="\n")
    tokens, seconds = sum(it.new_tokens for it in reports), max(it.seconds for it in reports)
    out.print(f"\nPath:  {reports[0].path}")
    out.print(
        f"Speed: {tokens} tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens per second"
    )
    table = Table()
    for heading in ("rank", "experts", "weights", "peak memory", "new tokens"):
        table.add_column(heading, justify="right")
    for rank, it in enumerate(reports):
        sizes = decimal(it.weight_bytes), decimal(it.peak_bytes)
        table.add_row(str(rank), span_of(it.experts), *sizes, str(it.new_tokens))
    out.print(table)
    show_load("Rows that each rank's experts computed", {"rows": reports[0].rows_by_rank}, None)
