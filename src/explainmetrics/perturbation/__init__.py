"""Perturbing a batch's inputs or a model's weights, and running the model again."""
