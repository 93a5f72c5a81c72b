"""Scoring explanations with metrics, without Lightning."""
