"""What belongs to the caller: tensors, new instances, and the state after an error."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from conformance import play
from reference import Play, Round
from test_failures import fail
from variants import DEFAULT, PROTOCOLS, create, every, on

from ep_backends import (
    BootstrapConfig,
    MoEEpCommParams,
    NVLinkOneSidedConfig,
    QuantFormat,
    SfLayout,
    create_communication,
)
from ep_backends._backends import owner
from mnnvl_memory import PeerTimeoutError, formats
from mnnvl_memory.host_signals import HostSignals
from mnnvl_memory.local import run_ranks

BF16 = torch.bfloat16
PARAMS = MoEEpCommParams(2, 2, 4, 64)
ROUND = Round((4, 1), 64, top_k=2)
SHARING = DEFAULT + on("cpu", "cake", "two_sided") + on("cuda", "two_sided")


def ones(context, hidden=64):
    """Four tokens that go to both ranks."""
    x = torch.ones(4, hidden, dtype=BF16, device=context.device)
    ids = torch.tensor([[0, 1]] * 4, dtype=torch.int32, device=context.device)
    context.synchronize()
    return x, ids


@every(PROTOCOLS)
def test_an_output_in_the_workspace_is_refused_and_the_round_can_go_on(variant, device):
    def on_rank(context):
        with create(context, variant, PARAMS) as backend:
            x, ids = ones(context)
            values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
            context.synchronize()
            received = backend.dispatch(x, ids)
            y = backend.get_combine_input_buffer(BF16).copy_(received.hidden_states)
            scales = y.view(torch.uint8)[0, :8]
            for outputs in (
                {"output": y[:4]},
                {"output": received.hidden_states[4:]},
                {"output": values, "output_scales": scales},
            ):
                with pytest.raises(ValueError, match="must not overlap the workspace"):
                    backend.combine(y, **outputs)
            total = backend.combine(y)
            context.synchronize()
            assert total.cpu().unique().tolist() == [2]

    run_ranks(on_rank, 2, device=device)


@every(PROTOCOLS + on("cpu", "two_sided") + on("cuda", "two_sided"))
@pytest.mark.parametrize("split", [False, True])
def test_an_output_may_overlap_the_callers_own_partials(variant, device, split):
    def on_rank(context):
        with create(context, variant, PARAMS) as backend:
            x, ids = ones(context)
            y = torch.arange(8, device=context.device).to(BF16)[:, None].repeat(1, 64)
            context.synchronize()
            backend.dispatch(x, ids)
            total = backend.combine(y, output=y[2:6], wait=not split)
            if split:
                backend.wait()
            context.synchronize()
            return total.cpu()[:, 0].tolist()

    assert run_ranks(on_rank, 2, device=device) == [[0, 2, 4, 6], [8, 10, 12, 14]]


@every(SHARING)
def test_changing_a_results_tensors_does_not_reach_the_next_round(variant, device):
    def on_rank(context):
        with create(context, variant, PARAMS, eplb_stats_num_experts=2) as backend:
            x, ids = ones(context)
            weights, stats, shapes = ids.float(), ids[0], []
            context.synchronize()
            for _ in range(2):
                got = backend.dispatch(x, ids, weights, eplb_local_stats=stats)
                buffer = backend.get_combine_input_buffer(BF16)
                tensors = [it for it in (*vars(got).values(), buffer) if torch.is_tensor(it)]
                shapes.append([it.shape for it in tensors])
                total = backend.combine(got.hidden_states)
                for tensor in tensors:
                    tensor.set_()
            context.synchronize()
            assert shapes[0] == shapes[1]
            assert total.cpu().unique().tolist() == [2]

    run_ranks(on_rank, 2, device=device)


@every(DEFAULT)
def test_a_view_keeps_its_memory_mapped_and_no_longer(variant, device):
    def on_rank(context):
        backend = create(context, variant, PARAMS, sync_protocol="fence")
        x, ids = ones(context)
        memory = weakref.ref(backend._owner.workspace._memory)
        received = backend.dispatch(x, ids)
        backend.combine(received.hidden_states)
        view = received.topk_ids[1:]
        context.synchronize()
        backend.destroy()
        del received
        gc.collect()
        context.synchronize()
        assert view.cpu().tolist() == [[0, 1]] * 7
        del view
        gc.collect()
        assert memory() is None

    run_ranks(on_rank, 2, device=device)


def _asleep(context, old):
    old.checkpoint_prepare()


def _failed(context, old):
    round = Play(context, old, ROUND, 0)
    context.synchronize()
    if context.rank == 0:
        assert isinstance(fail(context, old, round.run), PeerTimeoutError)


def _masked(context, old):
    if old.backend_name != "nvlink_two_sided" and context.rank == 1:
        old.set_active_ranks([1])


def _recovered_without_a_rank(context, old):
    alone = context.comm.Split(context.rank, 0)
    if context.rank == 0:
        old.recover([0], alone)


def _in_the_middle_of_a_round(context, old):
    old.dispatch(*ones(context))


@every(SHARING)
@pytest.mark.parametrize(
    "destroyed", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["kept", "destroyed"]
)
@pytest.mark.parametrize(
    "befall", [_asleep, _failed, _masked, _recovered_without_a_rank, _in_the_middle_of_a_round]
)
def test_a_new_instance_works_whatever_became_of_an_equal_one(variant, device, befall, destroyed):
    def on_rank(context):
        old, sharer = (create(context, variant, PARAMS, timeout_sec=1) for _ in range(2))
        befall(context, old)
        context.synchronize()
        if destroyed:
            old.destroy()
        context.synchronize()
        with create(context, variant, PARAMS, timeout_sec=1) as new:
            play(context, new, [ROUND, ROUND])
        for backend in (old, sharer):
            backend.destroy()

    run_ranks(on_rank, 2, device=device)


@every(SHARING)
def test_a_fault_stays_until_a_recovery(variant, device):
    def on_rank(context):
        with create(context, variant, PARAMS, timeout_sec=1) as backend:
            _failed(context, backend)
            with pytest.raises(RuntimeError, match="rank 0: PeerTimeoutError"):
                backend.checkpoint_prepare()
            backend.checkpoint_restore(context.comm)
            if context.rank == 0:
                with pytest.raises(PeerTimeoutError):
                    backend.check()
            backend.recover([0, 1], context.comm)
            play(context, backend, [ROUND])
        backend.check()

    run_ranks(on_rank, 2, device=device)


@every(on("cpu", "auto", "two_sided"))
@pytest.mark.parametrize("phase", ["dispatch", "combine"])
def test_a_call_that_was_interrupted_fails_the_workspace_until_a_recovery(variant, device, phase):
    def on_rank(context):
        with create(context, variant, PARAMS) as backend:
            round = Play(context, backend, ROUND, 0)
            if phase == "combine":
                round.dispatch()
            context.synchronize()
            if context.rank == 0:
                ctrl_c = mock.Mock(side_effect=KeyboardInterrupt)
                with (
                    mock.patch.multiple(HostSignals, _nap_until_posted=ctrl_c, poll=ctrl_c),
                    pytest.raises(KeyboardInterrupt),
                ):
                    getattr(round, phase)()
                with pytest.raises(RuntimeError, match=r"interrupted.*must call recover"):
                    getattr(round, phase)()
            backend.recover([0, 1], context.comm)
            play(context, backend, [ROUND, ROUND])

    run_ranks(on_rank, 2, device=device)


def _write_to_inference_tensors(context, variant):
    with create(context, variant, PARAMS) as backend:
        x, ids = ones(context)
        with torch.inference_mode():
            outputs = torch.zeros(3, 4, 64, dtype=BF16, device=context.device)
        inputs = [x * value for value in (1, 2, 3)]
        context.synchronize()
        for rows, output in zip(inputs, outputs, strict=True):
            backend.combine(backend.dispatch(rows, ids).hidden_states, output=output)
        context.synchronize()
        return outputs.cpu()[:, 0, 0].tolist()


@every(SHARING + on("cpu", "torch_distributed"))
def test_an_inference_tensor_can_be_the_output_outside_inference_mode(variant, device):
    mode = "processes" if variant == "torch_distributed" else "threads"
    sums = run_ranks(_write_to_inference_tensors, 2, variant, device=device, mode=mode)
    assert sums == [[2, 4, 6]] * 2


@every(DEFAULT + on("cpu", "two_sided") + on("cuda", "fence"))
@pytest.mark.parametrize("grouped", [False, True], ids=["received", "grouped"])
@pytest.mark.parametrize(
    ("name", "layout", "hidden", "block"),
    [
        ("MXFP8", SfLayout.layout_128x4, 2880, 32),
        ("NVFP4", SfLayout.layout_8x4, 2896, 16),
        ("DeepSeekFp8", SfLayout.layout_column_major, 2816, 128),
    ],
)
def test_scales_that_belong_to_no_token_are_zero(
    variant, device, grouped, name, layout, hidden, block
):
    def on_rank(context):
        with create(context, variant, MoEEpCommParams(2, 2, 5, 2896)) as backend:
            x, ids = ones(context, hidden)
            dirt = torch.full((5, 2896), -1, dtype=torch.int16, device=context.device).view(BF16)
            dirt_ids, weights = ids[:1].repeat(5, 1), ids.float()
            y = x.new_zeros(10, hidden)
            options = {"quantize": QuantFormat[name], "sf_layout": layout}
            # Leave NaN in the workspace, and in what the allocator hands out next.
            [torch.full((1 << n,), 255, dtype=torch.uint8, device=y.device) for n in range(8, 20)]
            context.synchronize()
            backend.combine(backend.dispatch(dirt, dirt_ids).hidden_states)
            context.synchronize()  # Torch quantises rows of 2896, perhaps with first launches.
            if grouped:
                got = backend.dispatch_grouped(x, ids, weights, alignment=3, **options)
            else:
                got = backend.dispatch(x, ids, **options)
            context.synchronize()
            scales, rows = got.hidden_states_scale, len(got.hidden_states)
            if layout == SfLayout.layout_column_major:
                scales = scales.as_strided((hidden // block * scales.stride(1),), (1,)).cpu()
            else:
                scales = scales.view(torch.uint8).cpu()
                assert scales.numel() == formats.scale_count(rows, hidden // block, layout)
            context.synchronize()
            backend.combine_grouped(y.new_empty(rows, hidden)) if grouped else backend.combine(y)
            context.synchronize()
            return int(scales.count_nonzero())

    assert run_ranks(on_rank, 2, device=device) == [8 * (hidden // block)] * 2


def test_nothing_is_kept_for_each_kind_of_workspace_that_was_ever_created():
    def on_rank(context):
        for number in range(5):
            config = NVLinkOneSidedConfig(comm_backend=context.comm, workspace_name=str(number))
            create_communication(BootstrapConfig(1, 0, device="cpu"), PARAMS, config).destroy()
        return len(owner._rank.named)

    assert run_ranks(on_rank, 1, device="cpu") == [1]
