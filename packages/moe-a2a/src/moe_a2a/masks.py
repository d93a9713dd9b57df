"""Names of 0.1.0. New code imports `moe_a2a.one_sided`."""

from .one_sided._masks import check_same_mask, mask_bits, mask_tensor

__all__ = ["check_same_mask", "mask_bits", "mask_tensor"]
