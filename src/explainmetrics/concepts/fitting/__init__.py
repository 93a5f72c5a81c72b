"""Fitting CAVs to activations."""
