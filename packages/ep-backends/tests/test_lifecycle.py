"""Sharing, checkpoints, destruction, and calls that must be refused."""

import dataclasses
import weakref

import pytest
import torch
from conformance import play
from reference import Play, Round
from variants import DEFAULT, ONE_SIDED, create, every, on

import ep_backends
from ep_backends import (
    MoEEpCommParams,
    NVLinkOneSidedConfig,
    QuantFormat,
    SfLayout,
)
from ep_backends._backends.one_sided import base
from mnnvl_memory import PeerMismatchError, SetupError
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph

BF16 = torch.bfloat16
PARAMS = MoEEpCommParams(8, 4, 20, 128)
ROUND = Round((20, 3), 128)


def address(backend):
    return backend._owner.workspace._memory.ptr


@every(DEFAULT)
def test_equal_instances_share_one_workspace_and_one_round(variant, device):
    def on_rank(context):
        first, second = (create(context, variant, PARAMS) for _ in range(2))
        larger = create(context, variant, dataclasses.replace(PARAMS, max_tokens_per_rank=21))
        named = create(context, variant, PARAMS, workspace_name="micro-batch 1")
        assert address(first) == address(second)
        assert len({address(it) for it in (first, larger, named)}) == 3
        rounds = [Play(context, it, ROUND, seed) for seed, it in enumerate((first, second, named))]
        context.synchronize()
        rounds[0].dispatch()
        with pytest.raises(RuntimeError, match="a round is open"):
            rounds[1].dispatch()
        with pytest.raises(RuntimeError, match="another instance's"):
            rounds[1].combine()
        for step in (rounds[2].dispatch, rounds[0].combine, rounds[1].run, rounds[2].combine):
            step()
        context.synchronize()
        for round in rounds:
            round.verify()
        memory = weakref.ref(first._owner.workspace._memory)
        first.destroy()
        first.destroy()
        with pytest.raises(RuntimeError, match="destroyed"):
            rounds[0].dispatch()
        play(context, second, [ROUND])
        for backend in (second, larger, named):
            backend.destroy()
        assert memory() is None

    run_ranks(on_rank, 2, device=device)


@every(on("cuda", "auto"))
@pytest.mark.alone
def test_named_workspaces_overlap_on_two_streams(variant, device):
    def on_rank(context):
        backends = [
            create(context, variant, PARAMS, workspace_name=name, num_sms=4) for name in "ab"
        ]
        streams = [torch.cuda.current_stream(), torch.cuda.Stream()]
        rounds = [Play(context, it, ROUND, seed) for seed, it in enumerate(backends)]
        context.synchronize()
        # The ranks start the two in opposite orders, which only independent workspaces survive.
        for index in (context.rank, 1 - context.rank):
            with torch.cuda.stream(streams[index]):
                rounds[index].run()
        streams[1].synchronize()
        context.synchronize()
        for round, backend in zip(rounds, backends, strict=True):
            round.verify()
            backend.destroy()

    run_ranks(on_rank, 2, device=device)


@every(DEFAULT)
@pytest.mark.parametrize("protocol", ["auto", "fence"])
def test_a_backend_says_whether_it_may_use_the_sentinel_protocol(variant, device, protocol):
    def on_rank(context):
        with create(context, variant, PARAMS, sync_protocol=protocol) as backend:
            return backend.sentinel_enabled

    expected = device == "cuda" and protocol == "auto"
    assert run_ranks(on_rank, 2, device=device) == [expected, expected]


@every(DEFAULT)
def test_views_keep_their_addresses(variant, device):
    def on_rank(context):
        with create(context, variant, PARAMS, sentinel_max_tokens=4) as backend:
            x, ids = (
                torch.ones(1, 128, device=context.device).to(BF16),
                torch.zeros(1, 4, dtype=torch.int32, device=context.device),
            )
            seen = set()
            context.synchronize()
            for rows in (1, 20, 3, 7):
                got = backend.dispatch(x, ids, x[:, :4], runtime_max_tokens_per_rank=rows)
                buffer = backend.get_combine_input_buffer(BF16)
                seen.add(
                    tuple(
                        it.data_ptr()
                        for it in (got.hidden_states, got.topk_ids, got.topk_weights, buffer)
                    )
                )
                backend.combine(buffer)
            context.synchronize()
            return len(seen)

    assert run_ranks(on_rank, 2, device=device) == [1, 1]


@every(ONE_SIDED)
def test_a_checkpoint_keeps_graphs_and_can_be_repeated(variant, device):
    def on_rank(context):
        with torch.inference_mode():
            backend = create(context, variant, PARAMS)
        rounds = [Play(context, backend, Round(tokens, 128), tokens) for tokens in (20, 1, 9)]

        def run():
            for round in rounds:
                round.run()

        if device == "cuda":
            run = capture_graph(context, run).replay
        for seed in range(3):
            for round in rounds:
                round.redraw(seed)
            context.synchronize()
            run()
            context.synchronize()
            for round in rounds:
                round.verify()
            for _ in range(2):
                backend.checkpoint_prepare()
            for use in (rounds[0].dispatch, backend.counters):
                with pytest.raises(RuntimeError, match="suspended"):
                    use()
            for _ in range(2):
                backend.checkpoint_restore(context.comm)
        rounds[0].dispatch()
        if context.rank == 0 and device == "cuda":
            rounds[0].combine()
        with pytest.raises(SetupError, match="a round is open"):
            backend.checkpoint_prepare()
        if context.rank != 0 or device != "cuda":
            rounds[0].combine()
        context.synchronize()
        rounds[0].verify()
        backend.destroy()

    run_ranks(on_rank, 2, device=device)


def _bad_dispatches(x, ids, weights):
    good = {"hidden_states": x, "topk_ids": ids, "topk_weights": weights}
    stats = torch.zeros(5, dtype=torch.int32, device=x.device)
    changes = [
        ("int32 or int64", {"topk_ids": ids.float()}),
        ("topk_ids must be", {"topk_ids": ids[:1]}),
        ("params.top_k", {"topk_ids": ids.repeat(1, 2), "topk_weights": None}),
        ("topk_weights has", {"topk_weights": weights[:, :2]}),
        ("hidden_states must be", {"hidden_states": x[None]}),
        ("is on meta", {"hidden_states": x.to("meta")}),
        ("but the capacity is", {"hidden_states": x.float()}),
        ("but the capacity is", {"hidden_states_scale": x[:, :1]}),
        ("exceed", {"runtime_max_tokens_per_rank": 1}),
        ("runtime_max_tokens_per_rank", {"runtime_max_tokens_per_rank": 21}),
        ("runtime_max_tokens_per_rank", {"runtime_max_tokens_per_rank": 0}),
        ("eplb_stats_num_experts", {"eplb_local_stats": stats}),
        ("int32", {"eplb_local_stats": stats.long()}),
        ("enable_rank_mask", {"active_rank_mask": torch.ones(4, dtype=torch.uint64)}),
        ("can quantise to", {"quantize": QuantFormat.MXFP4}),
        ("multiple of 32", {"quantize": QuantFormat.MXFP8, "hidden_states": x[:, :48]}),
        (
            "scales of 1 bytes",
            {"quantize": QuantFormat.DeepSeekFp8, "sf_layout": SfLayout.layout_8x4},
        ),
        ("positive", {"quantize": QuantFormat.NVFP4, "global_scale": 0.0}),
        ("needs quantize", {"sf_layout": SfLayout.layout_8x4}),
    ]
    return [(message, {**good, **change}) for message, change in changes]


def _bad_combines(y):
    scales = torch.zeros(1, dtype=torch.uint8, device=y.device)
    return [
        (r"must be \[40, hidden\]", y[:-1], {}),
        ("BF16, FP16 or FP32", y.double(), {}),
        ("params.hidden_size", y.float(), {}),
        ("is on meta", y.to("meta"), {}),
        ("output must be", y, {"output": y[:1]}),
        ("output must be", y, {"output": y[:4:2]}),
        ("without output_scales", y, {"output_dtype": torch.uint8}),
        ("is no format", y, {"output_dtype": BF16, "output_scales": scales}),
        ("hold 8 scales", y, {"output_dtype": torch.uint8, "output_scales": scales}),
    ]


@every(DEFAULT)
def test_bad_calls_are_refused_and_the_backend_stays_usable(variant, device):
    def on_rank(context):
        with create(context, variant, PARAMS) as backend:
            round = Play(context, backend, Round(2, 128, rows=20), 0)
            x, ids, weights = (round.data[name][:2] for name in ("x", "ids", "weights"))
            y, bad_combines = round.data["y"], _bad_combines(round.data["y"])
            for early in (
                lambda: backend.combine(y),
                lambda: backend.combine_grouped(y),
                lambda: backend.get_combine_input_buffer(BF16),
                backend.wait,
            ):
                with pytest.raises(RuntimeError, match="out of order"):
                    early()
            # Only one rank errs, so anything that it wrote would put the ranks out of step.
            for message, arguments in _bad_dispatches(x, ids, weights) * context.rank:
                with pytest.raises((ValueError, TypeError), match=message):
                    backend.dispatch(**arguments)
            with pytest.raises(ValueError, match="alignment"):
                backend.dispatch_grouped(x, ids, weights, alignment=0)
            context.synchronize()
            round.dispatch()
            for message, partials, options in bad_combines * context.rank:
                with pytest.raises((ValueError, TypeError), match=message):
                    backend.combine(partials, **options)
            with pytest.raises(ValueError, match="a combine row"):
                backend.get_combine_input_buffer(torch.float32, hidden_size=4096)
            round.combine()
            context.synchronize()
            round.verify()

    run_ranks(on_rank, 2, device=device)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MoEEpCommParams(8, 9, 1, 8), "exceeds num_experts"),
        (lambda: MoEEpCommParams(8, 2, 0, 8), "max_tokens_per_rank"),
        (lambda: MoEEpCommParams(8, 2, 1, 8, invalid_expert_id=7), "invalid_expert_id"),
        (lambda: MoEEpCommParams(8, 2, 1, 8, dispatch_format="FP8"), "not a QuantFormat"),
        (lambda: NVLinkOneSidedConfig(sync_protocol="lamport"), "sync_protocol"),
        (lambda: NVLinkOneSidedConfig(timeout_sec=0), "timeout_sec"),
        (lambda: NVLinkOneSidedConfig(use_low_precision_combine="fp4"), "low-precision"),
        (lambda: ep_backends.BootstrapConfig(2, 2), "not in a group"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_config_fields_are_in_flashinfers_order():
    def positional(config):
        return [field.name for field in dataclasses.fields(config) if not field.kw_only]

    common = "backend_name extra_payload_bytes_per_token eplb_stats_num_experts enable_rank_mask"
    common += " use_low_precision_combine comm_backend"
    own = "cft cft_max_tokens_for_dispatch cft_max_tokens_for_combine lamport lamport_max_tokens"
    assert positional(ep_backends.CakeAlltoAllConfig) == f"{common} enable_pdl".split()
    assert positional(NVLinkOneSidedConfig) == f"{common} {own} timeout_sec enable_pdl".split()


def test_the_registry():
    names = {"nvlink_one_sided", "nvlink_two_sided", "cake", "torch_distributed"}
    assert names <= set(ep_backends.available_communication_backends())
    assert ep_backends.communication_backend_name(NVLinkOneSidedConfig()) == "nvlink_one_sided"
    assert not ep_backends.is_communication_backend("deep_ep")
    with pytest.raises(KeyError, match="unknown backend 'deep_ep'"):
        ep_backends.create_communication(ep_backends.BootstrapConfig(1, 0), PARAMS, "deep_ep")


def test_the_size_query_is_what_gets_allocated():
    def on_rank(context):
        with create(context, "auto", PARAMS) as backend:
            return backend._owner.workspace._memory.size

    size = ep_backends.get_workspace_size_per_rank(2, PARAMS)
    assert run_ranks(on_rank, 2, device="cpu") == [size, size]


def test_a_mixed_install_names_the_package_to_upgrade(monkeypatch):
    require = base.require_same_layout

    def on_rank(context):
        with pytest.raises(PeerMismatchError, match=r"upgrade moe-a2a on ranks \[0\]"):
            create(context, "auto", PARAMS)

    monkeypatch.setattr(
        base,
        "require_same_layout",
        lambda comm, package, version: require(comm, package, version + comm.Get_rank()),
    )
    run_ranks(on_rank, 2, device="cpu")
