"""The backends: what all have in common, and how each moves rows."""
