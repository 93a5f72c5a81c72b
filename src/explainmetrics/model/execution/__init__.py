"""Making one pass through a model, and leaving the model and the process as they were."""
