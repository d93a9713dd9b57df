"""Names of 0.1.0. New code imports `moe_a2a.one_sided`."""

from .one_sided._cuda import logger
from .one_sided._exchange import CombinePlan, DispatchPlan, Exchange, usable_sms
from .one_sided._masks import rank_bits

__all__ = ["CombinePlan", "DispatchPlan", "Exchange", "logger", "rank_bits", "usable_sms"]
