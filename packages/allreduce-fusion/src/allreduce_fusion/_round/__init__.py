"""What a round is: a source, a plan and an epilogue, in torch and as kernel arguments."""
