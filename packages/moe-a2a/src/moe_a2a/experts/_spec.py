"""What all experts of a layer have in common, and whether a pack fits that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mnnvl_memory.formats import BLOCK_FP8_SIZE
from mnnvl_memory.settings import whole_number

from ._activation import Activation
from ._formats import INT4_GROUPS, Int4, Matrices, Shapes, WeightFormat, format_named
from ._pack import MoEWeightPack

_UNNAMED_FORMATS = {torch.bfloat16: "bf16", torch.float8_e4m3fn: "block_fp8"}


class ExpertSpec(NamedTuple):
    """All that a layer knows of its experts, but for their number and their values."""

    hidden: int
    intermediate: int
    format: WeightFormat
    activation: Activation
    #: What the inputs of both GEMMs are quantised to: "block_fp8", or None to stay BF16.
    row_format: str | None = None
    has_w13_bias: bool = False
    has_w2_bias: bool = False
    gate_run: int | None = None

    @classmethod
    def of(
        cls,
        pack: MoEWeightPack,
        hidden: int,
        activation: Activation,
        *,
        row_format: str | None = None,
    ) -> ExpertSpec:
        """As `pack.w2` has it; `check` compares the rest. `row_format` None is the format's own."""
        format = _format_of(pack)
        inner = pack.w2.shape[2] * format.values_per_element
        row_format = row_format or format.row_formats[0]
        if row_format not in format.row_formats:
            raise ValueError(
                f"{format.name} weights take rows in {' or '.join(format.row_formats)}, not in "
                f"{row_format}: leave params.dispatch_format out"
            )
        require_sizes(str(format), format.group, hidden, inner)
        if row_format == "block_fp8":
            require_sizes(f"{format} with FP8 rows", BLOCK_FP8_SIZE, hidden, inner)
        if (gate_run := pack.gate_run) is not None:
            gate_run = whole_number("gate_run", gate_run, 1, inner)
            if inner % gate_run or not activation.is_gated:
                raise ValueError(f"these experts have no gate and up rows in runs of {gate_run}")
        rows = None if row_format == "bf16" else row_format
        biases = pack.w13_bias is not None, pack.w2_bias is not None
        return cls(hidden, inner, format, activation, rows, *biases, gate_run)

    def for_shared(self, pack: MoEWeightPack) -> ExpertSpec:
        """Of a shared expert beside these. Its rows are FP8 if theirs are, and it can take such."""
        own = self.of(pack, self.hidden, self.activation)
        if self.row_format in own.format.row_formats and not own.intermediate % BLOCK_FP8_SIZE:
            return own._replace(row_format=self.row_format)
        return own

    @property
    def projections(self) -> int:
        """How many `w13` holds."""
        return 1 + self.activation.is_gated

    @property
    def scratch_bytes_per_row(self) -> int:
        """Of the inputs and outputs of both GEMMs."""
        inputs, outputs = self.hidden + self.intermediate, self.projections * self.intermediate
        return inputs * (1 if self.row_format else 2) + (outputs + self.hidden) * 2

    def settings(self) -> dict[str, object]:
        """Plain values, for ranks to compare."""
        numbers = self.activation._asdict()
        return {
            **self._asdict(),
            **{"format": str(self.format), "activation": numbers.pop("kind")},
            **{f"activation_{name}": it for name, it in numbers.items()},
        }

    def shapes(self) -> Shapes:
        """Of one expert's tensors, by name."""
        hidden, inner, shapes = self.hidden, self.intermediate, {}
        for name, rows, depth, projections, has_bias in (
            ("w13", self.projections * inner, hidden, self.projections, self.has_w13_bias),
            ("w2", hidden, inner, 1, self.has_w2_bias),
        ):
            for suffix, it in self.format.shapes(rows, depth, projections).items():
                shapes[name + suffix] = it
            if has_bias:
                shapes[f"{name}_bias"] = torch.bfloat16, (rows,)
        return shapes

    def check(self, pack: MoEWeightPack, experts: int) -> dict[str, Tensor]:
        """The tensors of `pack`, detached, if they are so many experts of this kind."""
        if (format := _format_of(pack)) != self.format:
            raise ValueError(f"the weights must be {self.format}, as the layer's are, not {format}")
        if pack.gate_run != self.gate_run:
            raise ValueError(f"gate_run must be {self.gate_run}, as the layer's is")
        given, shapes = pack.tensors(), self.shapes()
        for name in sorted(given.keys() - shapes):
            if name.endswith("_bias"):
                raise ValueError(f"the layer was created without a {name}")
            raise ValueError(f"{format.name} weights take no {name}")
        whose = f"{format} experts with {self.activation.kind}"
        for name, (dtype, matrix) in shapes.items():
            tensor, shape = given.get(name), [experts, *matrix]
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a {dtype} tensor {shape}, not {tensor!r}")
            if (tensor.dtype, list(tensor.shape)) != (dtype, shape):
                hint = ". Other scales need a format" * (not pack.format and "scale" in name)
                raise ValueError(
                    f"{name} must be {dtype} {shape} for {whose}, not {tensor.dtype} "
                    f"{list(tensor.shape)}{hint}"
                )
        return {name: given[name].detach() for name in shapes}

    def matrices(self, tensors: Mapping[str, Tensor]) -> tuple[Matrices, Matrices]:
        """Checked `tensors`, as the first GEMM's and the second's."""

        def of(name: str, run: int) -> Matrices:
            others = (tensors.get(f"{name}_{it}") for it in ("scale", "global_scale", "bias"))
            scale, global_scale, bias = others
            return Matrices(self.format, tensors[name], scale, global_scale, bias, run)

        return of("w13", self.gate_run or self.intermediate), of("w2", self.hidden)


def require_sizes(what: str, unit: int, hidden: int, inner: int) -> None:
    if hidden % unit or inner % unit:
        raise ValueError(
            f"{what} needs hidden and intermediate sizes that divide by {unit}, not {hidden} and "
            f"{inner}"
        )


def _format_of(pack: MoEWeightPack) -> WeightFormat:
    if not isinstance(pack, MoEWeightPack) or not isinstance(w2 := pack.w2, Tensor):
        raise TypeError(f"weights must be an MoEWeightPack of tensors, not {type(pack)}")
    if w2.dim() != 3 or not w2.shape[2]:
        raise ValueError(f"w2 must be [experts, hidden, intermediate], not {list(w2.shape)}")
    if (name := pack.format or _UNNAMED_FORMATS.get(w2.dtype)) is None:
        raise TypeError(
            f"the weights must be bfloat16 or float8_e4m3fn, not {w2.dtype}, unless the pack names "
            'its format: "mxfp4", "int4" or "nvfp4"'
        )
    format = format_named(name)
    if w2.dtype != format.dtype:
        raise TypeError(f"{format.name} weights must be {format.dtype}, not {w2.dtype}")
    scale, depth = pack.w2_scale, w2.shape[2] * format.values_per_element
    if isinstance(format, Int4) and isinstance(scale, Tensor) and scale.dim() == 3:
        for group in INT4_GROUPS:
            if scale.shape[2] * group == depth:
                return Int4(group)
        raise ValueError(
            f"int4 takes a scale for each {' or '.join(map(str, INT4_GROUPS))} values, but "
            f"w2_scale has {scale.shape[2]} for a row of {depth}"
        )
    return format
