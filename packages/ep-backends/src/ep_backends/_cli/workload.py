"""Seeded tokens, the formats they travel in, and rounds whose answer is known."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .. import MoEEpCommParams, MoEEpCommunication
from .._params import ROW_FORMAT_OF


class Format(enum.StrEnum):
    BF16 = "bf16"
    FP16 = "fp16"
    FP8 = "fp8"
    BLOCK_FP8 = "block-fp8"
    MXFP8 = "mxfp8"
    NVFP4 = "nvfp4"
    MXFP4 = "mxfp4"


QUANT_FORMATS = {
    Format(row.name.replace("_", "-")): member
    for member, row in ROW_FORMAT_OF.items()
    if row.name.replace("_", "-") in tuple(Format)
}


class Tokens:
    """A rank's random tokens, as they are dispatched.

    Every token picks the first `hot` experts, and its others uniformly.
    `side` holds each token's scales as bytes, then `extra_bytes` random ones.
    """

    def __init__(
        self,
        params: MoEEpCommParams,
        count: int,
        seed: int,
        device: torch.device,
        row_format: Format = Format.BF16,
        extra_bytes: int = 0,
        hot: int = 0,
    ) -> None:
        generator = torch.Generator().manual_seed(seed)
        values = torch.randn(count, params.hidden_size, generator=generator).to(device)
        scores = torch.rand(count, params.num_experts, generator=generator)
        scores[:, :hot] += 1
        self.ids = scores.topk(params.top_k).indices.int().to(device)
        # Sixty-fourths, whose sums are exact in any order.
        self.weights = (torch.randint(1, 64, self.ids.shape, generator=generator) / 64).to(device)
        self._format = ROW_FORMAT_OF[QUANT_FORMATS[row_format]]
        self.rows, scales = self._format.quantize(values)
        self.scale_bytes = scales.shape[1] * scales.itemsize
        scale_bytes = scales.flatten().view(torch.uint8).view(count, self.scale_bytes)
        side = torch.randint(256, (count, extra_bytes), generator=generator).byte().to(device)
        side = torch.cat([scale_bytes, side], dim=1)
        self.side = side if side.shape[1] else None

    @property
    def bytes_per_token(self) -> int:
        payloads = (self.rows, self.ids, self.weights, self.side)
        return sum(it.shape[1] * it.itemsize for it in payloads if it is not None)

    def decode(self, rows: Tensor, side: Tensor | None) -> Tensor:
        """The values of rows in this format, be they these or received ones."""
        scales = (rows if side is None else side)[:, : self.scale_bytes]
        return self._format.dequantize(rows, scales.clone(memory_format=torch.contiguous_format))


def no_pause() -> None:
    """For ranks that may run a round's steps back to back."""


class KnownRound:
    """A round in which experts scale their rows, so that each rank can work out its answer.

    The factor depends on the ids, weights and extra bytes that arrive, and the arithmetic is the
    same on both sides, so the answer is known to the bit. Two tiers round the sum of each of the
    `domains`.
    """

    def __init__(
        self,
        backend: MoEEpCommunication,
        tokens: Tokens,
        most_tokens: int,
        domains: Sequence[Sequence[int]] = (),
    ) -> None:
        self.backend = backend
        self.tokens = tokens
        self.most_tokens = most_tokens
        shape = (len(tokens.ids), backend.params.hidden_size)
        sent = tokens.rows, tokens.ids, tokens.weights, tokens.side

        def rounded_sum(parts: Iterable[Tensor]) -> Tensor:
            total = torch.zeros(shape, device=backend.device)
            for part in parts if len(total) else ():
                total += part
            return total.to(backend.params.token_dtype)

        groups = domains if backend.backend_name == "two_tier" else [range(backend.ep_size)]
        self._expected = rounded_sum(
            rounded_sum(self._experts(rank, *sent, 0.0) for rank in ranks) for ranks in groups
        )
        self._output = torch.full_like(self._expected, torch.nan)

    def run(self, pause: Callable[[], None] = no_pause) -> None:
        """Ranks that are threads on one GPU must synchronise in `pause`."""
        backend, sent = self.backend, self.tokens
        pause()
        got = backend.dispatch(
            sent.rows,
            sent.ids,
            sent.weights,
            hidden_states_scale=sent.side,
            runtime_max_tokens_per_rank=self.most_tokens,
        )
        pause()
        assert got.topk_weights is not None
        unused = torch.nan if backend.combine_reads_only_local_expert_rows else 0.0
        arrived = (got.hidden_states, got.topk_ids, got.topk_weights, got.hidden_states_scale)
        partials = self._experts(backend.ep_rank, *arrived, unused)
        pause()
        backend.combine(partials, output=self._output)
        pause()

    def verify(self) -> None:
        """Raise unless the latest run gave the answer, then forget what it gave."""
        wrong = int((self._output != self._expected).sum())
        self.backend.check()
        if wrong:
            raise RuntimeError(f"{wrong} of {self._output.numel()} values are wrong")
        self._output.fill_(torch.nan)

    def _experts(
        self,
        rank: int,
        rows: Tensor,
        ids: Tensor,
        weights: Tensor,
        side: Tensor | None,
        unused: float,
    ) -> Tensor:
        """What `rank` makes of each row; `unused` for a row that picks none of its experts."""
        experts = self.backend.placement.experts_of(rank)
        is_local = (ids >= experts.start) & (ids < experts.stop)
        factor = torch.where(is_local, weights * (ids % 7 + 1), 0.0).sum(dim=1, keepdim=True)
        if side is not None:
            factor += side[:, self.tokens.scale_bytes :].sum(dim=1, keepdim=True) % 61 / 64
        scaled = self.tokens.decode(rows, side).float() * factor
        is_used = is_local.any(dim=1, keepdim=True)
        return torch.where(is_used, scaled, unused).to(self.backend.params.token_dtype)
