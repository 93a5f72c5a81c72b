"""Batches and what they hold: inputs, labels, texts, DataFrames, regions and attribution maps."""
