"""Removing a bias from a trained reward model."""
