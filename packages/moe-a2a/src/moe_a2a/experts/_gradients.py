"""The backward pass of one rank's BF16 experts, over rows that are grouped by expert.

It computes the first GEMM and the activation again. No step adds in an order that varies, so the
gradients are the same in every run.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from mnnvl_memory.devices import available_sms
from mnnvl_memory.kernels import LoadedKernels
from mnnvl_memory.modes import own_arithmetic
from mnnvl_memory.sizes import ceil_div

from ._formats import Bf16
from ._gemm import suits_torch
from ._kernels import BLOCKS_PER_SM, EXPERTS, THREADS, VECTOR_VALUES, GradientArgs
from ._spec import ExpertSpec

_ROWS_PER_BLOCK = THREADS // 32


def why_no_gradient(spec: ExpertSpec) -> str:
    """Empty if `ExpertGradients` takes such experts."""
    return "" if isinstance(spec.format, Bf16) else f"{spec.format} weights have no gradient"


@functools.cache
def _kernels_on(device: torch.device) -> LoadedKernels:
    return LoadedKernels(EXPERTS, device)


class _Groups:
    """Products of rows that lie in groups of `counts`, one group for each expert."""

    def __init__(self, counts: Sequence[int], device: torch.device, by_torch: bool) -> None:
        ends = list(itertools.accumulate(counts))
        self.parts = [slice(end - count, end) for count, end in zip(counts, ends, strict=True)]
        self.used = ends[-1]
        self._offsets = torch.tensor(ends, dtype=torch.int32, device=device) if by_torch else None

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each group times its matrix. Rows after the last group are neither read nor written."""
        if self._offsets is not None:
            return functional.grouped_mm(rows, matrices, offs=self._offsets)
        products = rows.new_empty(len(rows), matrices.shape[2])
        for part, matrix in zip(self.parts, matrices, strict=True):
            if part.start < part.stop:
                products[part] = rows[part].float() @ matrix.float()
        return products

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """For each group, the transpose of its `left` rows times its `right` rows."""
        if self._offsets is None:
            products = left.new_empty(len(self.parts), left.shape[1], right.shape[1])
            for part, product in zip(self.parts, products, strict=True):
                product.copy_(left[part].float().T @ right[part].float())
            return products
        products = functional.grouped_mm(left.T, right, offs=self._offsets)
        for group, part in enumerate(self.parts):
            if part.start == part.stop:  # Torch does not promise to write those.
                products[group].zero_()
        return products

    def sums(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Of each group, with each row times its weight."""
        sums = (
            (rows[it] if weights is None else rows[it] * weights[it, None]).sum(
                0, dtype=torch.float32
            )
            for it in self.parts
        )
        return torch.stack(list(sums)).to(rows.dtype)


class ExpertGradients:
    """Sums the gradients of the `wanted` among `tensors`, over the calls of `add`."""

    def __init__(
        self, spec: ExpertSpec, tensors: Mapping[str, Tensor], wanted: Collection[str]
    ) -> None:
        self._spec, self._tensors, self._wanted = spec, tensors, wanted
        self._sums: dict[str, Tensor] = {}

    def add(
        self, rows: Tensor, gradients: Tensor, weights: Tensor, counts: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the `rows` and of their FP32 `weights`. All three are contiguous.

        `gradients` are those of the experts' weighted outputs. Expert e has `counts[e]` rows, and
        the results are uninitialised after the last of those.
        """
        products = weights.new_empty(len(rows))
        if not any(counts):
            return rows.new_empty(rows.shape), products
        w13, w2 = self._tensors["w13"], self._tensors["w2"]
        is_aligned = not (rows.data_ptr() % 16 or gradients.data_ptr() % 16)
        groups = _Groups(counts, rows.device, is_aligned and suits_torch(w13) and suits_torch(w2))
        used = slice(groups.used)
        with own_arithmetic(rows.device):
            gate_and_up = groups.times(rows, w13.mT)  # As long as `rows`, for the last GEMM.
            inner = groups.times(gradients[used], w2)
            if (bias := self._tensors.get("w13_bias")) is not None:
                for part, of_expert in zip(groups.parts, bias, strict=True):
                    gate_and_up[part] += of_expert
            differentiate = self._differentiate if rows.is_cuda else self._differentiate_on_host
            differentiate(gate_and_up[used], inner, weights[used], products[used])
            if (bias := self._tensors.get("w2_bias")) is not None:
                for part, of_expert in zip(groups.parts, bias, strict=True):
                    products[part] += (gradients[part] * of_expert.float()).sum(1)
            gradient_of = {
                "w13": lambda: groups.outer(gate_and_up[used], rows[used]),
                "w2": lambda: groups.outer(gradients[used], inner),
                "w13_bias": lambda: groups.sums(gate_and_up),
                "w2_bias": lambda: groups.sums(gradients, weights),
            }
            for name in self._wanted:
                found = gradient_of[name]()
                self._sums[name] = self._sums[name].add_(found) if name in self._sums else found
            return groups.times(gate_and_up, w13), products

    def result(self) -> dict[str, Tensor]:
        """The sums so far, by name."""
        for name in set(self._wanted) - self._sums.keys():
            self._sums[name] = self._tensors[name].new_zeros(self._tensors[name].shape)
        return self._sums

    def _differentiate(
        self, gate_and_up: Tensor, inner: Tensor, weights: Tensor, products: Tensor
    ) -> None:
        """In place: see `csrc/gradients.cu`."""
        spec, device = self._spec, inner.device
        run = spec.gate_run or spec.intermediate
        addresses = (it.data_ptr() for it in (gate_and_up, inner, weights, products))
        args = GradientArgs(*addresses, *inner.shape, run, spec.activation.mirror())
        kernel = f"{spec.activation.kind}_gradient" + "_singly" * bool(run % VECTOR_VALUES)
        blocks = min(ceil_div(len(inner), _ROWS_PER_BLOCK), BLOCKS_PER_SM * available_sms(device))
        _kernels_on(device).launch(kernel, args, blocks, THREADS)

    def _differentiate_on_host(
        self, gate_and_up: Tensor, inner: Tensor, weights: Tensor, products: Tensor
    ) -> None:
        spec = self._spec
        runs = gate_and_up.view(
            len(inner), -1, spec.projections, spec.gate_run or spec.intermediate
        )
        gates, ups = runs[:, :, 0], runs[:, :, -1]
        (first, first_slope), (second, second_slope) = spec.activation.slopes_on_host(gates, ups)
        gradient, weights = inner.float().view(ups.shape), weights[:, None, None]
        output = first * second
        products.copy_((gradient * output).sum((1, 2)))
        gates.copy_(weights * gradient * first_slope * second)  # Without a gate, these are `ups`.
        ups.copy_(weights * gradient * first * second_slope)
        inner.copy_((weights * output).flatten(1))
