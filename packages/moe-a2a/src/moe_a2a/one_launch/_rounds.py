"""One rank's end of the kernel's protocol, and its launches for one layer's weights."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mnnvl_memory.faults import FaultMonitor
from mnnvl_memory.kernels import LoadedKernels, TensorMap
from mnnvl_memory.votes import bounded

from ..experts import Experts, Routes, SharedExpert
from ..experts._kernels import Picks
from ..one_sided._abi import Peers
from . import _abi, _layout
from ._layout import LayerLayout, RowLines
from ._variants import Variant

_SIZE_UNIT = 64
_GROUP_ROWS = 8
_BOX_ROWS = 128
# From so many values on, the rows take a link long enough to hide some behind the first experts.
_SPLIT_VALUES = 1 << 19
_BLOCKS_PER_LATE_SENDER = 4
_MUST_MATCH = "the order of the layers' calls, and their `runtime_max_tokens_per_rank`,"


def obstacle(layout: LayerLayout, experts: Experts, shared: SharedExpert | None = None) -> str:
    """Why the kernel cannot run these experts; empty if it can, once their `Variant` is built."""
    device = experts.device
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return "it needs a Hopper GPU"
    for it in (experts, shared) if shared else (experts,):
        if it.spec.hidden % _SIZE_UNIT or it.spec.intermediate % _SIZE_UNIT:
            return f"it needs hidden and intermediate sizes that divide by {_SIZE_UNIT}"
        if _SIZE_UNIT % (it.spec.gate_run or 1):
            return f"it needs gate and up rows apart, or in runs that divide {_SIZE_UNIT}"
        if any(
            tensor.data_ptr() % 16
            for name, tensor in it.tensors.items()
            if tensor.dim() == 3 and (name in ("w13", "w2") or tensor.dtype != torch.float32)
        ):
            return "it needs weights and their scales aligned to 16 bytes"
    excess = layout.excess(Variant.of(experts.spec, shared.spec if shared else None).max_starts)
    return excess and f"it takes {excess}"


class LayerRounds:
    """Rounds over `workspace`: uint8 `[ranks, bytes]`. See `mnnvl_memory.workspace.Rounds`."""

    def __init__(
        self, workspace: Tensor, layout: LayerLayout, rank: int, timeout_sec: float | None
    ) -> None:
        self.workspace, self.layout, self.rank = workspace, layout, rank
        self.monitor = FaultMonitor(
            workspace.device,
            timeout_sec,
            _abi.PHASES,
            must_match=_MUST_MATCH,
            rank=rank,
            name="one-launch layer",
        )
        self.active_ranks: Sequence[int] = ()

    def reset(self, active_ranks: Sequence[int]) -> None:
        self.active_ranks = tuple(active_ranks)
        own, active = self.workspace[self.rank], _abi.Control.active
        bits = bytearray(sum(1 << it for it in active_ranks).to_bytes(active.size, "little"))
        with torch.inference_mode(False):
            own[: self.layout.offsets["rows"]].zero_()
            own[active.offset :][: active.size].copy_(torch.frombuffer(bits, dtype=torch.uint8))
            self.monitor.reset()
        bounded("finishing queued work", torch.cuda.current_stream(own.device).synchronize)

    def check(self) -> None:
        self.monitor.check()

    def require_idle(self, action: str) -> None:
        """A round is one launch, so none is ever open."""


class LayerKernel:
    """The kernel on `blocks` SMs, which must all be free for it. It reads the weights in place."""

    def __init__(
        self,
        rounds: LayerRounds,
        experts: Experts,
        routes: Routes | None,
        blocks: int,
        pdl: bool,
        shared: SharedExpert | None = None,
    ) -> None:
        layout, workspace = rounds.layout, rounds.workspace
        self._routes, self._layout = routes, layout
        blocks = min(blocks, _layout.MOST_BLOCKS)
        self._late_senders = blocks // _BLOCKS_PER_LATE_SENDER * (layout.most_local > 1)
        self._args = args = _abi.Args(
            memory=workspace[rounds.rank].data_ptr(),
            peers=Peers(workspace.data_ptr(), workspace.stride(0)),
            watchdog=rounds.monitor.watchdog,
            regions=_abi.Regions(*(layout.offsets[name] for name, *_ in _abi.Regions._fields_)),
            gain=experts.gain.data_ptr(),
            load=experts.load.data_ptr(),
            shape=layout.shape,
            activation=experts.spec.activation.mirror(),
            rank=rounds.rank,
        )
        self._describe(0, experts, "rows", "inner")
        w13 = experts.tensors["w13"]
        args.w13, args.expert_bytes = w13.data_ptr(), w13[:1].nbytes
        if shared:
            self._describe(1, shared, "shared_rows", "shared_inner")
        library = Variant.of(experts.spec, shared.spec if shared else None).library()
        kernels = LoadedKernels(library, workspace.device, max_shared_bytes=_abi.SHARED_BYTES)
        self._launch = kernels.bind("layer", args, blocks, _abi.THREADS, _abi.SHARED_BYTES, pdl)

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        output: Tensor,
        label: int,
        shared_weights: Tensor | None = None,
    ) -> None:
        """One round. All are contiguous, the rows aligned to 16 bytes, and all weights FP32.

        `label` has 32 bits. If the ranks' labels differ, the round fails on all of them.
        """
        args = self._args
        args.label = label
        if self._routes is None:
            args.picks = Picks.of(ids, self._layout.slots)
        else:
            args.picks = self._routes.picks(ids)
        args.x, args.output = x.data_ptr(), output.data_ptr()
        args.router_weights = weights.data_ptr()
        args.shared_weights = None if shared_weights is None else shared_weights.data_ptr()
        args.late_senders = self._late_senders if x.numel() >= _SPLIT_VALUES else 0
        self._launch()

    def _describe(self, index: int, experts: Experts | SharedExpert, rows: str, inner: str) -> None:
        spec, bank = experts.spec, self._args.banks[index]
        bank.rows, bank.inner = self._layout.offsets[rows], self._layout.offsets[inner]
        bank.row_lines, bank.inner_lines = RowLines.of(spec)
        bank.intermediate, bank.run = spec.intermediate, spec.gate_run or 0
        if not len(experts.tensors["w13"]):
            return
        for gemm, it in enumerate(spec.matrices(experts.tensors)):
            scales, factors = it.scale, it.global_scale
            if spec.format.group == 1:
                scales, factors = None, scales
            bank.scales[gemm], bank.factors[gemm], bank.biases[gemm] = (
                None if tensor is None else tensor.data_ptr()
                for tensor in (scales, factors, it.bias)
            )
            self._args.weights[index][gemm] = _map_of(it.values, None if gemm else spec.gate_run)


def _map_of(weights: Tensor, run: int | None) -> TensorMap:
    """For the boxes of `csrc/loaders.cuh`. A step is a line, or half a line of 4-bit weights."""
    step = _abi.LINE_BYTES // (2 if weights.dtype == torch.uint8 else 1)
    data = weights.view(torch.uint8)
    groups = data.view(-1, 2 * run if run else _GROUP_ROWS, data.shape[2])
    taken = run or _GROUP_ROWS
    return TensorMap.of_bytes(groups, (_BOX_ROWS // taken, taken, step))
