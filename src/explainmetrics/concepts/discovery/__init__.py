"""Unsupervised concept discovery, and maps of where a concept appears in an input."""
