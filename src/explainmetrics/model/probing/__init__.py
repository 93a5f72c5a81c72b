"""Probing a model: finding out how it treats batches of one structure."""
