"""The one-sided all-to-all, for code that builds backends on it."""

from ._cft_setup import may_have_cft, start_cft
from ._exchange import CombinePlan, DispatchPlan, Exchange, usable_sms
from ._kernels import Geometry
from ._layout import LAYOUT_VERSION, WorkspaceLayout
from ._masks import check_same_mask, mask_bits, mask_tensor
from ._protocols._options import Options
from ._protocols.sentinel import sentinel_limit
from ._routed.by_expert import ByExpertExchange
from ._routed.by_expert_shapes import ExpertRoutes, ExpertRows
from ._routed.compact import CompactExchange
from ._routed.compact_routes import CompactRoutes, CompactRows, PickCounts, Room
from ._routed.memory import ROUTED_LAYOUT_VERSION
from ._shapes import CombineShape, DispatchShape, LowPrecision, can_quantize, check_low_precision

__all__ = [
    "LAYOUT_VERSION",
    "ROUTED_LAYOUT_VERSION",
    "ByExpertExchange",
    "CombinePlan",
    "CombineShape",
    "CompactExchange",
    "CompactRoutes",
    "CompactRows",
    "DispatchPlan",
    "DispatchShape",
    "Exchange",
    "ExpertRoutes",
    "ExpertRows",
    "Geometry",
    "LowPrecision",
    "Options",
    "PickCounts",
    "Room",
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
