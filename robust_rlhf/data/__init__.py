"""Pairs in any common layout to TRL's, with checks and splits."""
