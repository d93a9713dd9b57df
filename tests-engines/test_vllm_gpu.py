"""Unedited vLLM on our kernels, on two ranks. docs/engine-tests.md says how to run it.

Nothing here knows of stand_ins/, which lets the ranks share one GPU when it is on PYTHONPATH.
"""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from tiny_moe import LAYERS, REQUESTS, TinyMoE, WrongAnswersError
from vllm_runs import GRAPHS, Launcher, answer_all, free_port, wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

EXPERT_PARALLEL = {"data_parallel_size": 2, "enable_expert_parallel": True}
ONE_SIDED = EXPERT_PARALLEL | {"all2all_backend": "flashinfer_nvlink_one_sided"}
WHOLE_LAYER = EXPERT_PARALLEL | {"moe_backend": "flashinfer_moe_ep_cutedsl"}
LOW_LATENCY = EXPERT_PARALLEL | {"all2all_backend": "deepep_low_latency", "moe_backend": "auto"}
NO_GRAPHS = {"compilation_config": GRAPHS | {"cudagraph_mode": "NONE"}}
HIGH_THROUGHPUT = EXPERT_PARALLEL | NO_GRAPHS | {"all2all_backend": "deepep_high_throughput"}
OVERLAP = {"enable_dbo": True, "dbo_decode_token_threshold": 4, "dbo_prefill_token_threshold": 16}
BALANCER = {
    "enable_eplb": True,
    "eplb_config": {
        "window_size": 4,
        "step_interval": 6,
        "num_redundant_experts": 2,
        "use_async": False,
        "communicator": "torch_gloo",
    },
}
DISPATCH, COMBINE = "moe_a2a::.*dispatch", "moe_a2a::.*combine"
FEWEST_LAYER_CALLS = LAYERS * max(count for _, count in REQUESTS)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return TinyMoE(tmp_path_factory.mktemp("model"))


@pytest.fixture
def vllm(tmp_path):
    with Launcher(tmp_path) as launcher:
        yield launcher


def test_the_one_sided_backend_gives_the_bits_of_the_stock_one(vllm, model, monkeypatch):
    ours = vllm.generate(model.checkpoint("bf16"), **ONE_SIDED, **NO_GRAPHS, enforce_eager=True)
    model.judge(ours.answers)
    assert ours.launches(DISPATCH) == ours.launches(COMBINE) >= FEWEST_LAYER_CALLS

    monkeypatch.setenv("MNNVL_ENGINE_PLUGIN", "0")
    options = EXPERT_PARALLEL | NO_GRAPHS | {"all2all_backend": "allgather_reducescatter"}
    stock = vllm.generate(model.checkpoint("bf16"), **options, enforce_eager=True)
    assert not stock.launches("moe_a2a::")
    assert ours.answers == stock.answers  # A sum of two rows has only one order.


@pytest.mark.parametrize(
    ("kind", "activations", "balancer"),
    [("fp8", "fp8", BALANCER), ("mxfp4", "fp8", {}), ("nvfp4", "bf16", BALANCER)],
    ids=["fp8", "mxfp4", "nvfp4"],
)
def test_the_whole_layer_is_one_launch(vllm, model, kind, activations, balancer):
    run = vllm.generate(model.checkpoint(kind), **WHOLE_LAYER, **balancer)
    model.judge(run.answers, activations)
    assert run.replays
    assert run.launches("moe_a2a::one_launch::") == run.launches("moe_a2a::") >= FEWEST_LAYER_CALLS
    assert not run.launches("fused_moe_kernel")  # vLLM's own experts.
    assert bool(re.search(r"Rearranged experts +in", vllm.log)) == bool(balancer)


def test_the_judge_rejects_a_run_that_leaves_one_expert_out(vllm, model):
    """The control, under the wider of the two tolerances."""
    run = vllm.generate(model.checkpoint("fp8", without_expert=11), **WHOLE_LAYER)
    with pytest.raises(WrongAnswersError, match=r"median error is 0\.\d+"):
        model.judge(run.answers, "fp8")


@pytest.mark.parametrize(("kind", "activations"), [("fp8", "fp8"), ("nvfp4", "bf16")])
def test_reloaded_weights_reach_the_whole_layers_graphs(vllm, model, kind, activations):
    first, second = model.checkpoint(kind, without_expert=11), model.checkpoint(kind)
    run = vllm.generate(first, **WHOLE_LAYER, then_reload=second)
    model.judge(run.answers, activations)
    assert run.replays


def test_the_compiler_fuses_our_all_reduce_with_the_norm(vllm, model):
    compiler = GRAPHS | {"mode": 3, "cudagraph_mode": "FULL_AND_PIECEWISE"}
    compiler["pass_config"] = {"fuse_allreduce_rms": True}
    compiler["inductor_compile_config"] = {"combo_kernels": False, "benchmark_combo_kernel": False}
    options = {"tensor_parallel_size": 2, "compilation_config": compiler}
    run = vllm.generate(model.checkpoint("bf16"), **options)
    model.judge(run.answers)
    assert run.replays
    assert run.launches("allreduce::Norm") >= FEWEST_LAYER_CALLS


@pytest.mark.parametrize("overlap", [{}, OVERLAP], ids=["plain", "overlapped"])
@pytest.mark.parametrize("mode", [LOW_LATENCY, HIGH_THROUGHPUT], ids=["low_latency", "normal"])
def test_deep_ep(vllm, model, mode, overlap):
    run = vllm.generate(model.checkpoint("bf16"), **mode, **overlap)
    model.judge(run.answers)
    assert run.launches("moe_a2a::") >= 2 * FEWEST_LAYER_CALLS
    assert bool(run.replays) == (mode is LOW_LATENCY)
    assert bool(run.overlapped_steps) == bool(overlap)


def test_a_frozen_worker_is_named_and_the_server_ends(vllm, model, monkeypatch):
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", "20")
    server = vllm.serve(model.checkpoint("bf16"), **ONE_SIDED)
    wait_for(server.is_up, server.process)
    total = vllm.export_metrics(server)

    def dispatches():
        return min(total("mnnvl_steps_total", rank=it, step="dispatch") for it in "01")

    def waited_for_rank_1():
        return total("mnnvl_wait_seconds_total", rank="0", peer="1")

    before = wait_for(dispatches, server.process)
    model.judge(answer_all(server))
    wait_for(lambda: dispatches() >= before + FEWEST_LAYER_CALLS, server.process)
    assert total("mnnvl_sent_bytes_total", rank="0", peer="1") > 0

    vllm.freeze_file.touch()
    before = waited_for_rank_1()
    with server.ending_within(60), ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.answer, REQUESTS[0])
        wait_for(lambda: answer.done() or total("mnnvl_stall_seconds", rank="0") >= 8)
        waited = waited_for_rank_1() - before  # The kernel still waits.
        with pytest.raises(httpx.HTTPError):
            answer.result()
    assert re.search(r"mnnvl-stack ends this process .*rank 1 did not arrive", vllm.log)
    assert waited > 4


def test_fault_tolerance_masks_a_frozen_worker_and_recovers(vllm, model, monkeypatch):
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", "24")
    options = LOW_LATENCY | {"enable_fault_tolerance": True, "cpu_distributed_timeout_seconds": 15}
    options |= {"data_parallel_address": "127.0.0.1", "data_parallel_rpc_port": free_port()}
    first, second = servers = [
        vllm.serve(model.checkpoint("bf16"), **options, data_parallel_rank=rank)
        for rank in range(2)
    ]
    processes = first.process, second.process

    def wait_until_both_are(status):
        wait_for(lambda: all(it.health()["status"] == status for it in servers), *processes)

    wait_for(lambda: first.is_up() and second.is_up(), *processes)
    model.judge(answer_all(*servers))

    vllm.freeze_file.touch()
    prompt, count = REQUESTS[0]
    with contextlib.suppress(httpx.HTTPError):  # vLLM aborts it, or answers with an error.
        assert len(first.answer((prompt, count))[0]) < count
    wait_for(lambda: first.health()["status"] == "unhealthy", *processes)
    assert first.health()["mask"] == [0, 1]

    vllm.freeze_file.unlink()
    wait_until_both_are("unhealthy")
    for server in servers:
        server.retry()
    wait_until_both_are("healthy")
    model.judge(answer_all(*servers))
