"""MoE all-to-all kernels as functions over a workspace."""

from .placement import ExpertPlacement

__all__ = ["ExpertPlacement"]
