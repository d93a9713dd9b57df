"""The one reader of environment settings, and the parsers that it shares with arguments.

Every setting is listed in docs/settings.md, which a test checks.
"""

from __future__ import annotations

import difflib
import logging
import numbers
import operator
import os
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

__all__ = [
    "CACHE_DIR",
    "CFT",
    "DOMAIN_SIZE",
    "ENGINE_PLUGIN",
    "NO_COMPILE",
    "NUM_SMS",
    "NVTX",
    "ON_FAULT",
    "REPLACE_DEEP_EP",
    "SETUP_TIMEOUT_SEC",
    "SYNC_PROTOCOL",
    "TIMEOUT_SEC",
    "TRACEBACK",
    "WARN_SEC",
    "Setting",
    "check_all",
    "choice",
    "flag",
    "seconds",
    "whole_number",
]

logger = logging.getLogger(__name__)

T = TypeVar("T")

_DAY_SEC = 86400
_FLAG_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


def flag(name: str, value: object) -> bool:
    """`value` as a bool. Text must be 1, true, yes or on, or their opposites, in any case."""
    if not isinstance(value, str):
        return bool(value)
    if (word := value.strip().lower()) not in _FLAG_WORDS:
        raise ValueError(f"{name} must be one of {', '.join(_FLAG_WORDS)}, not {value!r}")
    return _FLAG_WORDS[word]


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """`value`, which may be any library's integer, as an int from `low` to `high`."""
    if not hasattr(value, "__index__") or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
    return operator.index(value)


def seconds(name: str, value: Any) -> float:
    """`value` as the length of a wait, which is positive and at most a day."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) <= _DAY_SEC:
        raise ValueError(f"{name} must be in (0, {_DAY_SEC}] seconds, not {value!r}")
    return float(value)


def choice(name: str, value: object, options: Collection[str]) -> str:
    """The one of `options`, which are in lower case, that `value` spells in any case."""
    if not isinstance(value, str) or value.strip().lower() not in options:
        raise ValueError(f"{name} must be one of {tuple(options)}, not {value!r}")
    return value.strip().lower()


class Setting(Generic[T]):
    """An environment variable. It is read anew each time, and an empty one counts as unset."""

    declared: ClassVar[list[Setting[Any]]] = []

    def __init__(self, name: str, parse: Callable[[str, str], T], default: T) -> None:
        self.name = name
        self.default = default
        self._parse = parse
        self.declared.append(self)

    def read(self) -> T:
        """The value in force. A bad one raises a ValueError that says what is allowed."""
        text = os.environ.get(self.name, "").strip()
        return self._parse(self.name, text) if text else self.default

    def set_default(self, value: T) -> None:
        """Use `value` in this process while the variable is unset."""
        self.default = value


def _number(text: str, kind: Callable[[str], object]) -> object:
    """Text that is no number stays text, for the check that follows to refuse by name."""
    try:
        return kind(text)
    except ValueError:
        return text


def _parse_seconds(name: str, text: str) -> float:
    return seconds(name, _number(text, float))


def _parse_count(name: str, text: str) -> int:
    return whole_number(name, _number(text, int), 1, 1 << 16)


def _parse_folder(name: str, text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()


def _parse_flag_or_auto(name: str, text: str) -> bool | None:
    return _FLAG_WORDS.get(choice(name, text, (*_FLAG_WORDS, "auto")))


CACHE_DIR = Setting[Path | None]("MNNVL_CACHE_DIR", _parse_folder, None)
CFT = Setting[bool | None]("MNNVL_CFT", _parse_flag_or_auto, None)
DOMAIN_SIZE = Setting[int | None]("MNNVL_DOMAIN_SIZE", _parse_count, None)
ENGINE_PLUGIN = Setting("MNNVL_ENGINE_PLUGIN", flag, False)
NO_COMPILE = Setting("MNNVL_NO_COMPILE", flag, False)
NUM_SMS = Setting[int | None]("MNNVL_NUM_SMS", _parse_count, None)
NVTX = Setting("MNNVL_NVTX", flag, False)
ON_FAULT = Setting("MNNVL_ON_FAULT", partial(choice, options=("log", "exit")), "log")
REPLACE_DEEP_EP = Setting("MNNVL_REPLACE_DEEP_EP", flag, False)
SETUP_TIMEOUT_SEC = Setting("MNNVL_SETUP_TIMEOUT_SEC", _parse_seconds, 600.0)
SYNC_PROTOCOL = Setting(
    "MNNVL_SYNC_PROTOCOL", partial(choice, options=("auto", "fence", "sentinel")), "auto"
)
TIMEOUT_SEC = Setting[float | None]("MNNVL_TIMEOUT_SEC", _parse_seconds, None)
TRACEBACK = Setting("MNNVL_TRACEBACK", flag, False)
WARN_SEC = Setting("MNNVL_WARN_SEC", _parse_seconds, 30.0)


def check_all() -> None:
    """Raise for the first bad setting, and warn of variables that look like misspelt ones."""
    names = [setting.name for setting in Setting.declared]
    for variable in sorted(os.environ.keys() - names):
        if variable.upper().startswith("MNNVL_"):
            for meant in difflib.get_close_matches(variable.upper(), names, 1, cutoff=0.8):
                logger.warning("%s is not a setting, and is ignored: %s is", variable, meant)
    for setting in Setting.declared:
        setting.read()
