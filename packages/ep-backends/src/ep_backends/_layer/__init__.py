"""A whole MoE layer: exchange, experts, and the slots that hold their weights."""
