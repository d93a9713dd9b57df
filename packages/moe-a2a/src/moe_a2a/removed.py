"""The classes that FlashInfer removed, and what replaces each."""

from __future__ import annotations

__all__ = ["missing_name_error"]

_TWO_SIDED = "ep_backends.NVLinkTwoSidedAlltoAll, or moe_a2a.moe_prepare and moe_a2a.moe_comm"
_REPLACEMENTS = {
    "MoeAlltoAll": (
        "ep_backends.NVLinkOneSidedAlltoAll, ep_backends.CakeAlltoAll or the moe_a2a_* functions"
    ),
    "MnnvlMoe": _TWO_SIDED,
    "MoEAlltoallInfo": _TWO_SIDED,
}


def missing_name_error(module: str, name: str) -> ImportError | AttributeError:
    """For a module's `__getattr__`. `from ... import` would drop an AttributeError's text."""
    if name not in _REPLACEMENTS:
        return AttributeError(f"module {module!r} has no attribute {name!r}")
    return ImportError(
        f"{module} has no {name}, which FlashInfer has removed too: use {_REPLACEMENTS[name]}. "
        "docs/migration.md maps each part of it.",
        name=module,
    )
