"""What both plugins do inside vLLM and SGLang: defaults for a server, and wrapping its code."""

from __future__ import annotations

import functools
import logging
import os
import sys
import time
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from . import _watcher, settings
from .overlay import Overlay, _rebind, is_switched_on

__all__ = ["EnginePatch", "adopt_defaults", "start_plugin"]

logger = logging.getLogger(__name__)

_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
_ENGINE_CORE_GRACE_SEC = 3
_engine_handles_faults = False


class _EngineMisfitError(RuntimeError):
    """The installed engine lacks something that a patch wraps."""


class EnginePatch(Overlay):
    """Wraps functions of one module of an engine, all of them or none.

    `wrappers` maps "function" or "Class.method" to `wrap(module, original)`, which returns its
    replacement. `apply` raises a RuntimeError if the engine lacks one.
    """

    def __init__(
        self, module: str, wrappers: Mapping[str, Callable[[ModuleType, Any], Any]]
    ) -> None:
        super().__init__(module, lambda theirs: iter(()), lambda theirs: {})
        self._wrappers = wrappers

    def _apply_or_log(self, module: ModuleType) -> None:
        try:
            self._apply(module)
        except _EngineMisfitError as refusal:
            logger.error("%s", refusal)

    def _apply(self, module: ModuleType) -> None:
        if module is self._covered:
            return
        changes = []
        try:
            for path, wrap in self._wrappers.items():
                *classes, name = path.split(".")
                owner = functools.reduce(getattr, classes, module)
                original = getattr(owner, name)
                changes.append((owner, name, original, wrap(module, original)))
        except AttributeError as missing:
            raise _EngineMisfitError(
                f"mnnvl-stack leaves {self._name} alone, because this version does not fit: "
                f"{missing}"
            ) from None
        for owner, name, original, ours in changes:
            setattr(owner, name, functools.wraps(original)(ours))
        _rebind({id(original): ours for _, _, original, ours in changes})
        self._covered = module


def start_plugin() -> bool:
    """Whether the plugins are switched on. If they are, adopt their defaults."""
    try:
        if not is_switched_on():
            return False
        adopt_defaults()
    except ValueError as error:
        if "sglang.srt.plugins" in sys.modules:  # It would log the error and serve without us.
            raise SystemExit(f"mnnvl-stack: {error}") from error
        raise
    return True


def adopt_defaults() -> None:
    """Check every setting, and give those that are unset the values that suit a server."""
    settings.check_all()
    settings.CFT.set_default(False)  # As in FlashInfer.
    if not _engine_handles_faults:
        # Replayed graphs would give NaN for ever, whereas a process that ends is restarted.
        settings.ON_FAULT.set_default("exit")
    for patch in _PATCHES:
        patch.apply_on_import()
    if "vllm" in sys.modules:
        # Ray actors get only the listed variables, and would stay on FlashInfer without a word.
        prefixes = [it.strip() for it in os.environ.get(_RAY_PREFIXES, "").split(",") if it.strip()]
        os.environ[_RAY_PREFIXES] = ",".join(dict.fromkeys([*prefixes, "MNNVL_"]))


def _leave_faults_to_the_engine() -> None:
    global _engine_handles_faults
    _engine_handles_faults = True
    settings.ON_FAULT.set_default("log")


def _vllm_worker(module: ModuleType, original: Any) -> Any:
    def init(worker: Any, *args: Any, **kwargs: Any) -> None:
        original(worker, *args, **kwargs)
        if getattr(worker.parallel_config, "enable_fault_tolerance", False):
            _leave_faults_to_the_engine()

    return init


def _vllm_engine_core(module: ModuleType, original: Any) -> Any:
    """A data-parallel core reads of its worker's death only between steps.

    It may be in an all-reduce with a core that waits for the very worker that ours has named.
    """

    def run(core: Any, *args: Any, **kwargs: Any) -> Any:
        tell_the_core = getattr(core.model_executor, "failure_callback", None)

        def on_failure() -> None:  # On the thread that watched the workers, which are all gone.
            assert tell_the_core is not None
            tell_the_core()
            time.sleep(_ENGINE_CORE_GRACE_SEC)
            try:
                core._send_engine_dead()  # Fails the requests.
            finally:
                _watcher.end_process("this engine core has lost a worker, and has not stopped")

        recovers = getattr(core, "enable_fault_tolerance", False)
        if tell_the_core is not None and not recovers and settings.ON_FAULT.read() == "exit":
            core.model_executor.register_failure_callback(on_failure)
        return original(core, *args, **kwargs)

    return run


def _sglang_scheduler(module: ModuleType, original: Any) -> Any:
    configuration = module.get_exec

    def start(*args: Any, **kwargs: Any) -> Any:
        if getattr(configuration().moe, "elastic_ep_backend", None) is not None:
            _leave_faults_to_the_engine()
        return original(*args, **kwargs)

    return start


_PATCHES = (
    EnginePatch("vllm.v1.engine.core", {"DPEngineCoreProc.run_busy_loop": _vllm_engine_core}),
    # The first places where a worker knows its configuration. Both come before any workspace.
    EnginePatch("vllm.v1.worker.worker_base", {"WorkerBase.__init__": _vllm_worker}),
    EnginePatch("sglang.srt.distributed.bootstrap", {"_init_parallel_groups": _sglang_scheduler}),
)
