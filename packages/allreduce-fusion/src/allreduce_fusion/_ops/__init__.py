"""The public operations: their arguments, checks and compiled forms."""
