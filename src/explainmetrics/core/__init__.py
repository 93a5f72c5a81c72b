"""What every other package shares: types, checks, batches, maps, exact sums and the runtime."""
