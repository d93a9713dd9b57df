"""The backends: one front, and how each moves rows."""
