"""Ways to explain a batch, behind one protocol."""
