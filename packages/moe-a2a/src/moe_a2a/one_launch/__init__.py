"""A whole MoE layer in one kernel, for Hopper and block-FP8 weights."""

from ._abi import ONE_LAUNCH
from ._layout import LAYOUT_VERSION, LayerLayout
from ._rounds import LayerKernel, LayerRounds, obstacle

__all__ = ["LAYOUT_VERSION", "ONE_LAUNCH", "LayerKernel", "LayerLayout", "LayerRounds", "obstacle"]
