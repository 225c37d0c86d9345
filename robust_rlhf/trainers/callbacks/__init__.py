"""What watches a training: memorization, shortcuts and drift."""
