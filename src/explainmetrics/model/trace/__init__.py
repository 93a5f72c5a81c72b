"""The graph of a forward pass, and the axes, padding masks and final activation read from it. No model runs here."""
