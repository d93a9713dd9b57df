"""Keeps our all-reduce on in the deterministic modes of vLLM and SGLang.

They turn FlashInfer's off there, because its bits depend on the batch. Ours do not, but it is not
enough to open those gates: above some size the engines use another all-reduce and another norm. So
the size limits go too, and the workspaces of these modes take any number of tokens.
"""

from __future__ import annotations

import contextvars
import importlib.util
import logging
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch

from mnnvl_memory.engines import EnginePatch

from .any_size import AnySizeWorkspace

logger = logging.getLogger(__name__)

#: True while an engine creates the workspace of its deterministic mode.
wants_any_size = contextvars.ContextVar("wants_any_size", default=False)

_UNLIMITED = 1 << 48
_VLLM_ALL_REDUCE = "vllm.distributed.device_communicators.flashinfer_all_reduce"
_most_batched_tokens = 0


def _create_any_size(create: Callable[[], Any]) -> Any:
    """The workspace that the engine's `create` makes, or None if the engine does without."""
    token = wants_any_size.set(True)
    try:
        workspace = create()
    finally:
        wants_any_size.reset(token)
    if workspace is not None and not isinstance(workspace, AnySizeWorkspace):
        raise RuntimeError(
            "the deterministic mode would run FlashInfer's all-reduce, which is not batch "
            "invariant, in place of mnnvl-stack's: use a FlashInfer that fits, or no plugin"
        )
    return workspace


def _announce(engine: str) -> None:
    logger.warning("mnnvl-stack keeps its all-reduce on in %s's deterministic mode", engine)


# vLLM


class _NotInvariant:
    """vLLM's settings, as they would be without `VLLM_BATCH_INVARIANT`."""

    VLLM_BATCH_INVARIANT = False

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules["vllm.envs"], name)


def _is_invariant() -> bool:
    return bool(sys.modules["vllm.envs"].VLLM_BATCH_INVARIANT)


def _ungated(function: Any, **names: Any) -> Any:
    """A copy of `function` that does not see the mode, so that its other conditions still hold."""
    scope = {**function.__globals__, "envs": _NotInvariant(), **names}
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__)


def _fusion_default(module: ModuleType, original: Any) -> Any:
    ungated, platform = _ungated(original), module.current_platform
    levels = module.OPTIMIZATION_LEVEL_TO_CONFIG.values()

    def enable(config: Any) -> Any:
        # On other platforms the same switch turns on an all-reduce that is not ours.
        return (ungated if platform.is_cuda() else original)(config)

    for passes in (level["compilation_config"]["pass_config"] for level in levels):
        passes.update({name: enable for name, value in passes.items() if value is original})
    return enable


def _fusion_limit(module: ModuleType, original: Any) -> Any:
    def max_size(config: Any, world_size: int) -> Any:
        size = original(config, world_size)
        return _UNLIMITED if size is not None and _is_invariant() else size

    return max_size


def _eager_fusion(module: ModuleType, original: Any) -> Any:
    envs, their_limit = module.envs, module._max_token_num

    def no_limit(*arguments: Any) -> int | None:
        return None if their_limit(*arguments) is None else _UNLIMITED

    ungated = _ungated(original, _max_token_num=no_limit)

    def can_use(hidden_states: torch.Tensor, tp_size: int) -> Any:
        if not envs.VLLM_BATCH_INVARIANT:
            return original(hidden_states, tp_size)
        if not ungated(hidden_states, tp_size)[0]:
            return False, 0
        # Callers keep a residual of zeros with this many rows.
        return True, max(_most_batched_tokens, len(hidden_states))

    return can_use


def _vllm_workspace(module: ModuleType, original: Any) -> Any:
    def create(*args: Any, **kwargs: Any) -> Any:
        if not _is_invariant():
            return original(*args, **kwargs)
        return _create_any_size(lambda: original(*args, **kwargs))

    return create


def _communicator(module: ModuleType, original: Any) -> Any:
    envs, current_config = module.envs, module.get_current_vllm_config_or_none

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        global _most_batched_tokens
        original(self, *args, **kwargs)
        if not _is_invariant() or self.unique_name.split(":")[0] != "tp" or self.world_size == 1:
            return
        if (config := current_config()) is not None:
            _most_batched_tokens = config.scheduler_config.max_num_batched_tokens
        if envs.VLLM_ALLREDUCE_USE_FLASHINFER and importlib.util.find_spec("flashinfer"):
            _VLLM_WORKSPACES.apply()
            self.use_flashinfer_allreduce = True
            self.fi_ar_comm = _standalone_all_reduce(self.cpu_group, self.device)

    return init


def _standalone_all_reduce(group: Any, device: Any) -> Any:
    theirs: Any = sys.modules[_VLLM_ALL_REDUCE].FlashInferAllReduce

    class AnyStrides(theirs):  # type: ignore[misc]
        """A slice of columns is contiguous in a batch of one, and in no other."""

        def should_use_fi_ar(self, rows: torch.Tensor) -> Any:
            return super().should_use_fi_ar(rows.contiguous())

        def all_reduce(self, rows: torch.Tensor) -> Any:
            return super().all_reduce(rows.contiguous())

    standalone = AnyStrides(group=group, device=device)
    if not standalone.disabled:
        standalone.max_workspace_size = _UNLIMITED
        _announce("vLLM")
    return standalone


_VLLM_WORKSPACES = EnginePatch(_VLLM_ALL_REDUCE, {"_create_workspace": _vllm_workspace})


# SGLang


def _fusion_switch(module: ModuleType, original: Any) -> Any:
    def disable(view: Any) -> Any:
        # "cutedsl" is not ours, and an on-policy target needs the bits of its trainer's norm.
        is_ours = view.flashinfer_allreduce_fusion_backend in ("auto", "trtllm", "mnnvl")
        if view.enable_deterministic_inference and is_ours and view.rl_on_policy_target is None:
            _announce("SGLang")
            return {}
        return original(view)

    return disable


def _batch_limit(module: ModuleType, original: Any) -> Any:
    configuration = module.get_exec

    def applies(batch_size: int) -> Any:
        if configuration().deterministic.enable_deterministic_inference:
            return original(1) and batch_size > 0
        return original(batch_size)

    return applies


def _sglang_workspace(module: ModuleType, original: Any) -> Any:
    configuration = module.get_exec

    def initialize(manager: Any, *args: Any, **kwargs: Any) -> None:
        if not configuration().deterministic.enable_deterministic_inference:
            original(manager, *args, **kwargs)
            return
        _SGLANG_BATCH_LIMIT.apply()
        if _create_any_size(lambda: original(manager, *args, **kwargs) or manager.workspace):
            manager.max_token_num = _UNLIMITED

    return initialize


_SGLANG_BATCH_LIMIT = EnginePatch(
    "sglang.srt.layers.layer_boundary.residual.add_norm",
    {"flashinfer_ar_fusion_applies": _batch_limit},
)

PATCHES = (
    EnginePatch("vllm.config.vllm", {"enable_allreduce_rms_fusion": _fusion_default}),
    EnginePatch("vllm.config.compilation", {"PassConfig.flashinfer_max_size": _fusion_limit}),
    EnginePatch(
        "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm",
        {"_can_use_flashinfer": _eager_fusion},
    ),
    EnginePatch(
        "vllm.distributed.device_communicators.cuda_communicator",
        {"CudaCommunicator.__init__": _communicator},
    ),
    _VLLM_WORKSPACES,
    EnginePatch(
        "sglang.srt.arg_groups.overrides",
        {"_deterministic_allreduce_fusion_disable": _fusion_switch},
    ),
    EnginePatch(
        "sglang.srt.layers.flashinfer_comm_fusion",
        {"FlashInferWorkspaceManager.initialize": _sglang_workspace},
    ),
    _SGLANG_BATCH_LIMIT,
)
