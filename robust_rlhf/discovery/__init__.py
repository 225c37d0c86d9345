"""Finding shortcuts that no list names: correlation proposes them, and editing held-out answers decides."""
