"""Atomic and versioned files, output folders, earlier releases' work, and the user's code."""
