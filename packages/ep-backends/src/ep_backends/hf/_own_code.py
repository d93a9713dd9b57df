"""Experts that no `MoELayer` suits run the model's own code, between a dispatch and a combine."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mnnvl_memory import CommBackend

from .._contract import MoEEpCommunication
from ._quantized import dequantized, encodings_of, with_parameters

#: The forward of transformers' experts, on local ids.
ExpertsForward = Callable[[Tensor, Tensor, Tensor], Tensor]


class OwnCodeLayer:
    """It is called as an `MoELayer` is. `forward` defaults to that of the class of `experts`."""

    def __init__(
        self, exchange: MoEEpCommunication, experts: Any, forward: ExpertsForward | None
    ) -> None:
        self.exchange, self._experts, self._forward = exchange, experts, forward
        self.rows_computed = 0

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, *, runtime_max_tokens_per_rank: int
    ) -> Tensor:
        grouped = self.exchange.dispatch_grouped(
            x, ids, weights, runtime_max_tokens_per_rank=runtime_max_tokens_per_rank
        )
        counts = grouped.expert_counts.tolist()
        self.exchange.check()  # The line above has waited for the dispatch.
        rows, output = grouped.hidden_states[: sum(counts)], torch.empty_like(grouped.hidden_states)
        if torch.is_grad_enabled():  # A rank that has no rows joins the backward pass too.
            tied = (
                it[:0].sum() for it in self._experts.parameters() if it.itemsize > 1 and it.dim()
            )
            output = grouped.hidden_states + sum(tied)
        self.rows_computed += len(rows)
        if len(rows):
            output[: len(rows)] = self._compute(rows, counts)
        return self.exchange.combine_grouped(output)

    def check(self) -> None:
        self.exchange.check()

    def checkpoint_prepare(self) -> None:
        self.exchange.checkpoint_prepare()  # type: ignore[attr-defined]

    def checkpoint_restore(self, comm_backend: CommBackend) -> None:
        self.exchange.checkpoint_restore(comm_backend)  # type: ignore[attr-defined]

    def recover(self, active_ranks: Iterable[int], comm_backend: CommBackend) -> None:
        self.rows_computed = 0
        self.exchange.recover(active_ranks, comm_backend)  # type: ignore[attr-defined]

    def destroy(self) -> None:
        self.exchange.destroy()

    def _compute(self, rows: Tensor, counts: list[int]) -> Tensor:
        """As if each row were a token with one pick."""
        if encodings_of(self._experts):
            groups = enumerate(rows.split(counts))
            return torch.cat([self._dequantize_and_run(*it) for it in groups if len(it[1])])
        ids = torch.repeat_interleave(torch.tensor(counts, device="cpu")).to(rows.device)
        forward = self._forward
        if forward is None:
            twin = with_parameters(self._experts, {})
            twin.num_experts = len(counts)  # The model still sees the full count.
            forward = partial(type(twin).forward, twin)
        return forward(rows, ids[:, None], rows.new_ones(len(rows), 1))

    def _dequantize_and_run(self, expert: int, rows: Tensor) -> Tensor:
        """One expert's plain weights live only as long as this call."""
        experts, count = self._experts, self.exchange.num_local_experts
        one = {
            name: it[expert : expert + 1]
            for name, it in experts._parameters.items()
            if it is not None and it.dim() > 1 and len(it) == count
        }
        for name, encoding in encodings_of(experts).items():
            weight = dequantized(one, name, encoding).to(rows.dtype)
            one[name] = weight.mT if experts.is_transposed else weight
        twin = with_parameters(experts, one)
        twin.num_experts = 1
        ids = torch.zeros(len(rows), 1, dtype=torch.int64, device=rows.device)
        plain_loop = inspect.unwrap(type(twin).forward)  # Whatever implementation is chosen.
        output: Tensor = plain_loop(twin, rows, ids, rows.new_ones(len(rows), 1))
        return output
