"""What programs written for FlashInfer pass, and its older entry points."""

from unittest import mock

import pytest
import torch
from allreduce_support import BF16, create, ordered_sum, randn, same_bits

import allreduce_fusion as fusion
from allreduce_fusion import MNNVLAllreduceFusionStrategy as Strategy
from allreduce_fusion import MNNVLQuantType, allreduce_fusion
from allreduce_fusion._cli.cases import POISON, Case
from allreduce_fusion._cli.conformance import warm_allocator
from allreduce_fusion._flashinfer import mnnvl
from allreduce_fusion._ops.patterns import PATTERN_NAMES
from mnnvl_memory import Mapping, formats
from mnnvl_memory.local import run_ranks

CPU = torch.device("cpu")
TOKENS, HIDDEN = 3, 640


@pytest.fixture(scope="module")
def workspace():
    with fusion.TRTLLMAllReduceFusionWorkspace(1, 0, 8, HIDDEN, device=CPU) as it:
        yield it


def raw(tensor):
    return tensor.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def poisoned(dtype, *shape):
    return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), POISON).byte().view(dtype)


def unified(workspace, case, rank=0, every=True, **changes):
    """The outputs of `allreduce_fusion`, which the conformance suite covers."""
    outputs = case.outputs(CPU, every=every)
    arguments = {**case.arguments(rank), **changes}
    allreduce_fusion(workspace=workspace, pattern=case.operation, **arguments, **outputs)
    return outputs


def assert_same(actual, expected):
    for name, tensor in expected.items():
        assert torch.equal(raw(actual[name]), raw(tensor)), name


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_what_a_pattern_has_no_use_for_is_ignored(workspace, compiled):
    inputs = {}
    for pattern in 2, 6, 7, 8:
        inputs |= Case(pattern, 1, TOKENS + 1, HIDDEN, varied=False).arguments(0)
    for pattern in PATTERN_NAMES:
        torch.compiler.reset()
        run = torch.compile(allreduce_fusion, backend="eager", fullgraph=True, disable=not compiled)
        case = Case(pattern, 1, TOKENS, HIDDEN, varied=False)
        outputs = case.outputs(CPU, every=True)
        names = {"residual_out", "norm_out", "scale_out"}
        names |= set() if pattern in (6, 7) else {"quant_out"}
        spare = {name: poisoned(BF16, TOKENS, HIDDEN) for name in names - outputs.keys()}
        result = run(
            workspace=workspace, pattern=pattern, **inputs | case.arguments(0) | outputs | spare
        )
        assert_same(outputs, unified(workspace, case))
        assert any(result is it for it in outputs.values())
        assert all((raw(it) == POISON).all() for it in spare.values())


@pytest.mark.parametrize("pattern", [2, 3, 13])
@pytest.mark.parametrize("shape", [(TOKENS, HIDDEN), (TOKENS * HIDDEN,), (1, TOKENS, HIDDEN)])
def test_quantised_outputs_may_be_storage_of_any_dtype(workspace, pattern, shape):
    case = Case(pattern, 1, TOKENS, HIDDEN, varied=False)
    storage = {"quant_out": poisoned(BF16, *shape), "scale_out": poisoned(BF16, 128, 40)}
    result = allreduce_fusion(workspace=workspace, pattern=pattern, **case.arguments(0), **storage)
    assert result is storage["quant_out"]
    for name, expected in unified(workspace, case).items():
        if name in storage:
            written, rest = raw(storage[name]).tensor_split([expected.nbytes])
            assert torch.equal(written, raw(expected))
            assert (rest == POISON).all()


@pytest.mark.parametrize("pattern", [2, 3])
def test_the_scale_defaults_to_one(workspace, pattern):
    case = Case(pattern, 1, TOKENS, HIDDEN)
    assert_same(*(unified(workspace, case, scale_factor=it) for it in (None, 1.0)))


def test_one_tokens_weights_may_be_token_major(workspace):
    case, name = Case(6, 1, 1, HIDDEN, varied=False), "moe_reduction_scale_input"
    turned = {name: case.arguments(0)[name].T.contiguous()}
    assert_same(unified(workspace, case, **turned), unified(workspace, case))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 12, 24, 48, 128, 512])
def test_group_fp8_takes_any_group_that_divides_a_row(device, size):
    tokens, hidden = 5, 1536
    groups = hidden // size

    def rank(context):
        x, gamma = randn(0, tokens, hidden).to(context.device), randn(1, hidden).to(context.device)
        words = x.new_full((2, -(-groups // 4), 8), -1, dtype=torch.int32)
        options = {"residual_in": x, "rms_gamma": gamma, "block_quant_group_size": size}
        normed = torch.empty_like(x)
        with create(context, tokens, hidden) as workspace:
            codes = [
                allreduce_fusion(x, workspace, 9, scale_out=it.T[:tokens], norm_out=out, **options)
                for it, out in zip(words, (normed, None), strict=True)
            ]
        blocks = normed.cpu().double().view(tokens, groups, size)
        exponents = (blocks.abs().amax(-1) / 448).clamp(min=1e-10).log2().ceil()
        expected = (blocks / 2 ** exponents[..., None]).float().to(torch.float8_e4m3fn)
        for values, scales in zip(codes, words.cpu(), strict=True):
            assert torch.equal(raw(values), raw(expected))
            found = raw(scales.T[:tokens]).view(tokens, -1)
            assert torch.equal(found[:, :groups].double(), exponents + 127)
            assert not found[:, groups:].any()

    run_ranks(rank, 1, device=device)


def flat(call):
    return {
        k: v.view(-1) if torch.is_tensor(v) and v.is_contiguous() else v for k, v in call.items()
    }


OUTPUTS = dict.fromkeys(("residual_out", "norm_out", "quant_out", "scale_out"))


@pytest.mark.parametrize("pattern", [0, 1, 2, 5, 9, 10])
def test_trtllm_allreduce_fusion_on_an_ipc_workspace(pattern):
    def rank(context):
        handles, pointers, metadata = fusion.trtllm_create_ipc_workspace_for_all_reduce_fusion(
            context.rank, 2, TOKENS, HIDDEN, False, None, True, context.comm, device=CPU
        )
        assert (metadata["tp_rank"], metadata["tp_size"]) == (context.rank, 2)
        case = Case(pattern, 2, TOKENS, HIDDEN, seed=pattern)
        outputs = case.outputs(CPU, every=True)
        call = dict.fromkeys(("residual_in", "rms_gamma", "rms_eps", "scale_factor", "layout_code"))
        call |= flat(OUTPUTS | case.arguments(context.rank) | outputs)
        call["allreduce_out"] = call.pop("output")
        place = (call.pop("input"), 2, context.rank, TOKENS, HIDDEN, pointers)
        call |= {"fp32_acc": False, "pattern_code": pattern, "use_oneshot": True}
        fusion.trtllm_allreduce_fusion(*place, **call, metadata=metadata)
        assert_same(outputs, unified(handles, case, context.rank))
        fusion.trtllm_destroy_ipc_workspace_for_all_reduce_fusion(handles)
        with pytest.raises(RuntimeError, match="destroyed"):
            fusion.trtllm_allreduce_fusion(*place, **call)

    run_ranks(rank, 2, device="cpu")


def reduction_call(pointers, outputs):
    call = flat(OUTPUTS | Case(6, 1, TOKENS, HIDDEN, seed=1).arguments(0) | outputs)
    del call["input"], call["trigger_completion_at_end"]
    call["moe_allreduce_out"] = call.pop("output", None)
    place = {"world_size": 1, "world_rank": 0, "token_num": TOKENS, "hidden_dim": HIDDEN}
    return {**call, **place, "workspace_ptrs": pointers, "scale_factor": 1.0}


def test_the_moe_reduction_function_and_pointers_that_outlive_their_handles(workspace):
    create_ipc = fusion.trtllm_create_ipc_workspace_for_all_reduce_fusion
    pointers = create_ipc(0, 1, TOKENS, HIDDEN, device=CPU)[1]
    case = Case(6, 1, TOKENS, HIDDEN, seed=1)
    outputs = case.outputs(CPU, every=True)
    fusion.trtllm_moe_allreduce_fusion(**reduction_call(pointers, outputs), backend="cake")
    assert_same(outputs, unified(workspace, case))
    assert create_ipc(0, 1, 1, 8, create_metadata=True, use_symm_dev_mem=True, device=CPU)[2] == []
    with pytest.raises(ValueError, match="needs create_metadata"):
        create_ipc(0, 1, 1, 8, use_symm_dev_mem=True, device=CPU)
    with pytest.raises(TypeError, match="what creation returned first"):
        fusion.trtllm_destroy_ipc_workspace_for_all_reduce_fusion(pointers)


@pytest.mark.parametrize(
    ("changes", "error", "complaint"),
    [
        ({"world_rank": 1}, ValueError, "rank 0 of 1 in the workspace, not rank 1 of 1"),
        ({"token_num": 2}, ValueError, "hold 2 × 640 values"),
        ({"workspace_ptrs": torch.ones(7).long()}, TypeError, "workspace_ptrs must be"),
    ],
)
def test_an_older_function_checks_what_it_is_told(workspace, changes, error, complaint):
    with pytest.raises(error, match=complaint):
        fusion.trtllm_moe_allreduce_fusion(
            **reduction_call(workspace.workspace_tensor, {}) | changes
        )


@pytest.mark.parametrize("seed", range(3))
def test_the_moe_finalize_function(workspace, seed):
    case = Case(7, 1, TOKENS, HIDDEN, seed=seed)
    outputs = case.outputs(CPU, every=False)
    call = OUTPUTS | case.arguments(0) | outputs
    del call["trigger_completion_at_end"], call["layout_code"]
    call |= {"workspace_ptrs": workspace.workspace_tensor, "world_rank": 0, "world_size": 1}
    call["quant_out"] = poisoned(torch.uint8, TOKENS * HIDDEN // 2)
    size = fusion.compute_fp4_swizzled_layout_sf_size(TOKENS, HIDDEN // 16)
    call["scale_out"] = poisoned(torch.uint8, size)
    tensors = [call.pop(it) for it in ("input", "residual_in", "rms_gamma")]
    fusion.trtllm_moe_finalize_allreduce_fusion(*tensors, eps=call.pop("rms_eps"), **call)
    assert_same(outputs, unified(workspace, case, every=False))
    values, scales = formats.quantize_nvfp4(outputs["norm_out"], 1.0)
    assert size == 128 * 40
    assert torch.equal(call["quant_out"], raw(values))
    assert torch.equal(raw(formats.read_scales(call["scale_out"], TOKENS, 40, 0)), raw(scales))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("name", "pattern", "layout", "scales"),
    [
        ("FP8", 2, 0, None),
        ("NVFP4", 3, 0, (128 * 40,)),
        ("NVFP4", 3, 2, (TOKENS, 40)),
        ("DYNAMIC_FP8", 10, 0, (TOKENS, 1)),
        ("MXFP8", 13, 2, (TOKENS * 20,)),
        ("PER_TOKEN_GROUP_FP8_PACKED", 8, 0, (TOKENS, 2)),
    ],
)
def test_the_mnnvl_quantising_function_allocates(
    workspace, name, pattern, layout, scales, compiled
):
    torch.compiler.reset()
    function = fusion.trtllm_mnnvl_fused_allreduce_add_rmsnorm_quant
    function = torch.compile(function, backend="eager", fullgraph=True, disable=not compiled)
    case = Case(pattern, 1, TOKENS, HIDDEN, seed=layout)
    call, expected = case.arguments(0), unified(workspace, case)
    quant_out, scale_out, residual_out, output = function(
        *(call["input"], call["residual_in"], call["rms_gamma"], workspace, call["rms_eps"]),
        output_scale=call.get("scale_factor"),
        layout_code=layout,
        quant_type=getattr(MNNVLQuantType, name),
        weight_bias=call["weight_bias"],
        block_quant_group_size=call.get("block_quant_group_size"),
    )
    assert output is None
    assert torch.equal(raw(quant_out), raw(expected["quant_out"]))
    assert same_bits(residual_out, expected["residual_out"])
    assert (None if scale_out is None else scale_out.shape) == scales
    if scales is not None:
        written = raw(expected["scale_out"]) != POISON
        assert torch.equal(raw(scale_out)[written], raw(expected["scale_out"])[written])


def test_the_mnnvl_quantising_function_needs_a_quantiser(workspace):
    x = randn(0, 2, 64)
    with pytest.raises(ValueError, match="MNNVLQuantType but NONE"):
        fusion.trtllm_mnnvl_fused_allreduce_add_rmsnorm_quant(x, x, x[0], workspace)


@pytest.mark.parametrize("strategy", Strategy)
def test_an_mnnvl_workspace_of_the_required_size_holds_that_call_and_no_more(device, strategy):
    kind, parts = fusion.MNNVLAllReduceFusionWorkspace, randn(0, 3, 5, HIDDEN)
    size = kind.get_required_buffer_size_bytes(3, 5, HIDDEN, BF16, strategy)

    def rank(context):
        warm_allocator(context.device)
        mapping = Mapping(6, 3 + context.rank, tp_size=3, pp_size=2)
        options = {"comm_backend": context.comm, "device": context.device}
        x = parts[context.rank].to(context.device)
        with kind(mapping, buffer_size_in_bytes=size, **options) as it:
            assert (it.buffer_size_bytes, it.tp_size, it.rank) == (size, 3, context.rank)
            forced = Strategy.ONESHOT if strategy is Strategy.AUTO else strategy
            assert not it.is_buffer_size_sufficient(3, 6, HIDDEN, BF16, forced)
            total = fusion.trtllm_mnnvl_allreduce(x, it, False, strategy=strategy)
            context.synchronize()
        assert same_bits(total, ordered_sum(parts))

    run_ranks(rank, 3, device=device)


def test_select_strategy_is_what_a_workspace_does():
    def rank(context):
        mapping, options = Mapping(4, context.rank, tp_size=4), {"device": CPU}
        kind = fusion.MNNVLAllReduceFusionWorkspace
        with kind(mapping, 512, HIDDEN, BF16, None, context.comm, **options) as it:
            return [it.strategy_for(tokens, HIDDEN, BF16) for tokens in (1, 136, 137)]

    selected = [Strategy.select_strategy(4, tokens, HIDDEN, BF16) for tokens in (1, 136, 137)]
    assert selected == [Strategy.ONESHOT, Strategy.ONESHOT, Strategy.TWOSHOT]
    assert run_ranks(rank, 4, device="cpu")[0] == selected


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({}, "max_token_num must be"), ({"buffer_size_in_bytes": 0}, "buffer_size_in_bytes must be")],
)
def test_an_mnnvl_workspace_needs_a_size(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fusion.MNNVLAllReduceFusionWorkspace(Mapping(), device=CPU, **options)


@pytest.mark.parametrize(
    ("backend", "kind"), [("trtllm", "TRTLLM"), ("mnnvl", "MNNVL"), ("auto", "TRTLLM")]
)
def test_the_factory_gives_its_backends_class(backend, kind):
    with fusion.create_allreduce_fusion_workspace(backend, 1, 0, 4, 64, BF16, device=CPU) as it:
        assert type(it) is getattr(fusion, f"{kind}AllReduceFusionWorkspace")


def test_mpi_barrier_waits_on_the_mpi_communicator():
    with mock.patch.object(mnnvl, "MPIBackend") as backend:
        fusion.mpi_barrier()
    backend().barrier.assert_called_once_with()
