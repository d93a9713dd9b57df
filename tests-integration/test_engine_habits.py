"""What vLLM and SGLang rely on without saying so. tests-engines drives the engines themselves."""

import gc
import inspect
import sys
from contextlib import nullcontext
from types import ModuleType
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import allreduce_fusion as ar
import allreduce_fusion.plugin
import ep_backends as ep
import ep_backends.plugin
from mnnvl_memory import settings
from mnnvl_memory.local import run_ranks

RANKS, TOKENS, HIDDEN = 2, 4, 64
PARAMS = ep.MoEEpCommParams(RANKS, RANKS, TOKENS, HIDDEN)
CONFIGS = (ep.NVLinkOneSidedConfig, ep.NVLinkTwoSidedConfig)


class PartialCommunicator:
    """An adapter over a CPU group as engines write them: no care for modes, `bcast` or `Split`."""

    def __init__(self, group):
        self.Get_rank, self.Get_size, self._group = group.rank, group.size, group

    def allgather(self, data):
        everyone = [None] * self.Get_size()
        dist.all_gather_object(everyone, data, self._group)
        return tuple(everyone)

    def barrier(self):
        dist.barrier(self._group)


class Layer:
    """An MoE layer's backends and an all-reduce workspace."""

    def __init__(self, context, comm):
        self.device, group = context.device, context.process_group
        bootstrap = ep.BootstrapConfig(RANKS, context.rank, process_group=group, device=self.device)
        self.backends = [
            ep.create_communication(bootstrap, PARAMS, it(comm_backend=comm, timeout_sec=30))
            for it in CONFIGS
        ]
        self.workspace = ar.create_allreduce_fusion_workspace(
            *("trtllm", RANKS, context.rank, TOKENS, HIDDEN, torch.bfloat16),
            comm_backend=comm,
            group=group,
            device=self.device,
            timeout_sec=30,
        )
        self.parts = [*self.backends, self.workspace]

    def run(self, tokens):
        def filled(value):
            return torch.full((tokens, HIDDEN), value, dtype=torch.bfloat16, device=self.device)

        ids = torch.arange(RANKS, device=self.device).repeat(tokens, 1)
        for backend in self.backends:
            received = backend.dispatch(filled(3), ids, runtime_max_tokens_per_rank=tokens)
            partials = received.hidden_states.mul_(2)  # Expert kernels may work in place.
            buffer = backend.get_combine_input_buffer(partials.dtype)
            output = backend.combine(partials if buffer is None else buffer.copy_(partials))
            assert torch.equal(output, filled(6 * RANKS))

        for reuse_both in True, False:
            rows, residual = filled(3), filled(2)
            normed, summed = (rows, residual) if reuse_both else (filled(0), rows)
            norm = {"residual_in": residual, "rms_gamma": filled(5)[0], "rms_eps": 0.0}
            ar.allreduce_fusion(
                rows, self.workspace, 1, norm_out=normed, residual_out=summed, **norm
            )
            assert torch.equal(summed, filled(3 * RANKS + 2))
            assert torch.equal(normed, filled(5))

    def checkpoint(self, comm):
        for part in self.parts:
            part.checkpoint_prepare()
        for part in self.parts:
            part.checkpoint_restore(comm)

    def destroy(self):
        for part in self.parts:
            part.destroy()


def _in_every_mode(context):
    partial = PartialCommunicator(context.process_group)
    # Without a GPU, "meta" shows up any tensor that follows the default device.
    other_default = "cuda" if context.device.type == "cuda" else "meta"
    modes = [torch.inference_mode, lambda: torch.device(other_default)]
    if context.device.type == "cuda":
        modes.append(lambda: torch.device("cpu"))
    pairs = [(mode, nullcontext) for mode in modes] + [(nullcontext, mode) for mode in modes]
    for comm in partial, None:
        for first, second in pairs if comm else pairs[:2]:
            with first():
                layer = Layer(context, comm)
                layer.run(2)
            with second():
                layer.run(2)  # Plans and views that were cached in the other mode.
                layer.run(3)
                layer.checkpoint(partial)
            with first():
                layer.run(3)
            context.synchronize()
            layer.destroy()


@pytest.mark.slow
def test_cpu_groups_and_partial_communicators_work_in_every_mode(device):
    run_ranks(_in_every_mode, RANKS, mode="processes", device=device)


def test_an_instance_a_layer_shares_memory_unless_the_capacity_differs():
    def check(context):
        def create(capacity):
            params = ep.MoEEpCommParams(RANKS, RANKS, capacity, HIDDEN)
            config = ep.NVLinkOneSidedConfig(comm_backend=context.comm)
            bootstrap = ep.BootstrapConfig(RANKS, context.rank, device="cpu")
            return ep.create_communication(bootstrap, params, config)

        def address(backend):
            received = backend.dispatch(torch.ones(1, HIDDEN).bfloat16(), torch.zeros(1, 1).int())
            backend.combine(received.hidden_states)
            return received.hidden_states.data_ptr()

        assert len({address(it) for it in [create(8) for _ in range(30)]}) == 1
        assert len({address(it) for it in [create(8 + extra) for extra in range(3)]}) == 3

    run_ranks(check, RANKS, device="cpu")


@pytest.fixture
def flashinfer(monkeypatch):
    """Stand-ins for FlashInfer's modules, with our signatures and functions that say "theirs"."""
    modules = {name: ModuleType(f"flashinfer.{name}") for name in ("comm", "moe_ep")}
    for module, package in zip(modules.values(), (ar, ep), strict=True):
        module.__path__ = []
        for name in package.__all__:
            value = getattr(package, name)
            if inspect.isfunction(value):
                value = mock.create_autospec(value, return_value="theirs")
            setattr(module, name, value)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for setting in settings.Setting.declared:  # The plugins change defaults.
        monkeypatch.setattr(setting, "default", setting.default)
    everything = {module.__name__: module for module in modules.values()}
    with mock.patch.dict(sys.modules, {"flashinfer": ModuleType("flashinfer"), **everything}):
        yield modules.values()


def test_the_plugins_do_nothing_unless_switched_on(flashinfer, monkeypatch, caplog):
    monkeypatch.delenv("MNNVL_ENGINE_PLUGIN", raising=False)
    before = [dict(vars(module)) for module in flashinfer], list(sys.meta_path)
    ep_backends.plugin.register()
    allreduce_fusion.plugin.register()
    assert ([vars(module) for module in flashinfer], sys.meta_path) == before
    assert not caplog.messages


def test_the_plugins_keep_signatures_and_pass_on_what_is_not_ours(flashinfer, monkeypatch):
    comm, moe_ep = flashinfer
    monkeypatch.setenv("MNNVL_ENGINE_PLUGIN", "1")
    ep_backends.plugin.register()
    allreduce_fusion.plugin.register()
    create, rows = comm.create_allreduce_fusion_workspace, torch.ones(4096, HIDDEN)
    assert {"group", "comm_backend"} <= inspect.signature(create).parameters.keys()
    assert "trigger_completion_at_end" in inspect.signature(comm.allreduce_fusion).parameters

    workspace = create("trtllm", 1, 0, *rows.shape, rows.dtype, device="cpu")
    assert "use_oneshot" in inspect.signature(workspace.is_buffer_size_sufficient).parameters
    assert workspace.metadata["force_oneshot_support"]
    assert torch.equal(comm.allreduce_fusion(input=rows, workspace=workspace, pattern=0), rows)
    assert comm.allreduce_fusion(rows, object(), 0) == create("specialized") == "theirs"

    bootstrap = ep.BootstrapConfig(1, 0, device="cpu")
    backend = moe_ep.create_communication(bootstrap, PARAMS, "nvlink_one_sided")
    assert isinstance(backend, moe_ep.NVLinkOneSidedAlltoAll)
    assert moe_ep.create_communication(bootstrap, PARAMS, "another") == "theirs"
    from flashinfer.comm.mnnvl_cutedsl_ag import MNNVLCuteDSLAllGatherNormQuantWorkspace

    assert issubclass(MNNVLCuteDSLAllGatherNormQuantWorkspace, ar.AllGatherNormQuantWorkspace)


def test_under_the_plugin_the_all_reduce_only_warns_unless_a_timeout_is_set(
    flashinfer, monkeypatch
):
    comm, _ = flashinfer
    monkeypatch.setenv("MNNVL_ENGINE_PLUGIN", "1")
    allreduce_fusion.plugin.register()
    from flashinfer.comm import mnnvl_cutedsl_moe_finalize as finalize

    def timeouts(**options):
        options["device"] = "cpu"
        shape = (1, 0, TOKENS, HIDDEN)
        workspaces = (
            comm.create_allreduce_fusion_workspace("auto", *shape, torch.bfloat16, **options),
            finalize.MNNVLCuteDSLMoEFinalizeAllReduceWorkspace(*shape, 1, **options),
        )
        return {it.timeout_sec for it in workspaces}

    assert timeouts() == {86400}
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", "7")
    assert timeouts() == {7}
    assert timeouts(timeout_sec=3) == {3}


@pytest.mark.gpu
def test_nothing_is_kept_in_memory_that_an_engine_takes_back():
    """SGLang builds its layers in a region of torch's allocator that waking does not restore."""

    def check(context):
        config = ep.NVLinkOneSidedConfig(comm_backend=context.comm, workspace_name="sleeps")
        bootstrap = ep.BootstrapConfig(1, 0, device=context.device)
        region = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(region):
            backend = ep.create_communication(bootstrap, PARAMS, config)
        gc.collect()
        with backend:
            assert sum(segment["allocated_size"] for segment in region.snapshot()) == 0

    run_ranks(check, 1, device="cuda")
