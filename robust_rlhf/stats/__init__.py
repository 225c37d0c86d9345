"""Intervals and corrections."""
