"""Backward passes through dispatch and combine."""
