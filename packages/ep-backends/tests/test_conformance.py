"""The contract, on every backend, protocol and device. Results are compared bit for bit."""

import dataclasses
import itertools

import pytest
import torch
from conformance import conform, params_for
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import FORMATS, Round
from variants import DEFAULT, ONE_SIDED, PEER_MEMORY, PROTOCOLS, create, every, on

from ep_backends import MoEEpCommParams, QuantFormat, SfLayout
from mnnvl_memory.local import run_ranks
from moe_a2a.one_sided._protocols import _grid

F16, F32 = torch.float16, torch.float32
BYTE_LAYOUTS = (SfLayout.layout_linear, SfLayout.layout_128x4, SfLayout.layout_8x4)


CHANGING_ROUNDS = [
    Round(1, 1024, late=(0, "dispatch")),
    Round(128, 1024, format="MXFP8", late=(1, "experts"), in_place=True),
    Round(0, late=(1, "dispatch")),
    Round((7, 0, 3), 512, top_k=3, format="NVFP4", combine=F16, stats=5, late=(0, "combine")),
    Round((128, 90), 1024, in_place=(True, False), late=(1, "combine")),
    Round((2, 1), 256, routing="dirty", weights=None, late=(0, "experts")),
    Round((1, 0), 256, rows=40, combine=F32, format="FP32", weights=F16),
    Round(4, 1024, late=(1, "experts")),
]


@every(PEER_MEMORY)
@pytest.mark.parametrize(
    "ranks", [pytest.param(2, marks=pytest.mark.quick), 4, pytest.param(8, marks=pytest.mark.slow)]
)
def test_changing_rounds_with_late_ranks(variant, device, ranks):
    for pdl in (True, False) if device == "cuda" else (True,):
        used = conform(variant, device, ranks, CHANGING_ROUNDS, graph=True, enable_pdl=pdl)
    if variant in ("fence", "sentinel", "cft"):
        assert set(used) == {(variant, variant)}
    if variant == "mixed":
        assert {("cft", "cft"), ("sentinel", "cft"), ("sentinel",) * 2, ("fence",) * 2} == set(used)


@pytest.mark.parametrize(
    ("variant", "device", "ranks"),
    [
        ("auto", "cpu", 4),
        ("torch_distributed", "cpu", 3),
        *(pytest.param("auto", "cuda", ranks, marks=pytest.mark.gpu) for ranks in (2, 4, 8)),
        pytest.param("two_sided", "cuda", 2, marks=pytest.mark.gpu),
        pytest.param("torch_distributed", "cuda", 2, marks=pytest.mark.gpu),
    ],
)
def test_ranks_as_processes(variant, device, ranks):
    grouped = Round((9, 4), 128, routing="dirty", format="MXFP8", quantize=True, alignment=4)
    for_graphs = variant == "auto"
    sequences = [CHANGING_ROUNDS, [grouped], [Round(5, 90, top_k=6)]]
    conform(variant, device, ranks, *sequences, mode="processes", graph=for_graphs)
    if for_graphs and device == "cuda" and ranks == 4:
        conform(
            variant, device, ranks, CHANGING_ROUNDS, mode="processes", graph=True, enable_pdl=False
        )


@every(PEER_MEMORY)
def test_any_row_width(variant, device):
    rounds = [Round((5, 2, 17), hidden) for hidden in (1, 8, 45, 64, 2880, 7168, 16384)]
    rounds += [Round(3, width, format="FP8PerTensor", combine=F16) for width in (1, 12, 90, 1001)]
    rounds += [Round(3, hidden, combine=F32, in_place=True) for hidden in (3, 4, 132)]
    conform(variant, device, 3, rounds)


@every(PEER_MEMORY)
def test_any_top_k(variant, device):
    rounds = [
        Round((3, 18), 32, top_k=k, routing=("uniform", "dirty")[k % 2]) for k in range(1, 33)
    ]
    conform(variant, device, 2, rounds, params=params_for(rounds, 2, 37, invalid_expert_id=37))


@every(PEER_MEMORY)
@pytest.mark.parametrize(
    ("ranks", "experts"), [(1, 5), (4, 10), (6, 4), pytest.param(12, 50, marks=pytest.mark.slow)]
)
def test_any_ranks_and_routing(variant, device, ranks, experts):
    kinds = ("uniform", "dirty", "one_expert", "nowhere")
    rounds = [Round((33, 1, 0), 520, routing=kind) for kind in kinds] + [Round((0, 1)), Round(0)]
    conform(variant, device, ranks, rounds, params=params_for(rounds, ranks, experts))


@every(PEER_MEMORY)
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_fits_params_that_name_it(variant, device, name):
    params = MoEEpCommParams(8, 4, 6, 2880, dispatch_format=QuantFormat[name])
    conform(variant, device, 2, [Round((6, 3), 2880, format=name)], params=params)


MODELS = [(7168, 8), (2880, 4), (4096, 8), (2048, 3), (2048, 6), (2048, 10), (1024, 16), (1024, 22)]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(
    ("variant", "ranks"),
    [
        *itertools.product(["auto", "cake", "two_sided", "torch_distributed"], [4, 8]),
        ("sentinel", 4),
        ("cft", 4),
    ],
)
def test_model_shapes(variant, device, ranks):
    mode = "processes" if variant == "torch_distributed" else "threads"
    for models in (MODELS[:1], MODELS[1:]):
        sequences = [
            [
                Round(tokens, hidden, top_k, format=name, in_place=index % 2 == 1)
                for index, name in enumerate(names)
            ]
            for (hidden, top_k), tokens in itertools.product(models, (1, 128, 1024))
            for names in (FORMATS[:4], FORMATS[4:])
            if tokens <= 128 or variant != "cft"  # The stand-in copies with one thread.
        ]
        params = params_for([it for rounds in sequences for it in rounds], ranks, 256)
        conform(variant, device, ranks, *sequences, params=params, mode=mode)


@every(DEFAULT)
@pytest.mark.parametrize("low_precision", [True, "scaled"])
def test_low_precision_combine(variant, device, low_precision):
    rounds = [
        Round((40, 1, 0), hidden, combine=dtype, in_place=(True, False), split=hidden == 264)
        for hidden, dtype in itertools.product((8, 264, 2880), (torch.bfloat16, F16))
    ]
    rounds += [Round(9, 512, alignment=2), Round(9, 512, output_format="MXFP8")]
    conform(variant, device, 4, rounds, graph=True, use_low_precision_combine=low_precision)


@every(PROTOCOLS)
def test_quantised_combine_output(variant, device):
    rounds = [
        Round(
            (130, 3, 0),
            hidden,
            output_format=name,
            layout=layout,
            combine=dtype,
            in_place=hidden < 99,
        )
        for name, layout in itertools.product(("MXFP8", "MXFP4", "NVFP4"), BYTE_LAYOUTS)
        for hidden, dtype in ((96, F16), (736, torch.bfloat16), (160, F32))
    ]
    conform(variant, device, 3, rounds)


def _fused(tokens, **more):
    rounds = [
        Round(tokens, hidden, format=name, quantize=True, layout=layout, combine=dtype, **more)
        for name, layout in itertools.product(("MXFP8", "NVFP4"), BYTE_LAYOUTS)
        for hidden, dtype in ((32, F16), (2880, torch.bfloat16))
    ]
    layouts = (SfLayout.layout_linear, SfLayout.layout_column_major)
    return rounds + [
        Round(tokens, hidden, format=name, quantize=True, layout=layout, **more)
        for name in ("DeepSeekFp8", "DeepSeekFp8Pow2", "DeepSeekFp8Ue8m0")
        for layout, hidden in zip(layouts * 2, (128, 1664, 2880, 45), strict=True)
    ]


@every(DEFAULT)
def test_quantising_dispatch(variant, device):
    if device == "cuda":  # A first launch of torch's could block behind a peer's wait.
        conform(variant, device, 1, _fused((47,)), _fused((2,)))
    conform(variant, device, 3, _fused((47, 0, 2)), graph=True)


@every(DEFAULT)
def test_quantising_grouped_dispatch(variant, device):
    conform(variant, device, 3, _fused((13, 0, 2), alignment=8), graph=True)


@every(ONE_SIDED + on("cpu", "two_sided"))
@pytest.mark.parametrize(
    ("ranks", "experts"), [(1, 70), (4, 3), pytest.param(8, 44, marks=pytest.mark.slow)]
)
def test_rows_grouped_by_expert(variant, device, ranks, experts):
    rounds = [
        Round((1, 2), 1024, top_k=3, alignment=1),
        Round((70, 0, 9), 45, top_k=3, alignment=16, routing="dirty", weights=torch.bfloat16),
        Round(0, top_k=1, alignment=4),
        Round((5, 2), 256, top_k=3, alignment=2, combine=F16),
        Round(6, 128, top_k=2, alignment=128, format="MXFP8", layout=SfLayout.layout_128x4),
        Round((400, 3), 20, top_k=3, alignment=1, routing="one_expert", combine=F32, weights=F16),
    ]
    conform(variant, device, ranks, rounds, params=params_for(rounds, ranks, experts), graph=True)


def _every_grouped_option():
    fixed = {"alignment": 1, "rows_per_expert": 40, "weighs_late": True}
    fused = {"quantize": True, "ids": torch.int64, **fixed}
    by_columns, in_tiles = SfLayout.layout_column_major, SfLayout.layout_128x4
    return [
        Round((13, 0, 2), 45, stats=3, late=(0, "combine"), **fixed),
        Round((13, 0, 2), 1024, top_k=7, split=True, late=(1, "wait"), **fixed),
        Round(9, 1024, format="DeepSeekFp8", layout=by_columns, split=True, **fused),
        Round(9, 640, format="DeepSeekFp8Ue8m0", layout=by_columns, **fused),
        Round(9, 96, format="NVFP4", layout=in_tiles, **fused),
        Round(9, alignment=8, rows_per_expert=32, format="MXFP8", stats=2, split=True),
        Round((30, 9), alignment=4, max_rows=200, routing="dirty", weighs_late=True),
        Round(5, alignment=2, weights=None),
        Round(0, **fixed),
    ]


EVERY_GROUPED_OPTION = _every_grouped_option()


@every(DEFAULT + on("cpu", "two_sided", "torch_distributed") + on("cuda", "two_sided"))
def test_grouped_calls_with_every_option(variant, device):
    """On the GPU, torch's first launches for the two-sided backend need ranks as processes."""
    mode = (
        "threads" if variant == "auto" or (variant, device) == ("two_sided", "cpu") else "processes"
    )
    conform(variant, device, 3, EVERY_GROUPED_OPTION, graph=variant == "auto", mode=mode)


@every(PROTOCOLS)
def test_int64_ids(variant, device):
    rounds = [
        Round((19, 2), hidden, top_k, routing="dirty", ids=torch.int64)
        for hidden, top_k in ((1, 32), (64, 3), (1024, 8))
    ]
    conform(variant, device, 2, rounds, graph=True)


@every(on("cuda", "fence", "cake"))
@pytest.mark.parametrize(("ranks", "top_k"), [(1, 4), (2, 8), (3, 2)])
def test_tokens_with_few_partials(variant, device, ranks, top_k):
    """Their tasks span several pieces, which rows of these widths end in the middle of."""
    rounds = [
        Round((300, 41), hidden, top_k, routing="dirty", in_place=places, combine=dtype)
        for hidden, dtype in ((1288, F16), (2880, torch.bfloat16))
        for places in (True, False, (True, False))
    ]
    rounds.append(Round(300, 2880, top_k, output_format="NVFP4"))
    conform(variant, device, ranks, rounds, num_sms=16)


@pytest.mark.quick
@every(on("cuda", "fence"))
def test_one_block_relays_for_all(variant, device, monkeypatch):
    monkeypatch.setattr(_grid, "MOST_RANKS_WITHOUT_RELAY", 0)
    many_waves = [
        Round((900, 70), 2048, in_place=places, late=(1, "combine"))
        for places in (False, (True, False))
    ]
    split = [dataclasses.replace(round, split=True) for round in CHANGING_ROUNDS]
    grouped = [Round((30, 9), 512, alignment=4, weighs_late=True)]
    conform(variant, device, 4, CHANGING_ROUNDS, many_waves, split, grouped, graph=True)


@every(ONE_SIDED)
def test_sending_now_and_waiting_later(variant, device):
    rounds = [dataclasses.replace(round, split=True) for round in CHANGING_ROUNDS]
    rounds += [Round((100, 3), 1024, split=True, late=(rank, "wait")) for rank in (0, 1)]
    conform(variant, device, 4, rounds, graph=True)


@every(on("cuda", "fence", "sentinel", "cft"))
@pytest.mark.parametrize("num_sms", [1, 3])
def test_sm_budgets(variant, device, num_sms):
    large = Round((300, 170), 4096, in_place=(False, True))
    conform(variant, device, 4, [*CHANGING_ROUNDS, large, Round(30, alignment=2)], num_sms=num_sms)


@pytest.mark.quick
@every(on("cuda", "fence", "sentinel", "cft"))
def test_every_kernel_on_one_rank(variant, device):
    """Small enough for compute-sanitizer, which runs one kernel at a time."""
    rounds = [
        *(Round(19, hidden, 3, format="MXFP8", stats=3, routing="dirty") for hidden in (45, 2880)),
        Round(5, 520, in_place=True, split=True),
        Round(80, 2048, combine=F32, rows=90),
        Round(5, 96, output_format="NVFP4", layout=SfLayout.layout_128x4),
        Round(80, 2048, in_place=True),
        Round(80, 2048, ids=torch.int64),
        Round(7, alignment=1, rows_per_expert=7, weighs_late=True, split=True),
        *_fused(7)[1::4],
        *_fused(7, alignment=8)[1::4],
    ]
    conform(variant, device, 1, rounds, num_sms=1)
    conform(variant, device, 1, rounds[1:3], use_low_precision_combine="scaled")


@st.composite
def scenarios(draw, rank_counts):
    ranks = draw(rank_counts)
    experts = draw(st.integers(1, 80))
    round = st.builds(
        Round,
        tokens=st.tuples(*[st.sampled_from([0, 1, 2, 5, 16, 17, 70])] * ranks),
        hidden=st.integers(1, 40) | st.integers(1, 300).map(lambda vectors: 8 * vectors),
        top_k=st.integers(1, min(experts, 32)),
        rows=st.sampled_from([None, None, 77]),
        format=st.sampled_from(FORMATS),
        routing=st.sampled_from(["uniform", "dirty", "two_experts"]),
        weights=st.sampled_from([None, F32, F16]),
        combine=st.sampled_from([torch.bfloat16, F16, F32]),
        stats=st.integers(0, 40),
        in_place=st.tuples(st.booleans(), st.booleans()),
        split=st.booleans(),
        late=st.tuples(
            st.integers(0, 7), st.sampled_from(["dispatch", "experts", "wait", "never"])
        ),
    )
    return ranks, experts, draw(st.lists(round, min_size=2, max_size=5))


@pytest.mark.slow
@every(on("cpu", "auto") + on("cuda", "mixed"))
@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(scenario=scenarios(st.integers(1, 8)))
def test_drawn_shapes_and_sequences(variant, device, scenario):
    ranks, experts, rounds = scenario
    params = params_for(rounds, ranks, experts)
    conform(variant, device, ranks, rounds, params=params, extra_payload_bytes_per_token=4)


@every(DEFAULT)
@pytest.mark.parametrize("room", [{"rows_per_expert": 2}, {"max_rows": 3}], ids=str)
def test_a_pick_without_room_makes_its_token_nan(variant, device, room):
    def on_rank(context):
        with create(context, variant, MoEEpCommParams(2, 1, 4, 8)) as backend:
            x = torch.arange(1.0, 5, device=context.device).to(torch.bfloat16)[:, None].repeat(1, 8)
            ids = torch.tensor([[1], [0], [1], [1]], device=context.device)
            grouped = backend.dispatch_grouped(x, ids, **room)
            sums = backend.combine_grouped(grouped.hidden_states)[:, 0]
            return grouped.expert_counts.tolist(), sums.nan_to_num(-1).tolist()

    assert run_ranks(on_rank, 1, device=device) == [([1, 2], [1, 2, 3, -1])]
