"""The functional ops, and the exchange at rank counts that no backend test can hold."""

from unittest import mock

import pytest
import torch

import moe_a2a
from mnnvl_memory import PeerGroup, PeerMemory, PeerTimeoutError, ThreadBackend, formats
from mnnvl_memory.local import run_ranks
from moe_a2a import _one_gpu
from moe_a2a.grouping import GroupLayout, Groups
from moe_a2a.one_sided import (
    CombineShape,
    DispatchShape,
    Exchange,
    Options,
    WorkspaceLayout,
    usable_sms,
)

BF16 = torch.bfloat16


def initialize(context, row_bytes=300, **options):
    size = moe_a2a.moe_a2a_get_workspace_size_per_rank(context.world_size, 6, row_bytes, 128, 3)
    memory = PeerMemory(PeerGroup(context.comm, device=context.device), size)
    workspace = memory.as_torch_strided_tensor(torch.uint8)
    metainfo = moe_a2a.moe_a2a_initialize(
        workspace, context.rank, context.world_size, 6, 3, **{"timeout_sec": 15, **options}
    )
    context.synchronize()
    return workspace, metainfo


def draw(rank, tokens):
    generator = torch.Generator().manual_seed(rank)
    ids = torch.randint(-1, 7, (tokens, 2), generator=generator, dtype=torch.int32)
    widths = {torch.uint8: 1, torch.int32: 3, torch.int16: 45, BF16: 64, torch.int64: 2}
    others = [
        torch.randint(100, (tokens, width), generator=generator).to(dtype)
        for dtype, width in widths.items()
    ]
    return [ids, *others]


@pytest.mark.quick
@pytest.mark.parametrize("backend", [None, "cake"])
def test_six_payloads_there_and_back(device, backend):
    ranks = 3

    def on_rank(context):
        rank, offsets = context.rank, set()
        space = initialize(context, backend=backend)
        stats = torch.full((3,), rank, dtype=torch.int32, device=context.device)
        for rows, in_workspace in ((6, True), (4, False)):
            payloads = [it.to(context.device) for it in draw(rank, rows - rank)]
            scales = torch.empty(rows * 2, dtype=torch.uint8, device=context.device)
            context.synchronize()
            received, offset, gathered = moe_a2a.moe_a2a_dispatch(
                payloads[0], payloads, *space, rows, rank, ranks, 2, 6, None, stats, backend=backend
            )
            moe_a2a.moe_a2a_sanitize_expert_ids(received[0], *space, rank, 99)
            arrived, gathered, partials = [it.cpu() for it in received], gathered.cpu(), received[4]
            quantized = {"output_dtype": torch.float8_e4m3fn, "output_scales": scales}
            if in_workspace:
                start = rank * space[0].stride(0) + offset
                partials = moe_a2a.moe_a2a_wrap_payload_tensor_in_workspace(
                    space[0], [ranks, rows], start, start + partials.nbytes, BF16
                ).copy_(partials)
            context.synchronize()  # A copy to the host could queue behind a peer's, which waits.
            output = moe_a2a.moe_a2a_combine(
                *(partials, rows - rank, *space, rows, rank, ranks, 2, offset, in_workspace),
                **({} if in_workspace else quantized),
                backend=backend,
            )
            context.synchronize()
            output = output.cpu()

            offsets.add(offset)
            assert gathered.tolist() == [[source] * 3 for source in range(ranks)]
            for source in range(ranks):
                sent = draw(source, rows - source)
                here = (sent[0] // 2 == rank).any(1).nonzero().flatten()
                for got, wanted in zip(arrived, sent, strict=True):
                    assert torch.equal(got[source, here], wanted[here])
                assert (arrived[0][source] == 99).all(1).sum() == rows - len(here)
            own = draw(rank, rows - rank)
            expected = own[4] * sum((own[0] // 2 == it).any(1, keepdim=True) for it in range(ranks))
            if not in_workspace:
                expected, expected_scales = formats.quantize_mxfp8(expected)
                assert torch.equal(
                    scales.cpu()[: expected_scales.numel()], expected_scales.flatten()
                )
            assert torch.equal(output.float(), expected.float())
        assert len(offsets) == 1

    run_ranks(on_rank, ranks, device=device)


def test_every_op_checks_its_arguments_against_the_layout(device):
    def on_rank(context):
        workspace, metainfo = space = initialize(context)
        ids = torch.zeros(2, 2, dtype=torch.int32, device=context.device)
        x = torch.ones(2, 64, dtype=BF16, device=context.device)

        def dispatch(payloads=(x,), space=space, rows=2, rank=0, top_k=2, **options):
            return moe_a2a.moe_a2a_dispatch(
                ids, payloads, *space, rows, rank, 1, top_k, 4, **options
            )

        def combine(payload=x[None], tokens=2, rows=2, shift=0, in_workspace=False):
            arguments = (tokens, *space, rows, 0, 1, 2, offset + shift, in_workspace)
            return moe_a2a.moe_a2a_combine(payload, *arguments)

        def refused(call, cases):
            for message, arguments in cases:
                with pytest.raises(ValueError, match=message):
                    call(**arguments)

        refused(
            dispatch,
            [
                ("moe_a2a_initialize returned", {"space": (workspace, metainfo.clone())}),
                ("moe_a2a_initialize returned", {"space": (workspace.clone(), metainfo)}),
                ("ep_rank is 1", {"rank": 1}),
                ("top_k is 3", {"top_k": 3}),
                ("from 1 to 6", {"rows": 7}),
                ("exceed", {"rows": 1}),
                ("1 to 8 payloads", {"payloads": [x] * 9}),
                ("the payloads take", {"payloads": [x.repeat(1, 200)]}),
                ("backend must be", {"backend": "nccl"}),
            ],
        )
        _, offset, _ = dispatch()
        refused(
            combine,
            [
                ("combine_payload_offset", {"shift": 256}),
                ("local_num_tokens", {"tokens": 1}),
                ("runtime_max_tokens_per_rank", {"rows": 3}),
                ("not at the combine offset", {"in_workspace": True}),
                ("a combine row", {"payload": x.repeat(1, 200)[None]}),
            ],
        )
        assert torch.equal(combine(), x)
        with pytest.raises(RuntimeError, match="out of order"):
            combine()
        with pytest.raises(ValueError, match="no room for rows"):
            moe_a2a.moe_a2a_initialize(workspace[:, :4096], 0, 1, 6)

    run_ranks(on_rank, 1, device=device)


def test_check_raises_a_timeout(device):
    def on_rank(context):
        space = initialize(context, timeout_sec=0.3)
        ids = torch.zeros(1, 1, dtype=torch.int32, device=context.device)
        context.synchronize()
        if context.rank == 0:
            with pytest.raises(PeerTimeoutError, match="rank 1 did not arrive"):  # noqa: PT012
                moe_a2a.moe_a2a_dispatch(ids, [ids], *space, 1, 0, 2, 1, 2)
                ids.cpu()
                moe_a2a.moe_a2a_check(*space)
        context.synchronize()

    run_ranks(on_rank, 2, device=device)


def test_a_payload_is_wrapped_in_the_whole_workspace_or_in_one_ranks_row():
    workspace, wrap = (
        torch.zeros(2, 64, dtype=torch.uint8),
        moe_a2a.moe_a2a_wrap_payload_tensor_in_workspace,
    )
    for view in wrap(workspace, [2], 80, 112, BF16), wrap(workspace[1], [2], 16, 48, BF16):
        assert (view.shape, view.data_ptr()) == ((2, 8), workspace[1, 16].data_ptr())
    with pytest.raises(ValueError, match="not in one rank's workspace"):
        wrap(workspace[0], [2], 80, 112, BF16)


@pytest.mark.parametrize(
    ("is_peer_memory", "stream_sms", "share"),
    [(False, 132, 16), (False, 16, None), (True, 132, None)],
)
def test_only_ranks_on_plain_streams_of_one_gpu_divide_it(is_peer_memory, stream_sms, share):
    memory = PeerMemory(PeerGroup(ThreadBackend.create(1)[0], device="cpu"), 64)
    rows = memory.as_torch_strided_tensor(torch.uint8) if is_peer_memory else torch.empty(1, 64)
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch("torch.cuda.get_device_properties") as properties,
        mock.patch.object(_one_gpu, "available_sms", return_value=stream_sms),
    ):
        properties().multi_processor_count = 132
        assert _one_gpu.share_of_one_gpu(rows.expand(8, -1)) == share


@pytest.mark.gpu
def test_one_thread_drives_eight_ranks_on_plain_streams():
    ranks, tokens, hidden = 8, 256, 4096
    size = moe_a2a.moe_a2a_get_workspace_size_per_rank(ranks, tokens, 2 * hidden, 2 * hidden)
    workspace = torch.zeros(ranks, size, dtype=torch.uint8, device="cuda")
    places = [
        (
            workspace,
            moe_a2a.moe_a2a_initialize(workspace, it, ranks, tokens, timeout_sec=5),
            tokens,
            it,
        )
        for it in range(ranks)
    ]
    x = torch.randn(ranks, tokens, hidden, dtype=BF16, device="cuda")
    ids = torch.rand(ranks, tokens, ranks, device="cuda").topk(2).indices.int()
    output, streams = torch.empty_like(x), [torch.cuda.Stream() for _ in range(ranks)]
    torch.cuda.synchronize()
    received = []
    for rank, place in enumerate(places):
        with torch.cuda.stream(streams[rank]):
            received.append(moe_a2a.moe_a2a_dispatch(ids[rank], [x[rank]], *place, ranks, 2, ranks))
    torch.cuda.synchronize()
    for rank, (place, ((rows,), offset, _)) in enumerate(zip(places, received, strict=True)):
        with torch.cuda.stream(streams[rank]):
            moe_a2a.moe_a2a_combine(rows, tokens, *place, ranks, 2, offset, output=output[rank])
    torch.cuda.synchronize()
    for place in places:
        moe_a2a.moe_a2a_check(*place[:2])
    assert torch.equal(output, x * 2)


def test_a_mask_covers_256_ranks():
    assert moe_a2a.moe_a2a_active_rank_mask([0, 64, 255], 256).tolist() == [1, 1, 0, 2**63]
    with pytest.raises(ValueError, match=r"ranks \[4\] are not"):
        moe_a2a.moe_a2a_active_rank_mask([4], 4)


@pytest.mark.parametrize(
    ("device", "sentinel_tokens"),
    [("cpu", 0), *(pytest.param("cuda", it, marks=pytest.mark.gpu) for it in (0, 3))],
)
@pytest.mark.parametrize(
    ("ranks", "top_k"),
    [(3, 2), *(pytest.param(*it, marks=pytest.mark.slow) for it in [(129, 32), (256, 8)])],
)
def test_all_ranks_send_and_then_all_wait(device, sentinel_tokens, ranks, top_k):
    """One thread plays every rank. Rank 1 is masked, and rank r answers with r + 1 times a row."""
    device, experts = torch.device(device), 2 * ranks - 1
    layout = WorkspaceLayout(ranks, 3, 4 * top_k + 32, 32, sentinel_tokens=sentinel_tokens)
    workspace = torch.empty(ranks, layout.size, dtype=torch.uint8, device=device)
    active = [rank for rank in range(ranks) if rank != 1]
    exchanges = {rank: Exchange(workspace, layout, rank, timeout_sec=5) for rank in active}
    options = Options(usable_sms(workspace.device, 5), thresholds=moe_a2a.Thresholds(3))
    for exchange in exchanges.values():
        exchange.reset(active)
    generator = torch.Generator().manual_seed(0)
    for _ in range(2):
        ids = torch.randint(-1, experts, (ranks, 3, top_k), generator=generator, dtype=torch.int32)
        x = torch.randint(100, (ranks, 3, 8), generator=generator).float()
        ids[1] = -1
        goes_to = torch.zeros(ranks, 3, ranks + 1).scatter_(2, ids.long() // 2 + 1, 1)[..., 1:]
        goes_to[..., 1] = 0
        sent_ids, sent_x, output = ids.to(device), x.to(device), torch.zeros_like(x, device=device)
        shape = DispatchShape(
            3, 3, top_k, experts, (4 * top_k, 32), (ids.dtype, x.dtype), ids_payload=0
        )
        plans = {rank: it.plan_dispatch(shape, options) for rank, it in exchanges.items()}
        for rank, exchange in exchanges.items():
            exchange.dispatch(
                plans[rank], sent_ids[rank], [sent_ids[rank], sent_x[rank]], wait=False
            )
        for rank, exchange in exchanges.items():
            exchange.wait()
            received_ids, received = plans[rank].payloads
            assert torch.equal(
                received_ids.cpu().view_as(ids), torch.where(goes_to[..., rank, None] > 0, ids, -1)
            )
            plan = exchange.plan_combine(CombineShape(8, torch.float32), pdl=True)
            partials = received * (rank + 1)
            if rank % 3 == 0:
                partials = exchange.combine_buffer(3, 8, torch.float32).copy_(partials)
            exchange.combine(plan, partials, output[rank], wait=False)
        for exchange in exchanges.values():
            exchange.wait()
        assert torch.equal(output.cpu(), x * (goes_to @ torch.arange(1.0, ranks + 1))[..., None])
    assert plan.protocol == (
        "host" if device.type == "cpu" else "sentinel" if sentinel_tokens else "fence"
    )


@pytest.mark.parametrize(
    ("ranks", "top_k", "rows"),
    [
        (3, 2, 20),
        (17, 32, 20),
        *(pytest.param(*it, marks=pytest.mark.slow) for it in [(72, 6, 50), (130, 2, 140)]),
    ],
)
def test_grouped_rounds_skip_only_the_rows_that_hold_no_token(device, ranks, top_k, rows):
    """Every rank's first token goes to rank 0. A rank's second expert doubles a row."""
    device, experts = torch.device(device), 2 * ranks
    layout = WorkspaceLayout(ranks, rows + 20, 8 * top_k + 32, 32)
    workspace = torch.empty(ranks, layout.size, dtype=torch.uint8, device=device)
    exchanges = [Exchange(workspace, layout, rank, timeout_sec=5) for rank in range(ranks)]
    options = Options(usable_sms(workspace.device, 5), thresholds=moe_a2a.Thresholds(0))
    for exchange in exchanges:
        exchange.reset()
    generator = torch.Generator().manual_seed(0)
    for tokens in rows, 3:
        ids = torch.randint(-1, experts, (ranks, tokens, top_k), generator=generator).int()
        ids[:, 0, 0] = 0
        weights = torch.randint(1, 3, ids.shape, generator=generator).float()
        x = torch.randint(3, (ranks, tokens, 16), generator=generator).bfloat16()
        sent, output = [it.to(device) for it in (ids, weights, x)], x.to(device, copy=True)
        payloads = (4 * top_k, 4 * top_k, 32), tuple(it.dtype for it in sent)
        shape = DispatchShape(tokens, rows, top_k, experts, *payloads, ids_payload=0)
        plans = [it.plan_dispatch(shape, options) for it in exchanges]
        for rank, exchange in enumerate(exchanges):
            exchange.dispatch(plans[rank], sent[0][rank], [it[rank] for it in sent], wait=False)
        for rank, exchange in enumerate(exchanges):
            exchange.wait()
            *routing, received = plans[rank].payloads
            own = GroupLayout(range(2 * rank, 2 * rank + 2))
            groups = Groups(own, received, None, *routing)
            exchange.fill_groups(groups)
            grouped, _, offsets, _, picks = groups.result
            is_second = torch.arange(len(grouped), device=device) >= offsets[0]
            results = grouped * (1 + is_second[:, None])
            plan = exchange.plan_combine(CombineShape(16, x.dtype, grouped=True), pdl=True)
            exchange.combine(plan, results, output[rank], picks, wait=False)
        for exchange in exchanges:
            exchange.wait()
        factors = (weights * (ids >= 0) * (1 + ids % 2)).sum(2, keepdim=True)
        assert torch.equal(output.cpu().float(), x * factors)  # At most 256, so it is exact.
