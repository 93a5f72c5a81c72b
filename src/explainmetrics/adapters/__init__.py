"""Ready-made choices for ``forward``: raw texts, and outputs that have positions."""
