"""A whole MoE layer in one kernel, for Hopper."""

from ._layout import LAYOUT_VERSION, LayerLayout
from ._rounds import LayerKernel, LayerRounds, obstacle
from ._variants import Variant, kernel_libraries

__all__ = [
    "LAYOUT_VERSION",
    "LayerKernel",
    "LayerLayout",
    "LayerRounds",
    "Variant",
    "kernel_libraries",
    "obstacle",
]
