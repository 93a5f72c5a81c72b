"""Changing a batch's features, noise, weights or class, and running the model or the explainer again."""
