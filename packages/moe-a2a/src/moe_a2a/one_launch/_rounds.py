"""One rank's end of the kernel's protocol, and its launches for one layer's weights."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mnnvl_memory.faults import FaultMonitor
from mnnvl_memory.formats import BLOCK_FP8_SIZE
from mnnvl_memory.kernels import LoadedKernels, TensorMap
from mnnvl_memory.votes import bounded

from ..experts import Experts, Routes
from ..experts._kernels import Picks
from ..one_sided._abi import Peers
from . import _abi
from ._layout import LayerLayout

_GROUP_ROWS = 8
_BOX = (BLOCK_FP8_SIZE // _GROUP_ROWS, _GROUP_ROWS, BLOCK_FP8_SIZE)
# From so many values on, the rows take a link long enough to hide some behind the first experts.
_SPLIT_VALUES = 1 << 19
_BLOCKS_PER_LATE_SENDER = 4
_MUST_MATCH = "the order of the layers' calls, and their `runtime_max_tokens_per_rank`,"


def obstacle(layout: LayerLayout, experts: Experts) -> str:
    """Why the kernel cannot run these experts; empty if it can."""
    spec, w13, w2 = experts.spec, experts.tensors["w13"], experts.tensors["w2"]
    if not w13.is_cuda or torch.cuda.get_device_capability(w13.device) != (9, 0):
        return "it needs a Hopper GPU"
    if spec.format.name != "block_fp8":
        return "it needs block-FP8 weights"
    if spec.has_w13_bias or spec.has_w2_bias or spec.activation.kind != "swiglu":
        return "it needs SwiGLU without a bias"
    if w13.data_ptr() % 16 or w2.data_ptr() % 16:
        return "it needs weights that are aligned to 16 bytes"
    if experts.spec.gate_run not in (None, _GROUP_ROWS):
        return f"it needs gate and up rows apart, or in runs of {_GROUP_ROWS}"
    return layout.excess and f"it takes {layout.excess}"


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
        self.kernels = LoadedKernels(
            _abi.ONE_LAUNCH, workspace.device, max_shared_bytes=_abi.SHARED_BYTES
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
    """The kernel on `blocks` SMs, which must all be free for it. It reads `experts` in place."""

    def __init__(
        self, rounds: LayerRounds, experts: Experts, routes: Routes | None, blocks: int, pdl: bool
    ) -> None:
        layout, workspace = rounds.layout, rounds.workspace
        w13, w2, w13_scale, w2_scale = (
            experts.tensors[it] for it in ("w13", "w2", "w13_scale", "w2_scale")
        )
        self._routes, self._layout = routes, layout
        self._late_senders = blocks // _BLOCKS_PER_LATE_SENDER * (layout.most_local > 1)
        self._args = args = _abi.Args(
            weight_scales=(w13_scale.data_ptr(), w2_scale.data_ptr()),
            memory=workspace[rounds.rank].data_ptr(),
            peers=Peers(workspace.data_ptr(), workspace.stride(0)),
            watchdog=rounds.monitor.watchdog,
            regions=_abi.Regions(*(layout.offsets[name] for name, *_ in _abi.Regions._fields_)),
            gain=experts.gain.data_ptr(),
            load=experts.load.data_ptr(),
            shape=layout.shape,
            activation=experts.spec.activation.mirror(),
            rank=rounds.rank,
            interleaved=experts.spec.gate_run is not None,
        )
        if len(w13):
            groups = w13.view(-1, _GROUP_ROWS * (1 + args.interleaved), layout.hidden)
            args.weights[0] = TensorMap.of_bytes(groups, _BOX)
            args.weights[1] = TensorMap.of_bytes(w2.view(-1, _GROUP_ROWS, w2.shape[2]), _BOX)
        self._launch = rounds.kernels.bind(
            "layer", args, blocks, _abi.THREADS, _abi.SHARED_BYTES, pdl
        )

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, output: Tensor, label: int) -> None:
        """One round. All are contiguous, the rows aligned to 16 bytes, and `weights` FP32.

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
        args.late_senders = self._late_senders if x.numel() >= _SPLIT_VALUES else 0
        self._launch()
