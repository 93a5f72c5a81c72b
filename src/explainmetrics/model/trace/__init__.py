"""The graph of one pass's operations, and what it says about axes, masks and endings. Nothing here runs a model."""
