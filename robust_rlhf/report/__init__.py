"""Results to pages and terminal tables."""
