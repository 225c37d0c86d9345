"""What a model did with each pair over training."""
