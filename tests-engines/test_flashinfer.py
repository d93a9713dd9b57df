"""The plugins on the real FlashInfer."""

import importlib
import inspect
from importlib.metadata import entry_points

import pytest
import torch
from engine_support import BF16, EXPERTS, HIDDEN, TOP_K, routed_tokens, rows_of, run_experts

import allreduce_fusion
import allreduce_fusion.plugin
import ep_backends
import ep_backends.plugin
import mnnvl_memory
from mnnvl_memory.faults import resolve_timeout
from mnnvl_memory.overlay import misfits


@pytest.fixture(scope="module")
def before():
    """Installs the plugins, which compares the signatures of all they replace."""
    modules = [importlib.import_module(f"flashinfer.{it}") for it in ("moe_ep", "comm")]
    names = {module: dict(vars(module)) for module in modules}
    ep_backends.plugin.install()
    allreduce_fusion.plugin.install()
    return names


@pytest.mark.parametrize("group", ["vllm.general_plugins", "sglang.srt.plugins"])
def test_both_plugins_are_registered(group):
    found = entry_points(group=group)
    assert found["ep-backends"].load() is ep_backends.plugin.register
    assert found["allreduce-fusion"].load() is allreduce_fusion.plugin.register


def test_everything_else_survives(before):
    changed = {
        name
        for module, names in before.items()
        for name, value in names.items()
        if getattr(module, name) is not value
    }
    assert changed == {
        *("NVLinkOneSidedAlltoAll", "NVLinkTwoSidedAlltoAll", "CakeAlltoAll"),
        *("create_communication", "create_allreduce_fusion_workspace", "allreduce_fusion"),
    }


@pytest.mark.parametrize(
    ("module", "package", "names"),
    [
        ("moe_ep", ep_backends, "BootstrapConfig MoEEpCommParams MoEEpDispatchResult"),
        ("moe_ep", ep_backends, "CakeAlltoAllConfig NVLinkTwoSidedConfig register_communication"),
        ("comm.mapping", mnnvl_memory, "Mapping"),
        ("comm.mnnvl", mnnvl_memory, "MnnvlConfig MnnvlMemory TorchDistBackend McastGPUBuffer"),
        ("comm.mnnvl", mnnvl_memory, "all_ranks_support_mnnvl is_mnnvl_fabric_supported"),
        ("comm.trtllm_mnnvl_ar", allreduce_fusion, "trtllm_mnnvl_fused_allreduce_add_rmsnorm"),
    ],
)
def test_names_that_are_not_replaced_fit_too(module, package, names):
    theirs = importlib.import_module(f"flashinfer.{module}")
    pairs = [(name, getattr(theirs, name), getattr(package, name)) for name in names.split()]
    assert [reason for pair in pairs for reason in misfits(*pair)] == []


@pytest.mark.parametrize("name", ["NVLinkOneSided", "NVLinkTwoSided", "CakeAlltoAll"])
def test_its_own_configs_and_enums_are_accepted(before, name):
    from flashinfer import moe_ep
    from flashinfer.fused_moe import QuantFormat

    params = moe_ep.MoEEpCommParams(EXPERTS, TOP_K, 8, HIDDEN, dispatch_format=QuantFormat.BF16)
    config = getattr(moe_ep, f"{name}Config")()
    with moe_ep.create_communication(moe_ep.BootstrapConfig(1, 0), params, config) as backend:
        assert isinstance(backend, ep_backends.MoEEpCommunication)
        inputs = routed_tokens(0, 5)
        received = backend.dispatch(*inputs)
        partials = run_experts(received.hidden_states, received.topk_ids, received.topk_weights)
        assert torch.equal(backend.combine(partials), run_experts(*inputs))


@pytest.mark.parametrize(("chosen", "in_force"), [({}, 7), ({"timeout_sec": 300}, 300)])
def test_only_a_chosen_timeout_wins_over_the_variable(before, monkeypatch, chosen, in_force):
    from flashinfer import moe_ep

    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", "7")
    params = moe_ep.MoEEpCommParams(EXPERTS, TOP_K, 8, HIDDEN)
    config = moe_ep.NVLinkOneSidedConfig(**chosen)
    with moe_ep.create_communication(moe_ep.BootstrapConfig(1, 0), params, config) as backend:
        assert resolve_timeout(backend.config.timeout_sec) == in_force


def test_its_formats_have_our_sizes():
    from flashinfer import moe_ep
    from flashinfer.fused_moe import QuantFormat

    for name in ep_backends.QuantFormat.__members__:
        arguments = (EXPERTS, TOP_K, 8, 1000, None, QuantFormat[name])
        sizes = [it.MoEEpCommParams(*arguments) for it in (moe_ep, ep_backends)]
        assert sizes[0].dispatch_bytes_per_token == sizes[1].dispatch_bytes_per_token


def test_what_is_not_ours_reaches_flashinfer(before):
    from flashinfer import comm, moe_ep

    with pytest.raises(KeyError, match="unknown communication backend"):
        moe_ep.create_communication(None, None, "another")
    with pytest.raises((TypeError, AttributeError)) as refusal:
        comm.allreduce_fusion(rows_of(0, 1), object(), 0)
    assert "flashinfer" in refusal.traceback[-1].path.parts
    assert "trigger_completion_at_end" in inspect.signature(comm.allreduce_fusion).parameters


def test_the_finalize_fusion_runs_under_its_long_name(before):
    from flashinfer.comm import mnnvl_cutedsl_moe_finalize as theirs

    with theirs.MNNVLCuteDSLMoEFinalizeAllReduceWorkspace(1, 0, 4, HIDDEN, 1, group=None) as space:
        rows, gamma = torch.full((4, HIDDEN), 4, dtype=BF16), torch.ones(HIDDEN, dtype=BF16)
        indices, output = torch.arange(4).int()[:, None], torch.empty_like(rows)
        tensors = (rows, torch.full((4, 1), 3.0), indices, gamma, output)
        assert theirs.supports_moe_finalize_rmsnorm_allreduce(space, *tensors)
        theirs.moe_finalize_rmsnorm_allreduce(*tensors, space, eps=0.0)
    assert torch.equal(output, torch.full_like(rows, 3))
