"""What a layer needs of the path that its calls take."""

from __future__ import annotations

import abc
from typing import Any, Protocol

from torch import Tensor

from .._backends.owner import WorkspaceOwner
from .._params import MoEEpCommParams

# Odd, so that no two parts of a call have one label.
_LABEL_STEP = 0x9E3779B9


class Carrier(Protocol):
    """What carries a layer's rows, as far as a caller may look at it."""

    @property
    def backend_name(self) -> str: ...

    @property
    def supports_cuda_graph(self) -> bool: ...

    @property
    def params(self) -> MoEEpCommParams: ...


class LayerPath(abc.ABC):
    """Takes tokens through their experts, in as many rounds as the workspace needs."""

    def __init__(self, owner: WorkspaceOwner[Any], params: MoEEpCommParams) -> None:
        self.owner, self._capacity = owner, params.max_tokens_per_rank

    @property
    @abc.abstractmethod
    def carrier(self) -> Carrier: ...

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        shared_weights: Tensor | None,
        output: Tensor,
        most_tokens: int,
        label: int,
    ) -> None:
        """Fill `output` for checked arguments, when no rank has more than `most_tokens`.

        All are contiguous, the rows aligned to 16 bytes, and both weights FP32. A round's label is
        the layer's `label` and the number of rounds that the call has left.
        """
        capacity = self._capacity
        if most_tokens <= capacity:
            self._run_round(x, ids, weights, shared_weights, output, most_tokens, label)
            return
        for start in range(0, most_tokens, capacity):
            part, left = slice(start, start + capacity), most_tokens - start
            own = (label + (left - 1) // capacity * _LABEL_STEP) & 0xFFFFFFFF
            shared = None if shared_weights is None else shared_weights[part]
            self._run_round(
                x[part], ids[part], weights[part], shared, output[part], min(left, capacity), own
            )

    @abc.abstractmethod
    def destroy(self) -> None:
        """Let go of the workspace and the weights. Local and repeatable."""

    @abc.abstractmethod
    def _run_round(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        shared_weights: Tensor | None,
        output: Tensor,
        most_tokens: int,
        label: int,
    ) -> None: ...
