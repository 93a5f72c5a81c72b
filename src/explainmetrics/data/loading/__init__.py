"""Turning datasets and DataLoaders into batches, and tracking each sample's index."""
