"""The one way to retire a name: it keeps working, and warns once."""

from __future__ import annotations

import warnings
from typing import ClassVar

__all__ = ["Deprecation"]


class Deprecation:
    """Declare it at module level, and list it in docs/migration.md, which a test checks."""

    declared: ClassVar[list[Deprecation]] = []

    def __init__(self, old: str, *, since: str, replacement: str) -> None:
        self.old = old
        self.since = since
        self.replacement = replacement
        self.warned = False
        self.declared.append(self)

    def warn(self, stacklevel: int = 2) -> None:
        """`stacklevel` counts from the caller, as in `warnings.warn`."""
        if not self.warned:
            message = f"{self.old} is deprecated since {self.since}: use {self.replacement}"
            warnings.warn(message, DeprecationWarning, stacklevel=stacklevel + 1)
            self.warned = True
