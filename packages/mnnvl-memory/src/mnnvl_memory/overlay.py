"""Lays our names over an installed FlashInfer's, for the engine plugins.

Only attributes of its public modules change, so everything else in it keeps working.
"""

from __future__ import annotations

import enum
import importlib
import importlib.abc
import importlib.machinery
import inspect
import logging
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from . import settings

__all__ = [
    "IncompatibleFlashInferError",
    "Overlay",
    "is_switched_on",
    "misfits",
]

logger = logging.getLogger(__name__)

_ENGINES = ("vllm", "sglang")


class IncompatibleFlashInferError(RuntimeError):
    """The installed FlashInfer can be called in a way that our replacements cannot."""


def is_switched_on() -> bool:
    """Whether the environment asks for the plugins."""
    return settings.ENGINE_PLUGIN.read()


def _default(parameter: inspect.Parameter) -> Any:
    default = parameter.default
    return default.name if isinstance(default, enum.Enum) else default


def misfits(
    name: str, theirs: Callable[..., Any], ours: Callable[..., Any], ignore: Collection[str] = ()
) -> Iterator[str]:
    """The ways in which a call of `theirs` would fail, or mean something else, in `ours`."""
    given, taken = (inspect.signature(it).parameters for it in (theirs, ours))
    places = [it.name for it in taken.values() if it.kind is it.POSITIONAL_OR_KEYWORD]
    for index, parameter in enumerate(given.values()):
        own = taken.get(parameter.name)
        is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if parameter.name in ignore:
            continue
        if own is None:
            yield f"{name} takes {parameter.name}, and ours does not"
        elif is_positional and places[index : index + 1] != [own.name]:
            yield f"{name} takes {own.name} as argument {index + 1}, and ours does not"
        elif parameter.default is not parameter.empty and _default(parameter) != _default(own):
            ours_is = "none" if own.default is own.empty else repr(own.default)
            yield f"{name} has {own.name}={parameter.default!r}, and our default is {ours_is}"
    for own in taken.values():
        is_variadic = own.kind in (own.VAR_POSITIONAL, own.VAR_KEYWORD)
        if own.name not in given and own.default is own.empty and not is_variadic:
            yield f"{name} lacks {own.name}, which ours needs"


class Overlay(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The replacements for one module of FlashInfer.

    Args:
        module: The module's full name.
        check: Yields the reasons why the module does not fit, if there are any.
        replacements: Our objects by name. It is given the module as it was.
        supply: Whether to create the module if this FlashInfer has none.
    """

    def __init__(
        self,
        module: str,
        check: Callable[[ModuleType], Iterator[str]],
        replacements: Callable[[ModuleType], Mapping[str, Any]],
        *,
        supply: bool = False,
    ) -> None:
        self._name = module
        self._check = check
        self._replacements = replacements
        self._supply = supply
        self._covered: ModuleType | None = None

    def apply_on_import(self) -> None:
        """Apply it once the module is imported: importing FlashInfer may initialise CUDA.

        Engines catch and hide errors around that import, so a refusal is logged instead.
        """
        if self._name in sys.modules:
            self._apply_or_log(sys.modules[self._name])
        elif self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def apply(self) -> None:
        """Import the module and apply it, or raise `IncompatibleFlashInferError`. Repeatable."""
        if self._supply:
            self.apply_on_import()
        self._apply(importlib.import_module(self._name))

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname != self._name:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (it.find_spec(fullname, path, target) for it in others)), None)
        if spec is None:
            return importlib.machinery.ModuleSpec(fullname, self) if self._supply else None
        spec.loader_state, spec.loader = (spec.loader, spec.loader_state), self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        if spec is not None and spec.loader_state is not None:
            loader, spec.loader_state = spec.loader_state
            module.__loader__ = spec.loader = loader
            loader.exec_module(module)
        self._apply_or_log(module)

    def _apply_or_log(self, module: ModuleType) -> None:
        try:
            self._apply(module)
        except IncompatibleFlashInferError as refusal:
            logger.error("%s", refusal)

    def _apply(self, module: ModuleType) -> None:
        if module is self._covered:
            return
        version = getattr(sys.modules.get("flashinfer"), "__version__", "of unknown version")
        try:
            reasons = list(self._check(module))
        except AttributeError as missing:
            reasons = [str(missing)]
        if reasons:
            raise IncompatibleFlashInferError(
                f"mnnvl-stack leaves {self._name} alone, because FlashInfer {version} does not "
                f"fit: {'; '.join(reasons)}"
            )
        ours = self._replacements(module)
        _rebind({id(vars(module)[it]): ours[it] for it in ours.keys() & vars(module).keys()})
        vars(module).update(ours)
        self._covered = module
        # A warning, since engines configure only their own loggers.
        logger.warning(
            "mnnvl-stack replaced %s in %s (FlashInfer %s)", ", ".join(ours), self._name, version
        )


def _rebind(ours_by_id: Mapping[int, Any]) -> None:
    """Replace the copies that an engine has already imported, under whatever name."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _ENGINES and isinstance(module, ModuleType):
            names = vars(module)
            names.update({k: ours_by_id[id(v)] for k, v in names.items() if id(v) in ours_by_id})
