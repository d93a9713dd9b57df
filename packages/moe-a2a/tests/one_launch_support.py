"""Random stored weights, their FP64 meaning, and the one-launch kernel over plain GPU memory."""

import time
from typing import NamedTuple

import torch
from torch.nn import functional

from mnnvl_memory import formats
from mnnvl_memory.devices import available_sms
from mnnvl_memory.local import run_ranks
from moe_a2a import ExpertPlacement
from moe_a2a.experts import Activation, Experts, ExpertSpec, MoEWeightPack, SharedExpert
from moe_a2a.one_launch import LayerKernel, LayerLayout, LayerRounds, Variant, obstacle

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
ACTIVATIONS = {
    "swiglu": Activation("swiglu", 2.5, 1.702, 1.0),
    "geglu": Activation("geglu"),
    "situ": Activation("situ", alpha=2.0, beta=1.5),
    "relu2": Activation("relu2"),
}


class Kind(NamedTuple):
    """All that selects a build. "int4" has groups of 32, and "int4_128" of 128."""

    format: str
    rows: str = "bf16"
    activation: str = "swiglu"
    bias: bool = False
    shared: str = ""

    def __str__(self):
        extras = ["bias"] * self.bias + [f"shared_{self.shared}"] * bool(self.shared)
        return "-".join([*self[:3], *extras])

    @property
    def takes_ragged_sizes(self):
        return not {"block_fp8", "int4_128"} & {self.format, self.rows, self.shared}

    def library(self):
        model = Model(self, 1, 128, 128, device="cpu")
        return Variant.of(model.spec, model.shared_spec).library()


# Each is a build, so ep-backends' `test_layer_formats.py` keeps to these.
KINDS = [
    Kind("block_fp8", "block_fp8"),
    Kind("bf16"),
    Kind("bf16", bias=True),
    Kind("bf16", activation="geglu"),
    Kind("block_fp8", "block_fp8", "situ", bias=True),
    Kind("block_fp8", "block_fp8", "relu2"),
    Kind("channel_fp8"),
    Kind("channel_fp8", "block_fp8", "geglu"),
    Kind("tensor_fp8"),
    Kind("tensor_fp8", "block_fp8"),
    Kind("mxfp4", bias=True),
    Kind("mxfp4", activation="situ"),
    Kind("mxfp4", "block_fp8"),
    Kind("mxfp4", "block_fp8", bias=True),
    Kind("int4"),
    Kind("int4_128"),
    Kind("nvfp4"),
    Kind("nvfp4", activation="relu2", bias=True),
    Kind("bf16", activation="relu2", shared="bf16"),
    Kind("block_fp8", "block_fp8", shared="mxfp4"),
    Kind("int4", shared="bf16"),
    Kind("mxfp4", shared="block_fp8"),
    Kind("mxfp4", "block_fp8", shared="block_fp8"),
]


def libraries():
    """To build them before the tests run."""
    return [it.library() for it in KINDS]


def random_matrices(format, experts, rows, depth, projection_of_row):
    """Stored tensors by suffix, and what they mean. Neighbouring scales differ by up to 4 times."""

    def spread(*shape, size):
        return size * depth**-0.5 * 2 ** (2 * torch.rand(experts, *shape) - 1)

    def widened(scale):
        scale = scale.double().repeat_interleave(rows // scale.shape[1], 1)
        return scale.repeat_interleave(depth // scale.shape[2], 2)

    def by_projection(size):
        factors = spread(int(projection_of_row.max()) + 1, size=size)
        return factors.squeeze(1), factors[:, projection_of_row, None].double()

    if format == "bf16":
        values = (torch.randn(experts, rows, depth) * depth**-0.5).bfloat16()
        return {"": values}, values.double()
    if format.endswith("fp8"):
        values = (torch.randn(experts, rows, depth) * 64).clamp(-448, 448).to(E4M3)
        if format == "tensor_fp8":
            scale, factors = by_projection(1 / 64)
        elif format == "channel_fp8":
            factors = (scale := spread(rows, size=1 / 64))[..., None]
        else:
            factors = widened(scale := spread(rows // 128, depth // 128, size=1 / 64))
        return {"": values, "_scale": scale}, values.double() * factors
    codes = torch.randint(16, (experts, rows, depth))
    stored = {"": (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()}
    if format.startswith("int4"):
        scale = spread(rows, depth // (32 if format == "int4" else 128), size=1 / 5).bfloat16()
        return {**stored, "_scale": scale}, (codes - 8) * widened(scale)
    if format == "nvfp4":
        scale = (spread(rows, depth // 16, size=200 * depth**0.5)).to(E4M3)
        global_scale, factors = by_projection(1 / 600)
        stored |= {"_scale": scale, "_global_scale": global_scale}
        return stored, E2M1[codes] * widened(scale) * factors
    # Some rows rise by a factor of 4096 along their depth, and some groups are as small as can be.
    rise = torch.linspace(-12, 0, depth // 32) * torch.randint(2, (experts, rows, 1))
    exponents = (spread(rows, depth // 32, size=1 / 2).log2() + rise + 127).round()
    exponents[torch.rand(exponents.shape) < 0.02] = 0
    return {**stored, "_scale": exponents.byte()}, E2M1[codes] * widened(
        2 ** (exponents.double() - 127)
    )


class Bank:
    """Random experts, as a pack and in FP64."""

    def __init__(self, format, kind, experts, hidden, inner, run, device):
        self.activation = ACTIVATIONS[kind.activation]
        rows = (1 + self.activation.is_gated) * inner
        self.is_up = torch.arange(rows) // (run or inner) % 2
        tensors, self.dense = {}, []
        for name, shape, projections in (
            ("w13", (rows, hidden), self.is_up),
            ("w2", (hidden, inner), torch.zeros(hidden).long()),
        ):
            stored, meant = random_matrices(format, experts, *shape, projections)
            bias = (torch.randn(experts, shape[0]) / 2 * kind.bias).bfloat16()
            stored |= {"_bias": bias} if kind.bias else {}
            tensors |= {name + suffix: it.contiguous() for suffix, it in stored.items()}
            self.dense.append((meant.to(device), bias.double().to(device)))
        format = format.removesuffix("_128")
        self.pack = MoEWeightPack(**tensors, format=format, gate_run=run).to(device)

    def activations(self, expert, x, in_fp8):
        (w13, bias), (kind, clamp, alpha, beta) = self.dense[0], self.activation
        first = as_rows(x.double(), in_fp8) @ w13[expert].T + bias[expert]
        first = first.bfloat16().double()
        if kind == "relu2":
            return first.relu().square()
        gate, up = (first[:, self.is_up == it] for it in (0, 1))
        if kind == "geglu":
            return functional.gelu(gate, approximate="tanh") * up
        if kind == "situ":
            return alpha * (gate / alpha).tanh() * gate.sigmoid() * beta * (up / beta).tanh()
        gate = gate.clamp(max=clamp)
        return gate * (alpha * gate).sigmoid() * (up.clamp(-clamp, clamp) + beta)

    def __call__(self, expert, x, in_fp8):
        w2, bias = self.dense[1]
        return as_rows(self.activations(expert, x, in_fp8), in_fp8) @ w2[expert].T + bias[expert]


def as_rows(values, in_fp8):
    if not in_fp8:
        return values
    codes, scales = formats.quantize_block_fp8(values.float())
    return codes.double() * scales.double().repeat_interleave(128, 1)


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    shared_weights: torch.Tensor | None

    def part(self, start, stop):
        return Batch(*(None if it is None else it[start:stop].clone() for it in self))


class Model:
    def __init__(self, kind, experts, hidden, inner, run=None, device="cuda"):
        torch.manual_seed(0)
        self.experts, self.device, self.shared, self.shared_spec = experts, device, None, None
        self.routed = Bank(kind.format, kind, experts, hidden, inner, run, device)
        activation = self.routed.activation
        self.spec = ExpertSpec.of(self.routed.pack, hidden, activation, row_format=kind.rows)
        if kind.shared:
            self.shared = Bank(kind.shared, kind, 1, hidden, inner + 256, None, device)
            self.shared_spec = self.spec.for_shared(self.shared.pack)

    def batch(self, tokens, top_k):
        x = (torch.randn(tokens, self.spec.hidden) * (0.5 + torch.rand(tokens, 1))).bfloat16()
        ids = torch.rand(tokens, self.experts).topk(top_k).indices.int()
        weights = 0.5 + torch.rand(tokens, top_k), 0.5 + torch.rand(tokens)
        return Batch(*(it.to(self.device) for it in (x, ids, *weights)))

    def errors(self, batch, output):
        """Of each token, relative to its norm."""
        wanted = torch.zeros_like(batch.x, dtype=torch.float64)
        for expert in range(self.experts):
            weight = (batch.weights * (batch.ids == expert)).sum(1, keepdim=True)
            wanted += weight * self.routed(expert, batch.x, self.spec.row_format)
        if self.shared:
            weight = 1 if batch.shared_weights is None else batch.shared_weights[:, None]
            wanted += weight * self.shared(0, batch.x, self.shared_spec.row_format)
        return (output - wanted).norm(dim=1) / wanted.norm(dim=1)

    def verify(self, batch, output):
        # A sum that differs in its last bits can round an FP8 activation the other way.
        in_fp8 = self.spec.row_format or (self.shared and self.shared_spec.row_format)
        errors = self.errors(batch, output)
        assert errors.max() < (0.06 if in_fp8 else 0.012)
        assert errors.mean() < 0.02


class Ranks:
    """Each rank's end of the kernel, made before any of them waits for another."""

    def __init__(self, model, count, top_k, capacity):
        self.model, self.count = model, count
        specs = model.spec, model.shared_spec
        self.layout = LayerLayout.of(count, model.experts, top_k, capacity, *specs)
        # All that the kernel does not write reads as NaN.
        self.memory = torch.full((count, self.layout.size), 255, dtype=torch.uint8, device="cuda")
        self.rounds = [LayerRounds(self.memory, self.layout, it, 10) for it in range(count)]
        self.reset()

    def reset(self):
        for it in self.rounds:
            it.reset(range(self.count))

    def run(self, batches, labels=None, blocks=None, late_rank=None):
        """The outputs for each rank's list of batches."""
        model, homes = self.model, ExpertPlacement(self.model.experts, self.count)
        outputs = [[torch.zeros_like(it.x) for it in own] for own in batches]

        def on_rank(context):
            rank, shared = context.rank, None
            own = homes.experts_of(rank)
            pack = model.routed.pack.select(slice(own.start, own.stop))
            experts = Experts(model.spec, model.spec.check(pack, len(own)), 1)
            if model.shared:
                tensors = model.shared_spec.check(model.shared.pack, 1)
                shared = SharedExpert(model.shared_spec, tensors, 1)
            assert not obstacle(self.layout, experts, shared)
            sms = blocks or available_sms(context.device)
            kernel = LayerKernel(self.rounds[rank], experts, None, sms, True, shared)
            context.synchronize()
            time.sleep(0.5 * (rank == late_rank))
            for batch, output in zip(batches[rank], outputs[rank], strict=True):
                kernel(*batch[:3], output, labels[rank] if labels else 7, batch.shared_weights)
            context.synchronize()

        torch.cuda.synchronize()
        run_ranks(on_rank, self.count, device="cuda", timeout_sec=200)
        return outputs

    def check(self):
        for it in self.rounds:
            it.check()
