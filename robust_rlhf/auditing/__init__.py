"""Measuring what a reward relies on, and how a repair changed that."""
