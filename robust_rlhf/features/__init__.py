"""Text to surface features, and perturbations of text."""
