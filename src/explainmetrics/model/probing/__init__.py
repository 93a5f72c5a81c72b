"""Learning what a model does with a kind of batch."""
