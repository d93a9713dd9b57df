"""The one-sided all-to-all, for code that builds backends on it."""

from ._cft_setup import may_have_cft, start_cft
from ._exchange import CombinePlan, DispatchPlan, Exchange, usable_sms
from ._kernels import Geometry
from ._layout import LAYOUT_VERSION, WorkspaceLayout
from ._masks import check_same_mask, mask_bits, mask_tensor
from ._protocols._options import Options
from ._protocols.sentinel import sentinel_limit
from ._shapes import CombineShape, DispatchShape, LowPrecision, can_quantize, check_low_precision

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
    "can_quantize",
    "check_low_precision",
    "check_same_mask",
    "mask_bits",
    "mask_tensor",
    "may_have_cft",
    "sentinel_limit",
    "start_cft",
    "usable_sms",
]
