"""One rank's experts, with no exchange: their values, and what their bits do not depend on."""

import contextlib

import pytest
import torch
from torch.nn import functional

from mnnvl_memory import formats
from moe_a2a.experts import (
    Activation,
    Experts,
    ExpertSpec,
    MoEWeightPack,
    dequantize_experts,
    quantize_experts,
)
from moe_a2a.experts._formats import Bf16, Matrices
from moe_a2a.experts._host_gemm import multiply_on_host

BF16 = torch.bfloat16
ACTIVATIONS = {
    Activation(): lambda gate, up: functional.silu(gate) * up,
    Activation("geglu"): lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    Activation.of("situ", None, 4, 25): (
        lambda gate, up: 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()
    ),
    Activation("relu2"): lambda _, up: up.relu().square(),
}


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(BF16)


def random_pack(format, experts, hidden, inner, projections=2):
    w13, w2 = normal(experts, projections * inner, hidden), normal(experts, hidden, inner, seed=1)
    return quantize_experts(MoEWeightPack(w13 / hidden**0.5, w2 / inner**0.5), format)


def experts_for(pack, activation=None):
    """A function from BF16 rows, and the ends of their groups, to the experts' rows."""
    spec = ExpertSpec.of(pack, pack.w2.shape[1], activation or Activation())
    experts = Experts(spec, spec.check(pack, len(pack.w2)), 1024)
    experts.load_kernels()

    def compute(x, *ends):
        x = x.to(experts.device)
        rows, scales = formats.quantize_block_fp8(x) if spec.row_format else (x, None)
        return experts(rows, scales, x.new_tensor(ends, dtype=torch.int32)).cpu()

    return compute


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def threads(count):
    return setting(torch.get_num_threads, torch.set_num_threads, count)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda it: it.kind)
def test_an_activation_is_right_over_a_wide_range(device, activation):
    # Identity weights hand each gate and up value to the activation, and its result to us.
    steps = torch.logspace(-4, 3, 32).to(BF16)
    gate, up = torch.cartesian_prod(*[torch.cat([-steps, steps])] * 2).view(-1, 64, 2).unbind(2)
    identity = torch.eye(128, dtype=BF16)[None]
    w13 = identity if activation.is_gated else identity[:, 64:]
    compute = experts_for(MoEWeightPack(w13, identity[..., :64].clone()).to(device), activation)
    found = compute(torch.cat([gate, up], 1), len(gate))[:, :64].double()
    wanted = ACTIVATIONS[activation](gate.double(), up.double())
    assert ((found - wanted).abs() <= 0.005 * wanted.abs() + 1e-9).all()


@pytest.mark.parametrize("format", ["bf16", "tensor_fp8", "mxfp4"])
def test_each_group_gets_its_own_expert(device, format):
    pack, x, ends = random_pack(format, 3, 160, 96), normal(80, 160), (3, 3, 73)
    found = experts_for(pack.to(device))(x, *ends)
    w13, w2, _, _ = dequantize_experts(pack, torch.float64)
    for expert, rows in (0, slice(0, 3)), (2, slice(3, 73)):
        gate, up = (x[rows].double() @ w13[expert].T).chunk(2, dim=1)
        wanted = (functional.silu(gate) * up) @ w2[expert].T
        assert ((found[rows] - wanted).norm(dim=1) < 0.01 * wanted.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("format", "hidden", "inner"), [("bf16", 2048, 768), ("block_fp8", 512, 256), ("bf16", 75, 37)]
)
def test_a_row_has_the_same_bits_alone_and_in_any_batch(device, format, hidden, inner):
    compute, x = experts_for(random_pack(format, 1, hidden, inner).to(device)), normal(67, hidden)
    with threads(1):
        whole = compute(x, 67)
        assert torch.equal(torch.cat([compute(row, 1) for row in x[:16].split(1)]), whole[:16])
    with threads(3):
        assert torch.equal(compute(x[5:22], 17), whole[5:22])


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda it: it.kind)
def test_on_the_host_an_activation_has_the_same_bits_in_a_vector_and_in_a_tail(activation):
    gate, up = normal(2, 512)
    singly = [activation.on_host(*pair) for pair in zip(gate.split(1), up.split(1), strict=True)]
    assert torch.equal(torch.cat(singly), activation.on_host(gate, up))


def test_on_the_host_a_sum_that_cancels_is_taken_in_order():
    rows = normal(33, 256)
    rows[:, 100], rows[:, 203] = 2.0**60, -(2.0**60)
    matrices = Matrices(Bf16(), torch.ones(1, 8, 256, dtype=BF16), None, None, None, 8)
    wanted = rows[:, 204:].double().sum(dim=1).to(BF16)  # All before was lost beside 2^60.
    for count in 1, 33:
        found = multiply_on_host(matrices, rows[:count], None, torch.tensor([count]))
        assert torch.equal(found[:, 5], wanted[:count])


@pytest.mark.parametrize("format", ["bf16", "block_fp8", "nvfp4"])
def test_the_callers_modes_do_not_reach_the_arithmetic(device, format):
    pack, x = random_pack(format, 1, 128, 128).to(device), normal(40, 128) * 4096
    wanted = experts_for(pack)(x, 40)
    assert wanted.isfinite().all()
    assert wanted.abs().max() > torch.finfo(torch.float16).max
    for mode in (
        torch.autocast(torch.device(device).type, torch.float16),
        setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
        setting(torch.get_default_dtype, torch.set_default_dtype, torch.float16),
        torch.device("meta"),
    ):
        with mode:
            found = experts_for(pack)(x, 40)
        assert torch.equal(found, wanted)
