"""Choosing an explainer, the explainers that run experiments, and explaining a batch again."""
