"""Times `MoELayer`, from BF16 input to BF16 output. Every output is checked against FP32.

    python -m benchmarks.layer paths [--format block_fp8] [--tokens 128,512,2048] [--json]
    python -m benchmarks.layer formats --ranks 1 --shape 6144,2048,32,8
    python -m benchmarks.layer shared [--format int4] [--shared-format bf16]
    python -m benchmarks.layer parts
    python -m benchmarks.layer balance [--spare 8] [--hot 3] [--format block_fp8]

    benchmarks/baselines/build_deep_gemm.sh FOLDER
    export PYTHONPATH=FOLDER LD_PRELOAD=FOLDER/lane_sms.so
    LANE_SMS=16 python -m benchmarks.layer deep-gemm [--format mxfp4+fp8]
    LANE_SMS=64 python -m benchmarks.layer deep-gemm --ranks 2

The default shape is Qwen3-30B's. Several ranks have a lane each, and one rank has the whole GPU.
"""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from torch.nn import functional

import ep_backends as ep
from mnnvl_memory.commands import CommandLine, DeviceOption, JsonOption, token_counts
from mnnvl_memory.devices import available_sms, resolve_device
from mnnvl_memory.local import RankContext
from mnnvl_memory.timing import capture_graph
from moe_a2a.experts import Activation, ExpertSpec, SharedExpert

from .harness import TIMEOUT_SEC, Row, on_lanes, publish
from .workload import BF16, Shape, Workload

#: Hidden size, expert size, experts per rank and top-k.
MODELS = {
    "Qwen3-30B": (2048, 768, 16, 8),
    "DeepSeek-V3": (7168, 2048, 32, 8),
    "DeepSeek-V4-Flash": (4096, 2048, 32, 6),
}
#: The models that are timed beside DeepGEMM, for each format that it takes.
MODELS_OF = {
    "block_fp8": ["Qwen3-30B", "DeepSeek-V3"],
    "mxfp4+fp8": ["Qwen3-30B", "DeepSeek-V4-Flash"],
}
FORMATS = "block_fp8,bf16,channel_fp8,int4,mxfp4,nvfp4,mxfp4+fp8"
QWEN3 = "2048,768,128,8"
TOKENS = "128,512,2048"
# The error, relative to a token's norm, that rounding explains: to BF16, and to FP8 rows.
BF16_TOLERANCE, FP8_TOLERANCE = 0.02, 0.1

ShapeOption = Annotated[str, typer.Option(help="Hidden size, expert size, experts and top-k.")]
FormatOption = Annotated[
    str, typer.Option(help="Of the weights, such as int4. +fp8 asks for FP8 rows.")
]
app = CommandLine(help=__doc__ or "")


class Model:
    """Random experts of all ranks, and the one timer of a layer over them."""

    def __init__(self, shape: Shape, expert_size: int, format: str, device: Any = "cuda") -> None:
        if shape.experts % shape.ranks:
            raise ValueError(f"{shape.experts} experts do not divide among {shape.ranks} ranks")
        self.shape, self.expert_size, self.format = shape, expert_size, format
        self.device, self.each = resolve_device(device), shape.experts // shape.ranks
        self._generator = torch.Generator(self.device).manual_seed(0)
        self.packs = [self.random_pack(self.each, format) for _ in range(shape.ranks)]
        self.shared: ep.MoEWeightPack | None = None

    def random_pack(self, experts: int, format: str) -> ep.MoEWeightPack:
        def random(rows: int, depth: int) -> Tensor:
            matrices = torch.empty(experts, rows, depth, dtype=BF16, device=self.device)
            return matrices.normal_(0, depth**-0.5, generator=self._generator)

        hidden, inner = self.shape.hidden, self.expert_size
        plain = ep.MoEWeightPack(random(2 * inner, hidden), random(hidden, inner))
        return ep.quantize_experts(plain, format.removesuffix("+fp8"))

    @classmethod
    def parse(cls, sizes: str, ranks: int, format: str, device: Any) -> Model:
        hidden, expert_size, experts, top_k = map(int, sizes.split(","))
        return cls(Shape(ranks, hidden, top_k, experts), expert_size, format, device)

    def __str__(self) -> str:
        shape = self.shape
        return (
            f"Hidden {shape.hidden}, {self.format} experts of {self.expert_size}, "
            f"top-{shape.top_k} of {shape.experts}"
        )

    def measure(self, tokens: int, function: Callable[[Model, Workload], Row]) -> Row:
        def on_rank(context: RankContext) -> Row:
            row = {"tokens": tokens}
            if self.shape.ranks == 1 and self.device.type == "cuda":
                torch.cuda.set_stream(torch.cuda.Stream())  # It leaves the lane.
                row["lane_sms"] = available_sms(self.device)
            return {**row, **function(self, Workload(context, self.shape, tokens))}

        return on_lanes(on_rank, self.shape.ranks, self.device)

    def layer(self, work: Workload, backend: str = "auto", **options: Any) -> ep.MoELayer:
        shape, context = self.shape, work.context
        rows = ep.QuantFormat.DeepSeekFp8 if self.format.endswith("+fp8") else None
        sizes = shape.experts, shape.top_k, work.tokens, shape.hidden
        params = ep.MoEEpCommParams(*sizes, dispatch_format=rows)
        options = {"comm_backend": context.comm, "timeout_sec": self._timeout_sec(), **options}
        return ep.MoELayer(work.bootstrap, params, self.packs[context.rank], backend, **options)

    def time(self, work: Workload, step: Callable[[], Tensor], *, check: bool = True) -> float:
        """Microseconds for `step`, which gives the layer's output for `work`."""
        latest: list[Tensor] = []

        def keep() -> None:
            latest[:] = [step()]

        if self.device.type == "cuda":
            capture_graph(work.context, keep)  # Compiles and loads kernels while no rank waits.
        picks = self.shape.ranks * work.tokens * self.shape.top_k
        weights = 3 * self.shape.hidden * self.expert_size
        microseconds = work.time(keep, 20 + min(picks, self.shape.experts) * weights / 4e6)
        if check:
            self.check(work, latest[0])
        return microseconds

    def time_layer(self, work: Workload, layer: ep.MoELayer, *, check: bool = True) -> float:
        microseconds = self.time(work, partial(layer, *work.batch), check=check)
        layer.check()
        return microseconds

    def check(self, work: Workload, output: Tensor) -> None:
        def through(pack: ep.MoEWeightPack, index: int, x: Tensor) -> Tensor:
            one = ep.dequantize_experts(pack.select(slice(index, index + 1)), torch.float)
            gate, up = (x.float() @ one.w13[0].T).chunk(2, dim=1)
            return (functional.silu(gate) * up) @ one.w2[0].T

        x, ids, weights = work.batch
        expected = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            rank, index = divmod(expert, self.each)
            token, pick = (ids == expert).nonzero(as_tuple=True)
            expected[token] += (
                through(self.packs[rank], index, x[token]) * weights[token, pick, None]
            )
        if self.shared is not None:
            expected += through(self.shared, 0, x)
        error = float(((output.float() - expected).norm(dim=1) / expected.norm(dim=1)).max())
        work.context.synchronize()
        shared_format = self.shared and self.shared.format
        has_fp8_rows = self.format.endswith("+fp8") or "block_fp8" in (self.format, shared_format)
        if not error <= (FP8_TOLERANCE if has_fp8_rows else BF16_TOLERANCE):
            raise RuntimeError(f"a token is off by {error:.1%} of its norm")

    def _timeout_sec(self) -> float | None:
        return TIMEOUT_SEC if self.device.type == "cuda" else None


def time_paths(model: Model, work: Workload) -> Row:
    row = {}
    for name, backend in ("portable µs", "nvlink_one_sided"), ("one launch µs", "one_launch"):
        with model.layer(work, backend) as layer:
            row[name] = model.time_layer(work, layer)
    return {**row, "speed-up": row["portable µs"] / row["one launch µs"]}


def time_one_launch(model: Model, work: Workload) -> Row:
    with model.layer(work, "one_launch") as layer:
        return {f"{model.format} µs": model.time_layer(work, layer)}


def time_shared(model: Model, work: Workload) -> Row:
    context, pack = work.context, model.shared
    assert pack is not None
    rows = "block_fp8" if model.format.endswith("+fp8") else None
    routed = ExpertSpec.of(model.packs[0], model.shape.hidden, Activation(), row_format=rows)
    spec = routed.for_shared(pack)
    apart = SharedExpert(spec, spec.check(pack, 1), work.tokens)
    apart.load_kernels()
    with model.layer(work, "one_launch") as layer:

        def one_after_the_other() -> Tensor:
            output = layer(*work.batch)
            apart.add_to(output, work.unquantized, None)
            return output

        context.synchronize()
        row = {"apart µs": model.time(work, one_after_the_other)}
    with model.layer(work, "one_launch", shared_expert=pack) as layer:
        row["fused µs"] = model.time_layer(work, layer)
    return {**row, "speed-up": row["apart µs"] / row["fused µs"]}


def time_parts(model: Model, work: Workload) -> Row:
    context, pack = work.context, model.packs[work.context.rank]
    with model.layer(work, "nvlink_one_sided") as layer:
        whole = model.time_layer(work, layer)
    config = ep.NVLinkOneSidedConfig(comm_backend=context.comm)
    with ep.create_communication(work.bootstrap, work.params(), config) as backend:
        context.synchronize()
        grouped = backend.dispatch_grouped(*work.batch)
        context.synchronize()
        rows, offsets = grouped.hidden_states.clone(), grouped.expert_offsets.clone()
        generator = torch.Generator(context.device)
        inner = rows.new_empty(len(rows), model.expert_size).normal_(generator=generator)

        def gemms() -> None:
            functional.grouped_mm(rows, pack.w13.mT, offs=offsets)
            functional.grouped_mm(inner, pack.w2.mT, offs=offsets)

        def exchange() -> None:
            backend.dispatch_grouped(*work.batch)
            backend.combine_grouped(rows, output=work.output)

        gemms()
        context.synchronize()
        backend.combine_grouped(rows, output=work.output)
        context.synchronize()
        times = {"exchange µs": work.time(exchange, 20), "GEMMs µs": work.time(gemms, 200)}
        backend.check()
    return {"layer µs": whole, **times, "layer / parts": whole / sum(times.values())}


def time_balance(model: Model, work: Workload, spare: int, hot: int) -> Row:
    context = work.context

    def peak(layer: ep.MoELayer) -> float:
        by_rank = layer.expert_load().sum(dim=1).double()
        return float(by_rank.max() / by_rank.mean())

    with model.layer(work) as plain, model.layer(work, redundant_experts=spare) as spared:
        for layer in plain, spared:
            model.time_layer(work, layer)
        # The GPU's clock drifts by more than they differ, so each goes first as often as the other.
        times: dict[ep.MoELayer, list[float]] = {plain: [], spared: []}
        for layer in (plain, spared, spared, plain) * 4:
            times[layer].append(model.time_layer(work, layer, check=False))
        medians = map(statistics.median, times.values())
        row = dict(zip(("uniform µs", "uniform, spare slots µs"), medians, strict=True))
    # After the rebalance come other tokens than those that the placement was made for.
    skewed = dataclasses.replace(model.shape, hot=hot)
    before, after = (Workload(context, skewed, work.tokens, seed) for seed in (1, 2))
    with model.layer(work, redundant_experts=spare) as layer:
        row["skewed µs"] = model.time_layer(before, layer)
        row["peak / mean"] = peak(layer)
        start = time.perf_counter()
        layer.rebalance()
        row["rebalance ms"] = max(context.comm.allgather(time.perf_counter() - start)) * 1e3
        row["skewed, after µs"] = model.time_layer(after, layer)
        row["peak / mean, after"] = peak(layer)
    return row


def time_beside(baseline: Any, model: Model, work: Workload) -> Row:
    staged, alone = (model.time(work, step) for step in baseline.steps(work))
    with model.layer(work, "one_launch") as layer:
        ours = model.time_layer(work, layer)
    times = {"DeepGEMM µs": staged, "without staging": alone, "one launch µs": ours}
    return {**times, "speed-up": staged / ours}


def sweep(
    model: Model, function: Callable[[Model, Workload], Row], tokens: str, json: bool
) -> None:
    rows = [model.measure(count, function) for count in token_counts(tokens, None)]
    means = {}
    if "speed-up" in rows[0]:
        means["geometric_mean"] = round(statistics.geometric_mean(it["speed-up"] for it in rows), 2)
    publish(str(model), rows, json, **means)


@app.command()
def paths(
    format: FormatOption = "block_fp8",
    shape: ShapeOption = QWEN3,
    tokens: str = TOKENS,
    ranks: int = 8,
    json: JsonOption = False,
) -> None:
    """The one-launch kernel beside the portable path."""
    sweep(Model.parse(shape, ranks, format, "cuda"), time_paths, tokens, json)


@app.command()
def formats(
    formats: Annotated[str, typer.Option(help="Separated by commas.")] = FORMATS,
    shape: ShapeOption = QWEN3,
    tokens: str = TOKENS,
    ranks: int = 8,
    json: JsonOption = False,
) -> None:
    """The one-launch kernel in each weight format."""
    rows: dict[int, Row] = {count: {} for count in token_counts(tokens, None)}
    for format in formats.split(","):
        model = Model.parse(shape, ranks, format, "cuda")
        for count, row in rows.items():
            row |= model.measure(count, time_one_launch)
    publish(f"One launch in the shape {shape}", list(rows.values()), json)


@app.command()
def shared(
    format: FormatOption = "bf16",
    shared_format: Annotated[str, typer.Option(help="Of the shared expert's weights.")] = "bf16",
    shape: ShapeOption = QWEN3,
    tokens: str = TOKENS,
    ranks: int = 8,
    json: JsonOption = False,
) -> None:
    """A shared expert inside the one launch, beside that launch followed by the expert."""
    model = Model.parse(shape, ranks, format, "cuda")
    model.shared = model.random_pack(1, shared_format)
    sweep(model, time_shared, tokens, json)


@app.command()
def parts(
    shape: ShapeOption = QWEN3,
    tokens: str = TOKENS,
    ranks: int = 8,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """The portable path in BF16, beside its exchange and torch's two grouped GEMMs, each alone."""
    sweep(Model.parse(shape, ranks, "bf16", device), time_parts, tokens, json)


@app.command()
def balance(
    spare: Annotated[int, typer.Option(min=1, help="The layer's redundant_experts.")] = 8,
    hot: Annotated[int, typer.Option(min=1, help="Experts that every skewed token picks.")] = 3,
    format: FormatOption = "bf16",
    shape: ShapeOption = QWEN3,
    tokens: str = TOKENS,
    ranks: int = 8,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """Uniform routing with and without spare slots; skewed routing around one rebalance."""
    model = Model.parse(shape, ranks, format, device)
    sweep(model, partial(time_balance, spare=spare, hot=hot), tokens, json)


@app.command()
def deep_gemm(
    format: Annotated[str, typer.Option(help=" or ".join(MODELS_OF))] = "block_fp8",
    model: Annotated[list[str] | None, typer.Option(help=", ".join(MODELS))] = None,
    tokens: str = "1,8,128,512,2048",
    ranks: int = 8,
    json: JsonOption = False,
) -> None:
    """One launch beside DeepGEMM's Mega MoE. It reads the SM count once, so a run has one lane."""
    from .baselines.deep_gemm_layer import MegaMoE

    rows, means = [], {}
    for name in model or MODELS_OF[format]:
        hidden, expert_size, each, top_k = MODELS[name]
        experts = Model(Shape(ranks, hidden, top_k, each * ranks), expert_size, format)
        baseline = MegaMoE(experts.shape, experts.packs)
        for count in token_counts(tokens, None):
            baseline.make_room(count)
            rows.append({"model": name, **experts.measure(count, partial(time_beside, baseline))})
        ratios = (it["speed-up"] for it in rows if it["model"] == name)
        means[name] = round(statistics.geometric_mean(ratios), 2)
    publish(f"{format}, beside DeepGEMM", rows, json, geometric_means=means)


if __name__ == "__main__":
    app()
