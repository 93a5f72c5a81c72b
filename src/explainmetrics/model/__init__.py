"""The bound model: calling it, inspecting how it treats a batch, and taking its gradients."""
