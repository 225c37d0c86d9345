"""Measuring what a reward model relies on."""
