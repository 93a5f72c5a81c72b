"""Model access: calling a model, tapping its layers, and taking gradients in any grad mode."""
