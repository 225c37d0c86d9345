"""Conversations, the parts of a response, words, and column names."""
