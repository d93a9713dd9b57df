"""The plugins on the real FlashInfer."""

import ast
import importlib
import importlib.util
import inspect
import itertools
import re
import sys
import textwrap
from importlib.metadata import entry_points, version
from pathlib import Path
from unittest import mock

import pytest
import torch
from engine_support import BF16, EXPERTS, HIDDEN, TOP_K, routed_tokens, rows_of, run_experts

import allreduce_fusion
import allreduce_fusion.plugin
import ep_backends
import ep_backends.plugin
import mnnvl_memory
import moe_a2a
from ep_backends._cli import peers
from ep_backends._cli.measure import BenchSpec
from ep_backends._cli.workload import Format
from mnnvl_memory.commands import FlashInfer, run_on_ranks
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
        *("NVLinkOneSidedAlltoAll", "NVLinkTwoSidedAlltoAll", "CakeAlltoAll", "MoEEpMegaLayer"),
        *("create_communication", "create_allreduce_fusion_workspace", "allreduce_fusion"),
    }


# FlashInfer's modules, as patterns for their files, and the packages that stand for them.
COUNTERPARTS = {
    "comm/mnnvl.py": [mnnvl_memory],
    "comm/mapping.py": [mnnvl_memory],
    "comm/comm_backend.py": [mnnvl_memory],
    "comm/allreduce.py": [allreduce_fusion],
    "comm/workspace_base.py": [allreduce_fusion],
    "comm/trtllm_ar.py": [allreduce_fusion],
    "comm/trtllm_mnnvl_ar.py": [allreduce_fusion],
    "comm/mnnvl_cutedsl_a[gr].py": [allreduce_fusion],
    "comm/mnnvl_cutedsl_moe_finalize.py": [allreduce_fusion],
    "moe_ep/core/comm/communication.py": [ep_backends],
    **{
        f"moe_ep/backends/split/comm/{backend}/co[mn]*.py": [ep_backends, moe_a2a]
        for backend in ("nvlink_one_sided", "nvlink_two_sided", "cake")
    },
}
# Beside this version, the page must also list no name that we have or that it lacks.
NEWEST = "0.7.8"


def public_names(statements):
    """What a module's or a class's statements define, with each name's statement."""
    found = {}
    for it in statements:
        if isinstance(it, ast.FunctionDef | ast.ClassDef):
            found[it.name] = it
        for target in getattr(it, "targets", [getattr(it, "target", None)]):
            if isinstance(target, ast.Name):
                found[target.id] = it
    return {name: it for name, it in found.items() if name[0] != "_" and name != "logger"}


def members(definition):
    """A class's public names, with the attributes that its methods give an instance."""
    stored = (it for it in ast.walk(definition) if isinstance(it, ast.Attribute))
    attributes = {
        it.attr
        for it in stored
        if isinstance(it.ctx, ast.Store) and ast.unparse(it.value) == "self" and it.attr[0] != "_"
    }
    return attributes | public_names(definition.body).keys()


def our_members(kind):
    own = (it for it in kind.__mro__ if it.__module__.split(".")[0] not in sys.stdlib_module_names)
    definitions = (ast.parse(textwrap.dedent(inspect.getsource(it))).body[0] for it in own)
    return set(dir(kind)).union(*map(members, definitions))


def pairs_of_names():
    """Each of FlashInfer's public names: its file, its statement, and our object or None."""
    root = Path(importlib.util.find_spec("flashinfer").origin).parent
    for pattern, packages in COUNTERPARTS.items():
        files = sorted(root.glob(pattern))
        assert files, f"FlashInfer has no {pattern}"
        for file in files:
            module = ".".join(file.relative_to(root.parent).with_suffix("").parts)
            for name, statement in public_names(ast.parse(file.read_text()).body).items():
                short = name.removeprefix("MNNVLCuteDSL") if "_ar" not in file.stem else name
                found = (getattr(it, short) for it in packages if short in it.__all__)
                yield module, name, statement, next(found, None)


def test_every_public_name_is_ours_too_or_has_its_reason_in_the_manual():
    missing = set()
    for _, name, statement, ours in pairs_of_names():
        if ours is None:
            missing.add(name)
        elif isinstance(statement, ast.ClassDef):
            missing |= {f"{name}.{it}" for it in members(statement) - our_members(ours)}

    page = (Path(__file__).parents[1] / "docs/migration.md").read_text()
    section = page.split("## Names that are not offered")[1].split("\n## ")[0]
    explained = set()
    for cell, reason in re.findall(r"^\| (`.+?) \| (.+) \|$", section, re.MULTILINE):
        assert reason.strip()
        for names in cell.split(";"):  # "`Class`: `member`, `member`", or just names.
            owner, _, listed = names.rpartition(":")
            prefix = owner and owner.strip(" `") + "."
            explained |= {prefix + it for it in re.findall(r"`(\w+)`", listed)}
    assert sorted(missing - explained) == []
    if version("flashinfer-python") == NEWEST:
        assert sorted(explained - missing) == []


def test_what_we_share_takes_the_same_arguments():
    pairs = [
        (name, getattr(importlib.import_module(module), name), ours)
        for module, name, statement, ours in pairs_of_names()
        if module.startswith("flashinfer.comm") and "cutedsl" not in module and ours is not None
        # The plugin compares the factory, whose other keywords are for a backend that we lack.
        if isinstance(statement, ast.FunctionDef | ast.ClassDef)
        and not name.startswith("create_allreduce")
    ]
    for name in [
        "BootstrapConfig",
        "MoEEpCommParams",
        "MoEEpDispatchResult",
        "CakeAlltoAllConfig",
        "NVLinkTwoSidedConfig",
        "register_communication",
    ]:
        pairs.append(
            (
                name,
                getattr(importlib.import_module("flashinfer.moe_ep"), name),
                getattr(ep_backends, name),
            )
        )
    for name, theirs, ours in list(pairs):
        if isinstance(theirs, type):
            shared = (it for it in vars(theirs) if it[0] != "_" and hasattr(ours, it))
            methods = ((f"{name}.{it}", getattr(theirs, it), getattr(ours, it)) for it in shared)
            pairs += [it for it in methods if inspect.isroutine(it[1])]
    # Its base class is abstract, and our size check takes a `use_oneshot` as its `strategy`.
    exempt = re.compile(r"AllReduceFusionWorkspace |.*is_buffer_size_sufficient takes use_oneshot")
    assert [it for pair in pairs for it in misfits(*pair) if not exempt.match(it)] == []


def test_a_mapping_gives_flashinfers_answers():
    from flashinfer.comm.mapping import Mapping

    def answers(mapping, names):
        values = {name: getattr(mapping, name) for name in names}
        for name, value in values.items():
            if callable(value):
                values[name] = value(*[12] * len(inspect.signature(value).parameters))
        return values

    shapes = [{"cp_size": 2}, {"moe_ep_size": 2}, {"moe_tp_size": 1}, {"moe_cluster_size": 2}]
    for shape, stages in itertools.product(shapes, (1, 5)):
        ranks = 4 * stages * shape.get("cp_size", 1)
        for rank in range(ranks):
            theirs, ours = (
                kind(ranks, rank, 4, tp_size=4, pp_size=stages, **shape)
                for kind in (Mapping, mnnvl_memory.Mapping)
            )
            names = {it for it in dir(theirs) if it[0] != "_"} - {"from_dict", "cp_config"}
            if "cp_size" in shape:  # Its MoE groups then leave out half the ranks.
                names -= {it for it in names if re.match("moe_.*_group|ep_experts", it)}
            assert answers(ours, names) == answers(theirs, names)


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

    assert QuantFormat.__members__.keys() <= ep_backends.QuantFormat.__members__.keys()
    for name in QuantFormat.__members__.keys() - {"INT4", "MXINT4"}:  # Of weights.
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


def test_of_its_mega_layers_only_those_for_hopper_are_ours(before):
    from flashinfer import moe_ep

    original, hopper = before[moe_ep]["MoEEpMegaLayer"], moe_ep.Sm90PullFp8MegaMoeConfig
    bootstrap, fleet = moe_ep.BootstrapConfig(1, 0), moe_ep.FleetParams(EXPERTS, 8, HIDDEN)
    weights = []
    for rows, columns in (256, HIDDEN), (HIDDEN, 128):
        ones = torch.ones(EXPERTS, rows, columns).to(torch.float8_e4m3fn)
        weights.append((ones.mT, torch.full((EXPERTS, rows // 128, columns // 128), 2.0**-7)))

    def arguments(kernel):
        legs = tuple((*it, None, None) for it in weights)
        return bootstrap, fleet, None, moe_ep.MegaConfig(kernel, True, False, legs)

    layer = moe_ep.MoEEpMegaLayer(*arguments(hopper(128, TOP_K, fp8_scale_mode="blockwise")))
    _, ids, gains = routed_tokens(0, 5)
    output = layer(moe_ep.MoEEpTensors(torch.ones(5, HIDDEN, dtype=BF16), ids, gains))
    layer.destroy()
    each_expert = 2 * torch.nn.functional.silu(torch.tensor(2.0))  # Gate and up are both 2.
    expected = each_expert * gains.sum(1, keepdim=True).expand(-1, HIDDEN)
    torch.testing.assert_close(output, expected.to(BF16))

    packed = []
    for rows, columns in (256, HIDDEN), (HIDDEN, 128):  # The same weights: code 2 stands for 1.
        shapes = {0x22: (EXPERTS, rows, columns // 2), 120: (EXPERTS, rows, columns // 32)}
        packed.append(
            [torch.full(shape, byte, dtype=torch.uint8) for byte, shape in shapes.items()]
        )
    (w13, w13_scale), (w2, w2_scale) = packed
    mxfp4 = moe_ep.MegaConfig(moe_ep.Sm90_Fp8_Mxfp4_Bf16_PullCutedsl_MegaMoeConfig(128, TOP_K))
    pack = moe_ep.PrequantizedMoEWeights(w13, w2, w13_scale, w2_scale)
    layer = moe_ep.MoEEpMegaLayer(bootstrap, fleet, pack, mxfp4)
    output = layer(moe_ep.MoEEpTensors(torch.ones(5, HIDDEN, dtype=BF16), ids.long(), gains))
    layer.destroy()
    torch.testing.assert_close(output, expected.to(BF16))

    for kernel in (
        hopper(128, TOP_K),  # One scale for each tensor.
        hopper(128, TOP_K, fp8_scale_mode="blockwise", kind="fp8_e5m2"),
        moe_ep.Sm90_Fp8_Mxfp4_Bf16_PullCutedsl_MegaMoeConfig(128, TOP_K),  # In its own layout.
        moe_ep.Nvfp4CutedslMegaMoeConfig(128, TOP_K),
        moe_ep.DeepGemmMegaMoeConfig(128, TOP_K),
    ):
        given = arguments(kernel)
        with mock.patch.object(original, "__init__", return_value=None) as init:  # It needs a GPU.
            assert type(moe_ep.MoEEpMegaLayer(*given)) is original
        init.assert_called_once_with(*given)


def test_the_finalize_fusion_runs_under_its_long_name(before):
    from flashinfer.comm import mnnvl_cutedsl_moe_finalize as theirs

    with theirs.MNNVLCuteDSLMoEFinalizeAllReduceWorkspace(1, 0, 4, HIDDEN, 1, group=None) as space:
        rows, gamma = torch.full((4, HIDDEN), 4, dtype=BF16), torch.ones(HIDDEN, dtype=BF16)
        indices, output = torch.arange(4).int()[:, None], torch.empty_like(rows)
        tensors = (rows, torch.full((4, 1), 3.0), indices, gamma, output)
        assert theirs.supports_moe_finalize_rmsnorm_allreduce(space, *tensors)
        theirs.moe_finalize_rmsnorm_allreduce(*tensors, space, eps=0.0)
    assert torch.equal(output, torch.full_like(rows, 3))


def create_what_bench_times(context):
    flashinfer = FlashInfer(torch.device("cuda"))
    for backend, row_format in itertools.product(peers._FLASHINFER_CONFIGS, Format):
        extra_bytes = 0 if backend == "nvlink_two_sided" else 16
        work = BenchSpec(
            backend, (8,), 512, EXPERTS, TOP_K, row_format, extra_bytes, 0, False, True
        )
        with pytest.raises(RuntimeError, match=r"not supported on EP ranks \[0, 1\]"):
            peers._create_theirs(flashinfer, context, work)


def test_it_takes_the_arguments_of_bench_against_up_to_its_look_for_nvlink(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run_on_ranks(create_what_bench_times, ranks=2, device="cpu", processes=True)
