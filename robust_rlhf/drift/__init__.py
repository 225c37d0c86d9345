"""Measuring how a policy moved from its start."""
