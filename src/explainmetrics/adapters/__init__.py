"""Adapters: ready-made ``forward`` functions for raw texts, and for outputs with a score per position."""
