"""Calls are checked and planned once a signature. Later ones must differ in nothing else."""

import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from allreduce_support import BF16, create, randn, same_bits

from allreduce_fusion import allreduce_fusion, create_allreduce_fusion_workspace
from allreduce_fusion._channels import kernel
from allreduce_fusion._cli.cases import Case
from allreduce_fusion._cli.halves import in_halves
from allreduce_fusion._cli.reference import verify
from allreduce_fusion._ops import all_reduce
from allreduce_fusion._ops import planned as planning
from allreduce_fusion._ops.patterns import PATTERN_NAMES
from allreduce_fusion._round import abi
from mnnvl_memory import formats, streams
from mnnvl_memory.local import run_ranks

CPU = torch.device("cpu")
TOKENS, HIDDEN = 3, 256


@pytest.fixture
def workspace():
    with create_allreduce_fusion_workspace("auto", 1, 0, 4, 1 << 16, BF16, device=CPU) as it:
        yield it


@pytest.fixture
def launches(workspace, monkeypatch):
    """Gives the workspace a GPU's channel, and lists what it launches: name, grid and arguments."""
    launched = []

    def bind(name, args, *grid):
        def launch():
            copy = abi.Args.from_buffer_copy(args)
            if "_store_" in name:  # The rest of a union is left from earlier rounds.
                copy.norm = abi.NormOperands(copy.store.output)
            if name.endswith("_gathered"):
                used = abi.Args(share=copy.share, gathered=copy.gathered)
                copy.any_source, copy.epilogue = used.any_source, used.epilogue
            launched.append((name, grid, bytes(copy)))

        return launch

    monkeypatch.setattr(kernel, "LoadedKernels", lambda *_, **__: SimpleNamespace(bind=bind))
    monkeypatch.setattr(streams, "current_stream_handle", lambda _: 0)
    monkeypatch.setattr(kernel, "max_stash_bytes", lambda _: abi.MAX_STASH_BYTES)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    life = workspace._life
    channel = kernel.KernelChannel(life._memory, workspace._spec, life.rounds.monitor)
    life._rounds = life._runnable = channel
    return launched


@pytest.fixture
def planned(monkeypatch):
    monkeypatch.setattr(all_reduce, "Call", spy := mock.Mock(wraps=all_reduce.Call))
    return spy


def call_of(case, device=CPU):
    arguments = {k: v.to(device) if torch.is_tensor(v) else v for k, v in case.arguments(0).items()}
    return {"pattern": case.operation, **arguments}, case.outputs(device, every=case.seed % 2 == 0)


def test_a_replay_launches_what_a_first_call_would(workspace, launches, planned):
    cases = [Case(it, 1, TOKENS, HIDDEN, seed=seed) for it in PATTERN_NAMES for seed in range(4)]
    first, later = ([call_of(case) for case in cases] for _ in range(2))

    def run_all(calls):
        launches.clear()
        planned.reset_mock()
        for arguments, outputs in calls:
            allreduce_fusion(workspace=workspace, **arguments, **outputs)
        return list(launches)

    for arguments, outputs in first:  # Tensors that were one at first need not stay so.
        if "residual_out" in outputs:
            outputs["residual_out"] = arguments["residual_in"]
    for number, calls in (0.5, first), (3.0, later):
        for arguments, _ in calls[::2]:
            arguments["scale_factor"] = number
    run_all(first)
    with mock.patch.object(workspace._life.rounds, "run", side_effect=AssertionError):
        replayed = run_all(later)
    assert not planned.called
    workspace._calls.clear()
    with (
        mock.patch.object(planning, "_CACHED_CALLS", 0),
        mock.patch.object(kernel.KernelChannel, "record", return_value=None),
    ):
        assert run_all(later) == replayed
    assert len(replayed) == len(cases)
    assert len(workspace._calls) == 1


def test_a_replay_of_the_halves_launches_what_a_first_call_would(workspace, launches):
    cases = [Case(it, 1, TOKENS, HIDDEN, seed=seed) for it in PATTERN_NAMES for seed in range(3)]

    def new_steps():
        return [
            in_halves(it, workspace, it.arguments(0), it.outputs(CPU, every=False))
            for it in cases
            if it.has_halves
        ]

    def run_all(steps):
        launches.clear()
        for step in steps:
            step()
        return list(launches)

    first, later = new_steps(), new_steps()
    run_all(first)
    with mock.patch.object(workspace._life.rounds, "run", side_effect=AssertionError):
        replayed = run_all(later)
    workspace._calls.clear()
    with mock.patch.object(kernel.KernelChannel, "record", return_value=None):
        assert run_all(later) == replayed
    assert len(replayed) >= 2 * len(later)


def test_a_replay_writes_to_a_new_result_and_follows_a_new_stream(workspace, launches, monkeypatch):
    x = randn(0, TOKENS, HIDDEN)
    results = [allreduce_fusion(x, workspace, 0) for _ in range(2)]
    monkeypatch.setattr(streams, "current_stream_handle", lambda _: 1)
    with mock.patch.object(workspace._life.rounds._order, "follow") as follow:
        results.append(allreduce_fusion(x, workspace, 0))
    follow.assert_called_once()
    written = [abi.Args.from_buffer_copy(args).store.output for *_, args in launches]
    assert written == [it.data_ptr() for it in results]


def test_a_round_with_scratch_memory_is_never_replayed(workspace, launches):
    x = torch.zeros(1, 1 << 16, dtype=BF16)
    channel = workspace._life.rounds
    with mock.patch.object(channel, "run", wraps=channel.run) as run:
        for _ in range(2):
            allreduce_fusion(x, workspace, 1, residual_in=x, rms_gamma=x[0])
    assert run.call_count == 2


def test_every_pattern_is_right_when_it_is_repeated_on_other_tensors(device, planned):
    def rank(context):
        cases = [Case(it, 1, TOKENS, HIDDEN, seed=2 * it) for it in PATTERN_NAMES]
        with create(context, TOKENS, HIDDEN) as workspace:
            rounds = [[call_of(case, context.device) for case in cases] for _ in range(2)]
            for calls in rounds:
                for arguments, outputs in calls:
                    allreduce_fusion(workspace=workspace, **arguments, **outputs)
            context.synchronize()
        assert planned.call_count == len(cases)
        for case, (_, outputs) in zip(cases, rounds[1], strict=True):
            verify(case, {name: it.cpu() for name, it in outputs.items()})

    run_ranks(rank, 1, device=device)


def test_a_number_as_the_scale_may_change_without_a_new_plan(device, planned):
    def rank(context):
        x, gamma = randn(0, TOKENS, HIDDEN).to(context.device), randn(1, HIDDEN).to(context.device)
        norm = {"residual_in": x, "rms_gamma": gamma, "norm_out": torch.empty_like(x)}
        with create(context, TOKENS, HIDDEN) as workspace:
            for scale in 0.5, 0.01, 2:
                codes = allreduce_fusion(x, workspace, 4, scale_factor=scale, **norm).cpu()
                expected = formats.quantize_fp8(norm["norm_out"].cpu(), float(scale))
                assert same_bits(codes.float(), expected.float())
        assert planned.call_count == 1

    run_ranks(rank, 1, device=device)


@pytest.mark.parametrize(
    ("offset", "complaint"),
    [(0, None), (64, None), (-64, None), (56, "overlap"), (-56, "overlap"), (68, "multiple of 16")],
)
def test_addresses_are_checked_in_every_call(workspace, offset, complaint):
    pool = torch.ones(512, dtype=BF16)

    def run(offset):
        x, output = (pool[start : start + 64].view(1, 64) for start in (128, 128 + offset))
        return allreduce_fusion(x, workspace, 0, output=output)

    run(256)
    if complaint is None:
        assert run(offset).data_ptr() == pool[128 + offset].data_ptr()
    else:
        with pytest.raises(ValueError, match=complaint):
            run(offset)


def test_a_repeated_call_still_tracks_gradients_and_refuses_a_destroyed_workspace(workspace):
    x = randn(0, TOKENS, HIDDEN)
    assert not allreduce_fusion(x, workspace, 0).requires_grad
    for _ in range(2):
        assert allreduce_fusion(x.clone().requires_grad_(), workspace, 0).requires_grad
    workspace.destroy()
    with pytest.raises(RuntimeError, match="destroyed"):
        allreduce_fusion(x, workspace, 0)


def test_no_tensor_of_a_call_is_kept(workspace, launches):
    arguments, outputs = call_of(Case(5, 1, TOKENS, HIDDEN))
    arguments["scale_factor"] = torch.ones(1)
    allreduce_fusion(workspace=workspace, **arguments, **outputs)
    kept = [
        weakref.ref(it) for it in (*arguments.values(), *outputs.values()) if torch.is_tensor(it)
    ]
    del arguments, outputs
    gc.collect()
    assert [it() for it in kept] == [None] * len(kept)
