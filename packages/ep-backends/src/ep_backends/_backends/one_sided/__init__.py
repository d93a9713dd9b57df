"""The one-sided and Cake backends."""
