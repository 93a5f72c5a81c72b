"""Running one forward or backward pass, and restoring the model and the global state afterwards."""
