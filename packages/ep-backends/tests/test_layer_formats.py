"""`MoELayer` in every weight format, with every activation and a shared expert, against FP64."""

import dataclasses
import functools

import pytest
import torch
from format_support import PackedModel, random_pack
from layer_support import BF16, Replayed, among, run

import ep_backends as ep
from mnnvl_memory import InvalidSetupError, PeerMismatchError
from mnnvl_memory.local import run_ranks

#: A device and a backend.
PATHS = [
    pytest.param("cpu", "auto", id="cpu"),
    pytest.param("cuda", "nvlink_one_sided", id="portable", marks=pytest.mark.gpu),
    pytest.param("cuda", "one_launch", id="one_launch", marks=pytest.mark.gpu),
]
GPT_OSS = {"activation_clamp": 1.5, "activation_alpha": 1.702, "activation_beta": 1.0}
SITU = {"activation": "situ", "activation_alpha": 1.5, "activation_beta": 2.5}
GEGLU, RELU2 = {"activation": "geglu"}, {"activation": "relu2"}
# On a GPU, Triton compiles for each shape and number of local experts, so that stays the same.
LOCAL_EXPERTS = 3


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str
    options: dict = dataclasses.field(default_factory=dict)
    hidden: int = 256
    inner: int = 128
    bias: bool = False
    fp8_rows: bool = False
    gate_run: int | None = None
    #: The shared expert's kind and width.
    shared: tuple[str, int] | None = None

    def model(self, ranks, backend="auto", seed=0):
        pack = functools.partial(random_pack, gated=self.options != RELU2, bias=self.bias)
        sizes = LOCAL_EXPERTS * ranks, self.hidden, self.inner
        shared = self.shared and pack(self.shared[0], 1, self.hidden, self.shared[1], seed=seed + 1)
        return PackedModel(
            pack(self.kind, *sizes, gate_run=self.gate_run, seed=seed),
            top_k=2,
            options={**self.options, "backend": backend},
            dispatch_format=ep.QuantFormat.DeepSeekFp8 if self.fp8_rows else None,
            shared=shared,
        )


CASES = {
    "bf16_geglu": Case("bf16", GEGLU, inner=192),
    "bf16_bias": Case("bf16", GPT_OSS, bias=True),
    "block_fp8_situ_bias": Case("block_fp8", SITU, bias=True),
    "block_fp8_relu2": Case("block_fp8", RELU2, inner=256),
    "channel_fp8": Case("channel_fp8", hidden=192, inner=64),
    "channel_fp8_fp8_rows": Case("channel_fp8", GEGLU, fp8_rows=True),
    "tensor_fp8_in_runs": Case("tensor_fp8", gate_run=8),
    "tensor_fp8_fp8_rows": Case("tensor_fp8", fp8_rows=True),
    "mxfp4_gpt_oss": Case("mxfp4", GPT_OSS, hidden=320, inner=192, bias=True, gate_run=1),
    "mxfp4_situ": Case("mxfp4", SITU),
    "mxfp4_fp8_rows": Case("mxfp4", GPT_OSS, fp8_rows=True, bias=True, gate_run=1),
    "int4": Case("int4"),
    "int4_128": Case("int4_128", inner=256),
    "nvfp4": Case("nvfp4", inner=192),
    "nvfp4_relu2": Case("nvfp4", RELU2, bias=True),
    "mxfp4_shared_block_fp8": Case("mxfp4", fp8_rows=True, shared=("block_fp8", 256)),
    "int4_shared_bf16": Case("int4", shared=("bf16", 192)),
    "block_fp8_shared_mxfp4": Case("block_fp8", shared=("mxfp4", 128)),
}
# Sizes that only the portable path takes.
ODD_CASES = {
    "nvfp4": Case("nvfp4", GEGLU, hidden=80, inner=48, shared=("nvfp4", 16)),
    "channel_fp8": Case("channel_fp8", RELU2, hidden=75, inner=37, bias=True, shared=("bf16", 5)),
}


def check_against_fp64(model, ranks, device):
    def on_rank(context):
        rank = context.rank
        batch = model.batch((70, 0, 7, 1)[rank % 4], rank, hot=[1])
        batch.ids[5:6] = -1
        with model.create(context, 70) as layer:
            results = [run(context, layer, batch)]
            alone = run(context, layer, type(batch)(*(it[-1:] for it in batch)))
            assert torch.equal(alone[1], results[0][1][-1:])
            replayed = Replayed(context, layer, model.batch(5, 0))
            return [*results, replayed(context, model.batch(5, 100 + rank))]

    model.verify([it for results in run_ranks(on_rank, ranks, device=device) for it in results])


@pytest.mark.parametrize(
    "ranks", [2, *(pytest.param(it, marks=pytest.mark.slow) for it in (1, 4, 8))]
)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("where", "backend"), PATHS)
def test_it_matches_fp64_with_the_same_bits_in_any_batch(where, backend, case, ranks):
    check_against_fp64(CASES[case].model(ranks, backend), ranks, where)


@pytest.mark.parametrize("case", ODD_CASES)
def test_sizes_need_only_fit_the_format(device, case):
    check_against_fp64(ODD_CASES[case].model(2), 2, device)


def misreadings(pack):
    """What a reader could get wrong, in one tensor at a time."""
    for name, tensor in pack.tensors().items():
        if name.endswith("_bias"):
            yield {name: None}
        elif name.endswith("_scale"):
            yield {name: tensor.view(torch.uint8).roll(tensor.itemsize, -1).view(tensor.dtype)}
        elif tensor.dtype == torch.uint8:
            yield {name: tensor << 4 | tensor >> 4}


@pytest.mark.parametrize("case", [it for it in CASES if "shared" not in it])
def test_the_tolerance_catches_a_swapped_nibble_a_wrong_scale_and_a_missing_bias(case):
    model = dataclasses.replace(CASES[case], inner=256).model(1)
    batch = model.batch(8, 0)
    right = model.reference(batch)
    model.compare(right.to(BF16).double(), right)
    wrongs = [
        dataclasses.replace(model, whole=model.whole._replace(**it))
        for it in misreadings(model.whole)
    ]
    wrongs.append(dataclasses.replace(model, whole=model.whole._replace(w2=model.whole.w2.flip(0))))
    for wrong in wrongs:
        with pytest.raises(AssertionError, match="a token is off"):
            model.compare(wrong.reference(batch), right)


@pytest.mark.parametrize("case", ["int4_shared_bf16", "mxfp4_shared_block_fp8"])
@pytest.mark.parametrize(("where", "backend"), PATHS)
def test_shared_weights_and_an_output_of_the_callers(where, backend, case):
    model = CASES[case].model(2, backend)

    def on_rank(context):
        batch = model.batch(9, context.rank)
        gates = torch.linspace(-2, 2, 9).to(BF16)
        on_device = gates.float().to(context.device)
        with model.create(context) as layer:
            plain = run(context, layer, batch, shared_weights=on_device)[1]
            model.compare(plain.double(), model.reference(batch, gates))
            x, ids, weights = (it.to(context.device, copy=True) for it in batch)
            misaligned = x.new_empty(x.numel() + 1)[1:].view(x.shape)
            for output in torch.empty_like(x), misaligned, x:
                context.synchronize()
                result = layer(x, ids, weights, shared_weights=on_device[:, None], output=output)
                context.synchronize()
                assert result is output
                assert torch.equal(output.cpu(), plain)

    run_ranks(on_rank, 2, device=where)


def test_a_call_of_several_rounds_gives_each_its_shared_weights(monkeypatch):
    monkeypatch.setattr("ep_backends._layer.local._SCRATCH_BYTES", 1 << 14)
    model = CASES["int4_shared_bf16"].model(1)

    def on_rank(context):
        batch, gates = model.batch(11, 0), torch.linspace(-2, 2, 11)
        with model.create(context) as layer:
            assert layer.exchange.params.max_tokens_per_rank < 6
            found = layer(*batch, shared_weights=gates)
        model.compare(found.double(), model.reference(batch, gates))

    run_ranks(on_rank, 1, device="cpu")


@pytest.mark.slow
def test_it_compiles_as_one_graph():
    model = CASES["mxfp4_shared_block_fp8"].model(1)

    def block(layer, x, ids, weights, output):
        return layer(x, ids, weights, shared_weights=x[:, :1].sigmoid(), output=output) + 1

    def on_rank(context):
        compiled = torch.compile(block, fullgraph=True, backend="aot_eager", dynamic=True)
        with model.create(context) as layer:
            batch, ours, theirs = model.batch(5, 0), *torch.zeros(2, 5, 256, dtype=BF16)
            assert torch.equal(compiled(layer, *batch, ours), block(layer, *batch, theirs))
            assert torch.equal(ours, theirs)

    run_ranks(on_rank, 1, device="cpu")


@pytest.mark.parametrize(
    "case",
    [
        "nvfp4",
        "int4_shared_bf16",
        *(
            pytest.param(it, marks=pytest.mark.slow)
            for it in ("mxfp4_gpt_oss", "tensor_fp8_in_runs", "channel_fp8")
        ),
    ],
)
@pytest.mark.parametrize(("where", "backend"), PATHS)
def test_a_graph_follows_replicas_new_weights_and_a_recovery(where, backend, case):
    old, new = (CASES[case].model(2, backend, seed) for seed in (0, 7))

    def on_rank(context):
        batch, survivor = old.batch(16, context.rank, hot=[0]), among(context, [1])
        with old.create(context, redundant_experts=2 * LOCAL_EXPERTS) as layer:
            replayed = Replayed(context, layer, batch)
            layer.rebalance()
            old.verify([replayed(context, batch)])
            layer.update_weights(new.pack(layer.local_experts), shared_expert=new.shared)
            new.verify([replayed(context, batch)])
            context.synchronize()
            if survivor is not None:
                layer.recover([1], survivor.comm, load_expert=new.load_expert)
                new.verify([replayed(survivor, batch)])
            context.comm.barrier()

    run_ranks(on_rank, 2, device=where)


def test_a_rebound_shared_expert_is_noticed_until_it_is_updated():
    old, new = (CASES["int4_shared_bf16"].model(1, seed=seed) for seed in (0, 7))

    def on_rank(context):
        batch, shared = old.batch(4, 0), old.shared.to("cpu", copy=True)
        with old.create(context, shared_expert=shared) as layer:
            shared.w13.data, shared.w2.data = new.shared.w13, new.shared.w2
            layer.update_weights(new.whole)
            with pytest.raises(RuntimeError, match=r"shared_expert\.w13 has been rebound"):
                layer(*batch)
            layer.update_weights(new.whole, shared_expert=shared)
            new.verify([run(context, layer, batch)])

    run_ranks(on_rank, 1, device="cpu")


def test_what_does_not_fit_on_one_rank_is_an_error_on_every_rank():
    model = CASES["int4_shared_bf16"].model(2)
    own, asks_for_fp8 = model.pack(range(3)), {"dispatch_format": ep.QuantFormat.DeepSeekFp8}

    def on_rank(context):
        is_odd = context.rank == 1
        for message, options in (
            ("w13_scale must be", {"weights": own._replace(w13_scale=own.w13_scale[..., :2])}),
            ("w13 must be .* with relu2", RELU2),
            ("activation must be one of", {"activation": "gelu"}),
            (r"shared_expert: w13 must be .* \[1, ", {"shared_expert": own}),
            ("shared_expert: w13 is on meta", {"shared_expert": model.shared.to("meta")}),
        ):
            with pytest.raises(InvalidSetupError, match=f"rank 1: .*{message}"):
                model.create(context, **(options if is_odd else {}))
        with pytest.raises(InvalidSetupError, match="take rows in bf16, not in block_fp8"):
            dataclasses.replace(model, **asks_for_fp8).create(context)
        for name, options in (
            ("activation", GEGLU),
            ("format", {"weights": random_pack("int4_128", 3, 256, 128)}),
            ("shared_expert", {"shared_expert": None}),
        ):
            with pytest.raises(PeerMismatchError, match=f"{name} is"):
                model.create(context, **(options if is_odd else {}))

        with model.create(context) as layer:
            with pytest.raises(ValueError, match="different steps"):
                layer.update_weights(own, shared_expert=model.shared if is_odd else None)
            batch = model.batch(4, context.rank)
            for message, options in (
                ("shared_weights must be", {"shared_weights": torch.ones(4, 2)}),
                ("output must be", {"output": batch.x.float()}),
            ):
                with pytest.raises(ValueError, match=message):
                    layer(*batch, **options)
            model.verify([run(context, layer, batch)])

    run_ranks(on_rank, 2, device="cpu")


@pytest.mark.parametrize("case", ["bf16_bias", "mxfp4_shared_block_fp8"])
def test_the_callers_modes_change_no_bit(device, case):
    model = CASES[case].model(1)

    def on_rank(context):
        batch = model.batch(9, 0)
        batch = batch._replace(x=batch.x * 4096).to(context.device)
        with model.create(context) as layer:
            wanted = layer(*batch)
        with (
            torch.autocast(context.device.type, torch.float16),
            torch.device("meta"),
            model.create(context) as layer,
        ):
            found = layer(*batch)
        assert wanted.isfinite().all()
        assert torch.equal(found, wanted)

    run_ranks(on_rank, 1, device=device)
