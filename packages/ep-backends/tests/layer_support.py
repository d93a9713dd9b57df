"""Seeded experts and batches for `MoELayer`, and its answer in FP64."""

import dataclasses
import math
from pathlib import Path
from typing import NamedTuple

import torch
from variants import reserve_memory

import ep_backends as ep
from mnnvl_memory.local import RankContext
from mnnvl_memory.timing import capture_graph
from moe_a2a import ExpertPlacement

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
GRANITE_RECORDING = Path(__file__).parents[3] / "benchmarks/data/granite_routing.safetensors"


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor

    def to(self, device):
        return Batch(*(it.to(device) for it in self))


def to_blocks(matrices):
    """Block FP8 of `[experts, rows, columns]`: the values, and a scale for each 128 × 128."""
    blocks = matrices.float().unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
    scales = blocks.abs().amax((2, 4), keepdim=True) / 448
    return (blocks / scales).to(FP8).view(matrices.shape), scales[:, :, 0, :, 0].contiguous()


def through_fp8(rows):
    blocks = rows.float().unflatten(1, (-1, 128))
    scales = (blocks.abs().amax(2, keepdim=True) / 448).clamp(min=1e-30)
    return ((blocks / scales).to(FP8).double() * scales).flatten(1)


@dataclasses.dataclass
class Model:
    """All experts of a layer, on the CPU. `options` are the activation's."""

    whole: ep.MoEWeightPack
    top_k: int
    options: dict = dataclasses.field(default_factory=dict)
    dispatch_format: ep.QuantFormat | None = None

    @classmethod
    def random(cls, experts, hidden, inner, top_k, *, fp8=False, seed=0, **options):
        generator = torch.Generator().manual_seed(seed)

        def matrices(rows, columns):
            values = torch.randn(experts, rows, columns, generator=generator) / columns**0.5
            if not fp8:
                return values.to(BF16), None
            values, scales = to_blocks(values)  # Unlike scales show one that is misplaced.
            return values, scales * (0.5 + torch.rand(scales.shape, generator=generator))

        (w13, w13_scale), (w2, w2_scale) = matrices(2 * inner, hidden), matrices(hidden, inner)
        return cls(ep.MoEWeightPack(w13, w2, w13_scale, w2_scale), top_k, options)

    @property
    def experts(self):
        return len(self.whole.w2)

    @property
    def hidden(self):
        return self.whole.w2.shape[1]

    @property
    def is_fp8(self):
        return self.whole.w2_scale is not None

    def pack(self, experts, device="cpu"):
        return self.whole.select(slice(experts.start, experts.stop)).to(device, copy=True)

    def load_expert(self, expert):
        return self.pack(range(expert, expert + 1))

    def create(self, context, capacity=32, weights=None, **options):
        ranks, rank, device = context.world_size, context.rank, context.device
        own = ExpertPlacement(self.experts, ranks).experts_of(rank)
        layer = ep.MoELayer(
            ep.BootstrapConfig(ranks, rank, device=device),
            ep.MoEEpCommParams(
                self.experts,
                self.top_k,
                capacity,
                self.hidden,
                dispatch_format=self.dispatch_format,
            ),
            weights or self.pack(own, device),
            **{"comm_backend": context.comm, "timeout_sec": 30, **self.options, **options},
        )
        reserve_memory(device)
        return layer

    def batch(self, tokens, seed, hot=()):
        """Uniform routing, but for the `hot` experts, which every token picks."""
        generator = torch.Generator().manual_seed(seed)
        scores = torch.rand(tokens, self.experts, generator=generator)
        scores[:, list(hot)] += 1
        return Batch(
            torch.randn(tokens, self.hidden, generator=generator).to(BF16),
            scores.topk(self.top_k).indices.int(),
            torch.rand(tokens, self.top_k, generator=generator) + 0.5,
        )

    def _matrix(self, values, scales, expert):
        if scales is None:
            return values[expert].double()
        return values[expert].double() * scales[expert].kron(torch.ones(128, 128))

    def reference(self, batch):
        """In FP64. With FP8 weights, the inputs of both GEMMs are quantised as the format says."""
        x, ids, weights = batch.to("cpu")
        w13, w2, w13_scale, w2_scale = self.whole
        clamp = self.options.get("activation_clamp", math.inf)
        alpha = self.options.get("activation_alpha", 1)
        quantized = through_fp8 if self.is_fp8 else torch.Tensor.double
        total = torch.zeros(x.shape, dtype=torch.float64)
        for expert in set(ids.flatten().tolist()) & set(range(self.experts)):
            token, pick = (ids == expert).nonzero(as_tuple=True)
            both = quantized(x[token]) @ self._matrix(w13, w13_scale, expert).T
            gate, up = (both.to(BF16).double() if self.is_fp8 else both).chunk(2, dim=1)
            gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
            inner = (
                gate / (1 + (-alpha * gate).exp()) * (up + self.options.get("activation_beta", 0))
            )
            rows = quantized(inner) @ self._matrix(w2, w2_scale, expert).T
            total.index_add_(0, token, rows * weights[token, pick, None])
        return total

    def verify(self, results):
        """`results` are pairs of a batch and its output.

        One wrong expert moves a token by a good part of its norm. Rounding has no bias, so over
        all tokens an error of 1% in a scale stands out too.
        """
        got = torch.cat([output.cpu().double() for _, output in results])
        wanted = torch.cat([self.reference(batch) for batch, _ in results])
        self.compare(got, wanted)

    def compare(self, got, wanted):
        # An FP8 value that rounds the other way moves by up to an eighth, and a block's largest
        # value takes the others along.
        allowed = (0.06 if self.is_fp8 else 0.015) * wanted.norm(dim=1)
        errors = (got - wanted).norm(dim=1)
        assert (errors <= allowed).all(), (
            f"a token is off: {(errors / allowed).nan_to_num(9).max()}"
        )
        gain = (got * wanted).sum() / wanted.square().sum()
        assert abs(gain - 1) < 0.003, f"the outputs are scaled by {gain}"


def among(context, ranks):
    """A context of `ranks` in that order, or None on any other. Collective."""
    is_in = context.rank in ranks
    comm = context.comm.Split(is_in, ranks.index(context.rank) if is_in else 0)
    return RankContext(comm, context.device) if is_in else None


def run(context, layer, batch, **options):
    """One call, with the other work kept apart, as lanes need. Gives a pair for `verify`."""
    given = batch.to(context.device)
    context.synchronize()
    output = layer(*given, **options)
    context.synchronize()
    layer.check()
    return batch, output.cpu()


class Replayed:
    """`run` for batches of one size. On a GPU, all are replays of the graph captured here."""

    def __init__(self, context, layer, like):
        self._layer, self._inputs = layer, Batch(*(it.to(context.device, copy=True) for it in like))
        self.launch = (
            capture_graph(context, self._call).replay
            if layer.device.index is not None
            else self._call
        )

    def _call(self):
        self.output = self._layer(*self._inputs)

    def __call__(self, context, batch):
        for ours, given in zip(self._inputs, batch, strict=True):
            ours.copy_(given)
        context.synchronize()
        self.launch()
        context.synchronize()
        self._layer.check()
        return batch, self.output.to("cpu", copy=True)


def imbalance(load):
    """The busiest rank's part of `expert_load()`, over the mean of the ranks that served any."""
    by_rank = load.sum(dim=1).double()
    return float(by_rank.max() / by_rank[by_rank > 0].mean())
