"""Whatever combines methods or trains several models."""
