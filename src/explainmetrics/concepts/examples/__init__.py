"""Reading concept examples, and turning them into activations."""
