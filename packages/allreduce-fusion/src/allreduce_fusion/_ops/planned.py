"""A call is checked and planned once, for all calls of its signature.

A signature is all of a call but its tensors' addresses and contents, and the value of its scale.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._channels.base import Channel
from .._channels.kernel import KernelChannel, Recording
from .._round.abi import Plan
from .._round.epilogues import Epilogue
from .._round.sources import Source
from .._workspace import AllReduceFusionWorkspace, channel_of
from .checks import TensorChecks
from .gradients import has_gradient, with_gradient, without_gradient

_CACHED_CALLS = 4096
OUTPUTS = ("output", "residual_out", "norm_out", "quant_out", "scale_out")


class Parameters(NamedTuple):
    """A function's name, and its arguments' in the order in which `run_planned` takes them."""

    function: str
    tensors: tuple[str, ...]
    options: tuple[str, ...]

    def by_name(
        self, tensors: list[Any], options: list[Any], scale: float | None
    ) -> dict[str, Any]:
        arguments = dict(zip((*self.tensors, *self.options), (*tensors, *options), strict=True))
        return arguments if scale is None else {**arguments, "scale_factor": scale}


class PlannedCall(abc.ABC):
    """A good call. It keeps none of its tensors."""

    def __init__(
        self,
        workspace: AllReduceFusionWorkspace,
        parameters: Parameters,
        given: Mapping[str, Any],
        checks: TensorChecks,
        plan: Plan,
        pointers: Mapping[str, str],
        last_output: tuple[str, tuple[int, ...], torch.dtype],
        returned: str,
    ) -> None:
        """`pointers` has the argument behind each pointer of the kernel."""
        index_of = parameters.tensors.index
        last, shape, dtype = last_output
        self._plan = plan
        self._launch_options = given["launch_with_pdl"], given["trigger_completion_at_end"]
        self._missing = None if given[last] is not None else (index_of(last), shape, dtype)
        used = {it: index_of(it) for it in pointers.values() if isinstance(given[it], Tensor)}
        #: What the tensors' addresses must satisfy in a later call.
        self.address_rules = checks.address_rules(used)
        self._tracked = [index for name, index in used.items() if given[name].requires_grad]
        used[last] = index_of(last)
        self._pointers = {pointer: used[name] for pointer, name in pointers.items() if name in used}
        self._outputs = [used[name] for name in OUTPUTS if name in used]
        self._result = used[returned]
        self._is_scaled = given.get("scale_factor") is not None
        self._gradient = (parameters.function, workspace._handle) if has_gradient(given) else None
        self._recording: Recording | None = None

    def run(
        self, channel: Channel, tensors: list[Any], addresses: list[int], scale: float | None
    ) -> Tensor:
        """`scale` is a `scale_factor` that is a number."""
        scale = scale if self._is_scaled else None
        if self._missing is not None:
            index, shape, dtype = self._missing
            tensors[index] = allocated = tensors[0].new_empty(shape, dtype=dtype)
            addresses[index] = allocated.data_ptr()
        if self._recording is not None and isinstance(channel, KernelChannel):
            channel.replay(self._recording, addresses, scale)
        else:
            at = {pointer: tensors[index] for pointer, index in self._pointers.items()}
            self._run_unrecorded(channel, at, scale)
        result: Tensor = tensors[self._result]
        if not self._tracked or not torch.is_grad_enabled():
            return result
        if self._gradient is not None:
            return with_gradient(*self._gradient, tensors[0], result)
        tracked = [tensors[index] for index in self._tracked]
        for index in self._outputs:
            if tensors[index] is not result:
                without_gradient(tensors[index], *tracked)
        return without_gradient(result, *tracked)

    @abc.abstractmethod
    def _run_unrecorded(self, channel: Channel, at: dict[str, Tensor], scale: float | None) -> None:
        """`at` has the tensor behind each pointer."""

    def _run_and_record(self, channel: Channel, source: Source, epilogue: Epilogue) -> None:
        channel.run(self._plan, source, epilogue, *self._launch_options)
        if isinstance(channel, KernelChannel):
            self._recording = channel.record(self._pointers)


def run_planned(
    plan_call: Callable[[AllReduceFusionWorkspace, dict[str, Any]], PlannedCall],
    parameters: Parameters,
    workspace: AllReduceFusionWorkspace,
    tensors: list[Any],
    options: list[Any],
    scale: float | None,
) -> Tensor:
    """Find the call of this signature, or make it with `plan_call`, and run it."""
    channel = channel_of(workspace, AllReduceFusionWorkspace)
    # Every layer has a scale of its own, so only whether it is valid counts.
    signature = [plan_call, *options, None if scale is None else 0 < scale < math.inf]
    addresses = [0] * len(tensors)
    for index, it in enumerate(tensors):
        if it is None:
            continue
        if not isinstance(it, Tensor):
            name = parameters.tensors[index]
            raise TypeError(f"{name} must be a tensor, not {type(it).__name__}")
        addresses[index] = it.data_ptr()
        layout = it.is_contiguous() or it.stride()
        signature += index, it.shape, layout, it.dtype, it.device, it.requires_grad
    calls, key = workspace._calls, tuple(signature)
    call: PlannedCall | None = calls.get(key)
    if call is None or not call.address_rules.allows(addresses):
        # This says what is wrong.
        call = plan_call(workspace, parameters.by_name(tensors, options, scale))
        if len(calls) >= _CACHED_CALLS:
            calls.clear()
        calls[key] = call
    return call.run(channel, tensors, addresses, scale)
