"""Random calls of every operation, for `selftest` and the tests."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from mnnvl_memory.formats import ScaleLayout, scale_count
from mnnvl_memory.sizes import ceil_div, round_up

from .._ops.patterns import FINALIZE_PATTERNS, MOE_PATTERNS, PATTERN_NAMES, QUANTIZER_OF_PATTERN
from .._round.abi import DTYPES, Quantizer

T = TypeVar("T")

DUAL_NORM = "all_gather_gated_residual_next_rmsnorm"
NORM_QUANT = "all_gather_rmsnorm_fp4_quantize"
MOE_FINALIZE = "moe_finalize_rmsnorm_allreduce"
OPERATIONS: tuple[int | str, ...] = (*PATTERN_NAMES, DUAL_NORM, NORM_QUANT, MOE_FINALIZE)
TOP_K = 5
#: Every byte of an output starts as this: NaN, in every float format.
POISON = 0xFF
_MOE_REDUCTION = 6
SCALE_BLOCKS = {Quantizer.NVFP4: 16, Quantizer.MXFP8: 32}


@dataclass(frozen=True)
class Case:
    """`operation` is a pattern or a function's name. If `varied`, `seed` also picks the options."""

    operation: int | str
    ranks: int
    tokens: int
    hidden: int
    dtype: torch.dtype = torch.bfloat16
    seed: int = 0
    varied: bool = True

    @property
    def name(self) -> str:
        return self.operation if isinstance(self.operation, str) else PATTERN_NAMES[self.operation]

    @property
    def quantizer(self) -> Quantizer | None:
        if isinstance(self.operation, str):
            return Quantizer.NVFP4 if self.operation == NORM_QUANT else None
        return QUANTIZER_OF_PATTERN.get(self.operation)

    @property
    def layout(self) -> ScaleLayout:
        return ScaleLayout.LINEAR if self.operation == NORM_QUANT else ScaleLayout(self.seed % 3)

    @property
    def has_halves(self) -> bool:
        """Whether `reduce_scatter` and `all_gather` can do it too."""
        return not isinstance(self.operation, str) and self.operation not in MOE_PATTERNS

    @property
    def group_size(self) -> int:
        return math.gcd(self.hidden, 128)

    def arguments(self, rank: int) -> dict[str, Any]:
        """The inputs of `rank`, by keyword, on the CPU."""
        common, own = _Dice(self, -1), _Dice(self, rank)
        if self.operation == MOE_FINALIZE:
            return _moe_finalize_arguments(self, common, own)
        if isinstance(self.operation, str):
            return _all_gather_arguments(self, common, own)
        return _all_reduce_arguments(self, common, own)

    def arguments_on(self, device: torch.device, rank: int) -> dict[str, Any]:
        return {
            name: value.to(device) if isinstance(value, Tensor) else value
            for name, value in self.arguments(rank).items()
        }

    def outputs(
        self, device: torch.device, *, every: bool, layout: int | None = None
    ) -> dict[str, Tensor]:
        """Poisoned outputs to pass in: those of the pattern, or `every` one it can write."""

        def poisoned(dtype: torch.dtype, *shape: int) -> Tensor:
            size = (math.prod(shape) * dtype.itemsize,)
            flat = torch.full(size, POISON, dtype=torch.uint8, device=device)
            return flat.view(dtype).view(shape)

        tokens, hidden, quantizer = self.tokens, self.hidden, self.quantizer
        if self.operation in (DUAL_NORM, NORM_QUANT):
            return {}
        if self.operation in (0, MOE_FINALIZE):
            return {"output": poisoned(self.dtype, tokens, hidden)}
        names = ["residual_out"] + ["output"] * every
        if every or quantizer is None or "Out" in self.name:
            names.append("norm_out")
        outputs = {name: poisoned(self.dtype, tokens, hidden) for name in names}
        if quantizer == Quantizer.NVFP4:
            outputs["quant_out"] = poisoned(torch.uint8, tokens, hidden // 2)
        elif quantizer is not None:
            outputs["quant_out"] = poisoned(torch.float8_e4m3fn, tokens, hidden)
        if quantizer == Quantizer.ROW_FP8:
            outputs["scale_out"] = poisoned(torch.float32, tokens, 1)
        elif quantizer == Quantizer.GROUP_FP8:
            words = ceil_div(hidden // self.group_size, 4)
            outputs["scale_out"] = poisoned(torch.int32, words, round_up(tokens, 4)).T[:tokens]
        elif quantizer in SCALE_BLOCKS:
            layout = self.layout if layout is None else layout
            count = scale_count(tokens, hidden // SCALE_BLOCKS[quantizer], layout)
            outputs["scale_out"] = poisoned(torch.uint8, count)
        return outputs


def every_operation(ranks: int, hidden_sizes: Sequence[int], tokens: Sequence[int]) -> list[Case]:
    """Each operation at each hidden size, taking dtypes and token counts in turn."""
    cases: list[Case] = []
    for (i, operation), (j, hidden) in itertools.product(
        enumerate(OPERATIONS), enumerate(hidden_sizes)
    ):
        dtype = torch.bfloat16 if isinstance(operation, str) else DTYPES[(i + j) % len(DTYPES)]
        if operation in (DUAL_NORM, NORM_QUANT):
            hidden = round_up(hidden, math.lcm(16, 8 * ranks))
        count = tokens[(i + j + ranks) % len(tokens)]
        cases.append(Case(operation, ranks, count, hidden, dtype, seed=len(cases) + ranks))
    return cases


class _Dice:
    """The random choices of one rank in a case, or with rank -1 those that all ranks share."""

    def __init__(self, case: Case, rank: int) -> None:
        seed = case.seed * 1000 + rank + 1
        self._dtype = case.dtype
        self._generator = torch.Generator().manual_seed(seed)
        self._random = random.Random(seed) if case.varied else None

    def choice(self, options: Sequence[T]) -> T:
        return self._random.choice(options) if self._random else options[0]

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(dtype or self._dtype)

    def gain(self, hidden: int, dtype: torch.dtype | None = None) -> Tensor:
        return 1 + self.normal(hidden, dtype=dtype) / 4

    def routes(self, tokens: int, rows: int) -> Tensor:
        """Some indices are -1 and some one past the last row."""
        return torch.randint(-1, rows + 1, (tokens, TOP_K), generator=self._generator).int()


def _all_reduce_arguments(case: Case, common: _Dice, own: _Dice) -> dict[str, Any]:
    shape = tokens, hidden = case.tokens, case.hidden
    either_dtype = (case.dtype, torch.float32)
    arguments: dict[str, Any] = {
        "input": own.normal(*shape),
        "launch_with_pdl": own.choice((True, False)),
        "trigger_completion_at_end": own.choice((True, False)),
    }
    if case.operation == 0:
        return arguments
    arguments.update(
        residual_in=common.normal(*shape),
        rms_gamma=common.gain(hidden, common.choice(either_dtype)),
        rms_eps=common.choice((1e-6, 0.5)),
        weight_bias=common.choice((0.0, 1.0)),
        layout_code=int(case.layout),
    )
    if case.quantizer in (Quantizer.STATIC_FP8, Quantizer.NVFP4):
        scale = 0.007 if case.quantizer == Quantizer.STATIC_FP8 else 700.0  # Some values saturate.
        arguments["scale_factor"] = common.choice((scale, torch.tensor([scale])))
    if case.quantizer == Quantizer.GROUP_FP8:
        arguments["block_quant_group_size"] = case.group_size
    if case.operation == _MOE_REDUCTION:
        experts = own.choice((TOP_K, 1))
        arguments.update(
            moe_reduction_device_num_experts=experts,
            moe_reduction_scale_input=own.normal(experts, tokens, dtype=torch.float32),
            moe_reduction_active_experts_token_input=own.normal(experts, *shape),
            moe_reduction_token_input=own.normal(*shape),
        )
    if case.operation in FINALIZE_PATTERNS:
        weights = own.normal(tokens, TOP_K, dtype=own.choice(either_dtype))
        arguments.update(
            input=own.normal(tokens + 3, hidden),
            expanded_idx_to_permuted_idx=own.routes(tokens, tokens + 3),
            expert_scale_factor=own.choice((weights, weights, None)),
            shared_expert_output=own.choice((arguments["input"], None)),
            routed_scaling_factor=own.choice((1.0, 2.5)),
        )
    return arguments


def _all_gather_arguments(case: Case, common: _Dice, own: _Dice) -> dict[str, Any]:
    hidden, shard = case.hidden, own.normal(case.tokens, case.hidden // case.ranks) * 2
    if case.operation == NORM_QUANT:
        return {
            "shard": shard,
            "weight": common.gain(hidden),
            "global_scale": torch.tensor([300.0]),
            "eps": common.choice((1e-6, 0.5)),
            "gain_center": common.choice((0.0, 1.0)),
        }
    return {
        "branch_shard": shard,
        "residual": common.normal(case.tokens, hidden, dtype=torch.float32),
        "alpha": common.gain(hidden, torch.float32),
        "beta": common.gain(hidden, torch.float32),
        "next_weight": common.gain(hidden),
        "post_weight": common.choice((common.gain(hidden), None)),
        "post_eps": 0.5,
        "next_eps": 0.125,
        "post_gain_center": common.choice((0.0, 0.5)),
        "next_gain_center": common.choice((0.0, 1.0)),
    }


def _moe_finalize_arguments(case: Case, common: _Dice, own: _Dice) -> dict[str, Any]:
    tokens, weight_dtype = case.tokens, own.choice((torch.bfloat16, torch.float32))
    return {
        "routed_rows": own.normal(tokens + 3, case.hidden + own.choice((0, 24))) * 2,
        "route_weights": own.normal(tokens, TOP_K, dtype=weight_dtype),
        "permuted_idx": own.routes(tokens, tokens + 3),
        "norm_weight": common.gain(case.hidden),
        "eps": common.choice((1e-6, 0.5)),
        "gain_center": common.choice((0.0, 1.0)),
        "weight_before_norm": own.choice((False, True)),
    }
