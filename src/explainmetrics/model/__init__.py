"""The bound model: calling it, reading what it does, and taking its gradients."""
