"""Edits of a completion, and the one way to score what they do to a reward."""
