"""What a call accepts, refuses and returns. One host rank is enough: the checks are shared."""

import pytest
import torch
from allreduce_support import BF16, randn, same_bits

import allreduce_fusion as fusion
from allreduce_fusion import allreduce_fusion, create_allreduce_fusion_workspace
from allreduce_fusion._cli.cases import DUAL_NORM, MOE_FINALIZE, NORM_QUANT, POISON, TOP_K, Case
from allreduce_fusion._cli.reference import verify
from mnnvl_memory import formats

CPU = torch.device("cpu")
TOKENS, HIDDEN = 3, 640


def create(backend="auto", **options):
    return create_allreduce_fusion_workspace(backend, 1, 0, 4, HIDDEN, BF16, device=CPU, **options)


@pytest.fixture(scope="module")
def workspace():
    with create() as it:
        yield it


def call_of(operation):
    case = Case(operation, 1, TOKENS, HIDDEN, varied=False)
    return case.arguments(0), case.outputs(CPU, every=False)


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


ROWS = zeros(TOKENS, HIDDEN)
REFUSED = [
    (0, {"pattern": 15}, "must be one of AllReduceFusionPattern"),
    (0, {"input": zeros(HIDDEN)}, "two dimensions"),
    (0, {"input": zeros(TOKENS, 12)}, "multiple of 16 bytes"),
    (0, {"input": ROWS.double()}, "float16, bfloat16 or float32"),
    (0, {"input": zeros(TOKENS, 2 * HIDDEN)[:, :HIDDEN]}, "input must be contiguous"),
    (0, {"input": zeros(1 + ROWS.numel())[1:].view_as(ROWS)}, "multiple of 16 bytes"),
    (0, {"input": ROWS.to("meta")}, "is on meta"),
    (0, {"input": zeros(9, HIDDEN)}, "too small"),
    (0, {"output": zeros(HIDDEN, TOKENS)}, "output must have shape"),
    (0, {"output": ROWS.half()}, "output must be torch.bfloat16"),
    (1, {"residual_in": None}, "needs residual_in"),
    (1, {"rms_gamma": None}, "needs rms_gamma"),
    (1, {"rms_gamma": zeros(HIDDEN).half()}, "rms_gamma must be"),
    (1, {"rms_gamma": zeros(8)}, "rms_gamma must have shape"),
    (1, {"rms_eps": -1}, "rms_eps must be finite and at least 0"),
    (1, {"norm_out": ROWS, "residual_out": ROWS}, "norm_out must not overlap residual_out"),
    (1, {"rms_gamma": ROWS[1], "norm_out": ROWS}, "norm_out must not overlap rms_gamma"),
    (1, {"routed_scaling_factor": 2.0}, "takes no routed_scaling_factor"),
    (2, {"scale_factor": 0.0}, "must be positive"),
    (2, {"scale_factor": torch.ones(2)}, "one value"),
    (2, {"input": ROWS, "quant_out": ROWS.view(torch.uint8).flatten()[:1920]}, "overlap input"),
    (
        2,
        {"quant_out": zeros(TOKENS, HIDDEN, dtype=torch.float8_e5m2)},
        "must be torch.float8_e4m3fn",
    ),
    (2, {"quant_out": zeros(TOKENS, HIDDEN // 2 - 8)}, "quant_out must hold 1920 bytes"),
    (2, {"quant_out": zeros(TOKENS, 2 * HIDDEN, dtype=torch.uint8)}, "quant_out must have shape"),
    (3, {"scale_out": zeros(5120, dtype=torch.float8_e8m0fnu)}, "must be torch.float8_e4m3fn"),
    (3, {"scale_out": None}, "needs scale_out"),
    (3, {"scale_out": zeros(TOKENS, 40, dtype=torch.uint8)}, "must hold 5120 bytes"),
    (3, {"layout_code": 3}, "layout_code must be"),
    (6, {"moe_reduction_device_num_experts": None}, "needs moe_reduction_device_num_experts"),
    (6, {"moe_reduction_scale_input": torch.ones(TOKENS, TOP_K)}, r"shape \(5, 3\)"),
    (6, {"moe_reduction_active_experts_token_input": zeros(3, TOP_K, HIDDEN)}, "expert-major"),
    (6, {"input": ROWS.to("meta")}, "input is on meta"),
    (7, {"expanded_idx_to_permuted_idx": None}, "needs expanded_idx_to_permuted_idx"),
    (7, {"expanded_idx_to_permuted_idx": zeros(TOKENS, TOP_K).long()}, "torch.int32"),
    (7, {"input": ROWS, "norm_out": ROWS}, "must not overlap input"),
    (7, {"moe_finalize_backend": "other"}, "moe_finalize_backend"),
    (8, {"block_quant_group_size": None}, "needs block_quant_group_size"),
    (8, {"block_quant_group_size": 256}, "divides 640"),
    (8, {"scale_out": zeros(TOKENS, 2).int()}, r"strides \(1, 4\)"),
    (10, {"scale_out": zeros(TOKENS, 1)}, "torch.float32"),
]


@pytest.mark.parametrize(("pattern", "changes", "complaint"), REFUSED)
def test_a_bad_call_is_refused_before_any_write(workspace, pattern, changes, complaint):
    arguments, outputs = call_of(pattern)
    # What a good call leaves behind must not let a bad one pass.
    allreduce_fusion(workspace=workspace, pattern=pattern, **arguments, **call_of(pattern)[1])
    with pytest.raises(ValueError, match=complaint):
        allreduce_fusion(
            **{"workspace": workspace, "pattern": pattern, **arguments, **outputs, **changes}
        )
    for output in outputs.values():
        assert (
            output.clone(memory_format=torch.contiguous_format).view(torch.uint8) == POISON
        ).all()


def test_block_formats_refuse_part_of_a_block(workspace):
    case = Case(13, 1, 2, 48)
    with pytest.raises(ValueError, match="MXFP8 needs a hidden size divisible by 32"):
        allreduce_fusion(
            workspace=workspace, pattern=13, **case.arguments(0), **case.outputs(CPU, every=False)
        )


def test_a_null_or_foreign_workspace_is_refused():
    with fusion.MoEFinalizeAllReduceWorkspace(1, 0, 4, 64, 2, device=CPU) as other:
        for workspace in (None, object(), other):
            with pytest.raises(
                TypeError, match=r"must be an allreduce_fusion\.AllReduceFusionWork"
            ):
                allreduce_fusion(ROWS, workspace, 0)


@pytest.mark.parametrize(
    ("pattern", "name"), [(0, "output"), (1, "norm_out"), (2, "quant_out"), (5, "quant_out")]
)
def test_the_last_output_is_returned_and_allocated_if_missing(workspace, pattern, name):
    arguments, outputs = call_of(pattern)
    given = allreduce_fusion(workspace=workspace, pattern=pattern, **arguments, **outputs)
    assert given is outputs.pop(name)
    made = allreduce_fusion(workspace=workspace, pattern=pattern, **arguments, **outputs)
    assert made.dtype == given.dtype
    assert torch.equal(made.view(torch.uint8), given.view(torch.uint8))


@pytest.mark.parametrize(("pattern", "name"), [(4, "norm_out"), (14, "quant_out")])
def test_the_trtllm_backend_returns_what_flashinfers_does(pattern, name):
    arguments, outputs = call_of(pattern)
    with create("trtllm") as it:
        assert (
            allreduce_fusion(workspace=it, pattern=pattern, **arguments, **outputs) is outputs[name]
        )


def test_an_moe_pattern_with_a_quant_out_gives_nvfp4(workspace):
    arguments, outputs = call_of(7)
    values, scales = (zeros(TOKENS, HIDDEN // it, dtype=torch.uint8) for it in (2, 16))
    arguments.update(quant_out=values, scale_out=scales, layout_code=2, scale_factor=3.0)
    normed = allreduce_fusion(workspace=workspace, pattern=7, **arguments, **outputs)
    expected = formats.quantize_nvfp4(normed, 3.0)
    assert torch.equal(values, expected[0])
    assert torch.equal(scales, expected[1].view(torch.uint8))


def test_parameters_and_fp32_acc_change_nothing(workspace):
    x, gamma = randn(0, 2, 64), randn(1, 64)
    plain = allreduce_fusion(x, workspace, 1, residual_in=x, rms_gamma=gamma)
    gamma = torch.nn.Parameter(gamma)
    other = allreduce_fusion(x, workspace, 1, residual_in=x, rms_gamma=gamma, fp32_acc=True)
    assert same_bits(plain, other)


def test_the_mnnvl_function_returns_norm_and_residual(workspace):
    x = randn(0, 2, 64) / 16
    normed, added = fusion.trtllm_mnnvl_fused_allreduce_add_rmsnorm(x, x, torch.ones(64), workspace)
    assert same_bits(added, x + x)
    expected = torch.rms_norm(added.float(), [64], eps=torch.finfo(BF16).eps)
    torch.testing.assert_close(normed, expected.to(BF16))


def test_padding_of_packed_scales_is_zeroed_within_the_tensor(device):
    case = Case(8, 1, 5, 640, varied=False)
    outputs = case.outputs(torch.device(device), every=True)
    arguments = {k: v.to(device) if torch.is_tensor(v) else v for k, v in case.arguments(0).items()}
    with create_allreduce_fusion_workspace("auto", 1, 0, 5, 640, BF16, device=device) as it:
        allreduce_fusion(workspace=it, pattern=8, **arguments, **outputs)
    verify(case, {name: tensor.cpu() for name, tensor in outputs.items()})
    words = outputs["scale_out"].as_strided((2, 8), (8, 1))
    assert words[:, 5:].tolist() == [[0] * 3, [-1] * 3]


OTHER_WORKSPACES = {
    DUAL_NORM: lambda: fusion.AllGatherDualNormWorkspace(1, 0, 4, HIDDEN, device=CPU),
    NORM_QUANT: lambda: fusion.AllGatherNormQuantWorkspace(1, 0, 4, HIDDEN, device=CPU),
    MOE_FINALIZE: lambda: fusion.MoEFinalizeAllReduceWorkspace(1, 0, 4, HIDDEN, TOP_K, device=CPU),
}


@pytest.mark.parametrize(
    ("operation", "changes"),
    [
        (DUAL_NORM, {"branch_shard": zeros(5, HIDDEN)}),
        (DUAL_NORM, {"residual": ROWS}),
        (DUAL_NORM, {"post_weight": zeros(8)}),
        (NORM_QUANT, {"shard": None}),
        (NORM_QUANT, {"global_scale": torch.ones(2)}),
        (MOE_FINALIZE, {"routed_rows": zeros(4, HIDDEN - 8)}),
        (MOE_FINALIZE, {"permuted_idx": zeros(TOKENS, TOP_K).long()}),
        (MOE_FINALIZE, {"output": zeros(TOKENS + 1, HIDDEN)}),
    ],
)
def test_an_operation_raises_where_supports_says_no(workspace, operation, changes):
    arguments, outputs = call_of(operation)
    arguments.update(outputs)
    tensors = {name: it for name, it in arguments.items() if torch.is_tensor(it)}
    supports = getattr(fusion, f"supports_{operation}")
    with OTHER_WORKSPACES[operation]() as it:
        assert supports(it, **tensors)
        assert not supports(workspace, **tensors)
        assert not supports(it, **{**tensors, **changes})
        with pytest.raises(ValueError, match=f"{next(iter(changes))}|routed rows"):
            getattr(fusion, operation)(workspace=it, **{**arguments, **changes})


@pytest.mark.parametrize(
    ("operation", "good", "bad"),
    [
        (DUAL_NORM, {"post_eps": 1e-6, "next_eps": 1e-6}, {"next_eps": -1}),
        (NORM_QUANT, {"eps": 1e-6}, {"gain_center": torch.nan}),
        (MOE_FINALIZE, {"row_stride": 648, "weight_dtype": BF16, "eps": 0}, {"row_stride": 644}),
    ],
)
def test_compile_checks_its_constants(operation, good, bad):
    with OTHER_WORKSPACES[operation]() as it:
        it.compile(**good)
        with pytest.raises(ValueError, match="must be"):
            it.compile(**{**good, **bad})
