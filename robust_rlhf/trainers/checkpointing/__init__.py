"""Whole checkpoints, and resuming only the same training from them."""
