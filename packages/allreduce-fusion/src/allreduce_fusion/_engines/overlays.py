"""Our workspaces and functions in place of those in `flashinfer.comm`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from mnnvl_memory import settings
from mnnvl_memory.overlay import Overlay, misfits

from .._channels.choose import BACKENDS
from .._create import create_allreduce_fusion_workspace
from .._ops import all_gather as _all_gather
from .._ops import moe_finalize as _moe_finalize
from .._ops.all_reduce import allreduce_fusion
from .._ops.patterns import AllReduceFusionPattern, QuantizationSFLayout
from .._workspace import CollectiveWorkspace
from .any_size import allreduce_any_size, create_any_size
from .deterministic import wants_any_size

Function = Callable[..., Any]

_CREATE = "create_allreduce_fusion_workspace"
# FlashInfer waits for ever, so engines let a rank be minutes late while it compiles.
_PATIENCE_SEC = 86400


def _patiently(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"timeout_sec": settings.TIMEOUT_SEC.read() or _PATIENCE_SEC, **arguments}


def _patient(kind: Any) -> type:
    """A subclass of the workspace class `kind` with the plugin's timeout."""

    @functools.wraps(kind.__init__)
    def init(self: CollectiveWorkspace, *args: Any, **kwargs: Any) -> None:
        kind.__init__(self, *args, **_patiently(kwargs))

    return type(kind.__name__, (kind,), {"__init__": init})


def _by_workspace(ours: Function, theirs: Function | None) -> Function:
    if theirs is None:
        return ours
    place = list(inspect.signature(ours).parameters).index("workspace")

    @functools.wraps(ours)
    def call(*args: Any, **kwargs: Any) -> Any:
        workspace = args[place] if len(args) > place else kwargs.get("workspace")
        return (ours if isinstance(workspace, CollectiveWorkspace) else theirs)(*args, **kwargs)

    return call


def _their_options(create: Function) -> set[str]:
    """The keywords of backends that only FlashInfer has."""
    ours = inspect.signature(create_allreduce_fusion_workspace).parameters
    theirs = inspect.signature(create).parameters.values()
    return {it.name for it in theirs if it.kind is it.KEYWORD_ONLY and it.name not in ours}


def _by_backend(theirs: Function) -> Function:
    their_options = _their_options(theirs)
    signature = inspect.signature(create_allreduce_fusion_workspace)

    @functools.wraps(create_allreduce_fusion_workspace)
    def create(*args: Any, **kwargs: Any) -> Any:
        shared = {name: kwargs[name] for name in kwargs.keys() - their_options}
        arguments = _patiently(signature.bind(*args, **shared).arguments)
        backend = arguments.get("backend", "auto")
        if backend not in BACKENDS or any(kwargs.get(it) is not None for it in their_options):
            return theirs(*args, **kwargs)
        if wants_any_size.get():
            return create_any_size(**arguments)
        if backend == "trtllm":  # FlashInfer's takes use_oneshot=True at any size; vLLM passes it.
            arguments["force_oneshot_support"] = True
        return create_allreduce_fusion_workspace(**arguments)

    return create


def _check_comm(theirs: ModuleType) -> Iterator[str]:
    create = getattr(theirs, _CREATE)
    yield from misfits(_CREATE, create, create_allreduce_fusion_workspace, _their_options(create))
    yield from misfits("allreduce_fusion", theirs.allreduce_fusion, allreduce_fusion)
    for constants in (AllReduceFusionPattern, QuantizationSFLayout):
        for name, value in vars(getattr(theirs, constants.__name__)).items():
            if isinstance(value, int) and name[0] != "_":
                ours = getattr(constants, name, value)  # A new one is refused when it is used.
                if ours != value:
                    yield f"{constants.__name__}.{name} is {value}, and ours is {ours}"


def _replace_comm(theirs: ModuleType) -> dict[str, Any]:
    return {
        _CREATE: _by_backend(getattr(theirs, _CREATE)),
        "allreduce_fusion": _by_workspace(allreduce_any_size, theirs.allreduce_fusion),
    }


def _supplied(
    module: str, classes: Mapping[str, Function], functions: list[Function], **others: Function
) -> Overlay:
    """An overlay for a module that some versions of FlashInfer lack."""
    by_name = {function.__name__: function for function in functions}

    def check(theirs: ModuleType) -> Iterator[str]:
        for name, ours in {**classes, **by_name}.items():
            if original := getattr(theirs, name, None):
                yield from misfits(name, original, ours)
                if hasattr(ours, "compile"):
                    yield from misfits(f"{name}.compile", original.compile, ours.compile)

    def replacements(theirs: ModuleType) -> dict[str, Any]:
        routed = {
            name: _by_workspace(ours, getattr(theirs, name, None)) for name, ours in by_name.items()
        }
        return {**classes, **routed, **others}

    return Overlay(module, check, replacements, supply=True)


OVERLAYS = (
    Overlay("flashinfer.comm", _check_comm, _replace_comm),
    _supplied(
        "flashinfer.comm.mnnvl_cutedsl_ag",
        {
            "LLAllGatherDualNormTuning": _all_gather.LLAllGatherDualNormTuning,
            "MNNVLCuteDSLAllGatherDualNormWorkspace": _patient(
                _all_gather.AllGatherDualNormWorkspace
            ),
            "MNNVLCuteDSLAllGatherNormQuantWorkspace": _patient(
                _all_gather.AllGatherNormQuantWorkspace
            ),
        },
        [
            _all_gather.all_gather_gated_residual_next_rmsnorm,
            _all_gather.all_gather_rmsnorm_fp4_quantize,
            _all_gather.supports_all_gather_gated_residual_next_rmsnorm,
            _all_gather.supports_all_gather_rmsnorm_fp4_quantize,
        ],
        supports_push_plane=lambda *args, **kwargs: False,
    ),
    _supplied(
        "flashinfer.comm.mnnvl_cutedsl_moe_finalize",
        {
            "MNNVLCuteDSLMoEFinalizeAllReduceWorkspace": _patient(
                _moe_finalize.MoEFinalizeAllReduceWorkspace
            )
        },
        [
            _moe_finalize.moe_finalize_rmsnorm_allreduce,
            _moe_finalize.supports_moe_finalize_rmsnorm_allreduce,
        ],
    ),
)
