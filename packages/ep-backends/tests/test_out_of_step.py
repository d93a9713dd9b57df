"""Ranks that are in different layers, instances or parts of a call never get each other's rows."""

import contextlib
import os
import signal
import time

import pytest
import torch
from layer_support import Model, Replayed, run

import ep_backends as ep
from ep_backends._layer import local
from mnnvl_memory import PeerMismatchError, PeerTimeoutError
from mnnvl_memory.local import run_ranks

MODELS = [Model.random(4, 128, 128, 2, fp8=True, seed=seed) for seed in range(2)]
PARAMS = ep.MoEEpCommParams(2, 1, 4, 64)
# On lanes, the first launches of a backend that groups rows by torch can wait behind a peer.
PORTABLE_PATHS = [
    *(("cpu", it) for it in ("nvlink_one_sided", "nvlink_two_sided")),
    pytest.param("cuda", "nvlink_one_sided", marks=pytest.mark.gpu),
]
ON_EVERY_PATH = pytest.mark.parametrize(
    ("device", "backend"),
    [*PORTABLE_PATHS, pytest.param("cuda", "one_launch", marks=pytest.mark.gpu)],
)


def disagree(context, layer, batch, **options):
    """On a GPU the call itself returns NaN, and the error follows."""
    given = batch.to(context.device)
    context.synchronize()
    outputs = []
    with contextlib.suppress(PeerMismatchError):
        outputs.append(layer(*given, **options))
    context.synchronize()
    assert all(it.isnan().all() for it in outputs)
    with pytest.raises(PeerMismatchError, match="layer"):
        layer.check()


@ON_EVERY_PATH
def test_ranks_in_different_layers_get_an_error_and_can_recover(device, backend):
    def on_rank(context):
        batch = MODELS[0].batch(8, context.rank)
        layers = [it.create(context, backend=backend) for it in MODELS]
        MODELS[0].verify([run(context, layers[0], batch)])
        disagree(context, layers[context.rank == 1], batch)
        for model, layer in zip(MODELS, layers, strict=True):
            layer.recover(range(3), context.comm)
            model.verify([run(context, layer, batch)])
        for layer in layers:
            layer.destroy()

    run_ranks(on_rank, 3, device=device)


@pytest.mark.parametrize(("device", "backend"), PORTABLE_PATHS)
def test_ranks_that_need_different_numbers_of_rounds_get_an_error(device, backend, monkeypatch):
    monkeypatch.setattr(local, "_SCRATCH_BYTES", 4 * 2 * 2 * 1024)

    def on_rank(context):
        with MODELS[0].create(context, backend=backend) as layer:
            assert layer.exchange.params.max_tokens_per_rank == 4
            batch = MODELS[0].batch(4, context.rank)
            MODELS[0].verify([run(context, layer, batch, runtime_max_tokens_per_rank=8)])
            disagree(context, layer, batch, runtime_max_tokens_per_rank=(4, 8)[context.rank])

    run_ranks(on_rank, 2, device=device)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["one_launch", "nvlink_one_sided"])
def test_graphs_of_different_layers_give_nan_and_a_log_line(backend, caplog):
    def on_rank(context):
        batch = MODELS[0].batch(8, context.rank)
        with (
            MODELS[0].create(context, backend=backend) as first,
            MODELS[1].create(context, backend=backend) as second,
        ):
            graph = [Replayed(context, it, batch) for it in (first, second)][context.rank]
            context.synchronize()
            graph.launch()
            context.synchronize()
            assert graph.output.isnan().all()
            deadline = time.monotonic() + 10
            while caplog.text.count("disagrees") < 2 and time.monotonic() < deadline:
                time.sleep(0.01)

    run_ranks(on_rank, 2, device="cuda")
    assert caplog.text.count("disagrees") == 2


def create(context, backend, **options):
    place = context.world_size, context.rank
    bootstrap = ep.BootstrapConfig(
        *place, process_group=context.process_group, device=context.device
    )
    return ep.create_communication(bootstrap, PARAMS, backend, comm_backend=context.comm, **options)


def one_round(context, backend):
    x = torch.ones(4, 64, dtype=torch.bfloat16, device=context.device)
    ids = torch.full((4, 1), 1 - context.rank, dtype=torch.int32, device=context.device)
    context.synchronize()
    try:
        total = backend.combine(backend.dispatch(x, ids).hidden_states)
    finally:
        context.synchronize()
    backend.check()
    assert torch.equal(total, x)


def call_different_instances(context, backend, options):
    with (
        create(context, backend, **options) as first,
        create(context, backend, **options) as second,
    ):
        one_round(context, first)
        one_round(context, second)
        with pytest.raises(PeerMismatchError, match="layer or instance"):
            one_round(context, (first, second)[context.rank])


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("nvlink_one_sided", {"sync_protocol": "fence"}),
        ("nvlink_one_sided", {"sync_protocol": "sentinel"}),
        ("nvlink_two_sided", {}),
    ],
)
def test_ranks_in_different_instances_of_a_backend_get_an_error(device, backend, options):
    run_ranks(call_different_instances, 2, backend, options, device=device)


def _over_a_process_group(context):
    call_different_instances(context, "torch_distributed", {})
    batch = MODELS[0].batch(8, context.rank)
    layers = [it.create(context, backend="torch_distributed") for it in MODELS]
    with pytest.raises(PeerMismatchError, match="layer"):
        layers[context.rank](*batch)

    backend, frozen = create(context, "torch_distributed"), context.comm.allgather(os.getpid())[1]
    if context.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
        return
    try:
        with pytest.raises(PeerTimeoutError, match="rank 1"):
            backend.dispatch(torch.ones(1, 64).bfloat16(), torch.ones(1, 1).int())
    finally:
        os.kill(frozen, signal.SIGCONT)


def test_the_torch_distributed_backend_checks_as_much_and_bounds_its_waits(monkeypatch):
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", "3")
    run_ranks(_over_a_process_group, 2, mode="processes", device="cpu", timeout_sec=90)
