"""The one-sided all-to-all, for code that builds backends on it."""

from ._exchange import CombinePlan, DispatchPlan, Exchange, usable_sms
from ._kernels import Geometry
from ._layout import LAYOUT_VERSION, WorkspaceLayout
from ._masks import check_same_mask, mask_bits, mask_tensor
from ._protocols import Options, sentinel_limit
from ._shapes import CombineShape, DispatchShape, LowPrecision, check_low_precision

__all__ = [
    "LAYOUT_VERSION",
    "CombinePlan",
    "CombineShape",
    "DispatchPlan",
    "DispatchShape",
    "Exchange",
    "Geometry",
    "LowPrecision",
    "Options",
    "WorkspaceLayout",
    "check_low_precision",
    "check_same_mask",
    "mask_bits",
    "mask_tensor",
    "sentinel_limit",
    "usable_sms",
]
