"""What every other package shares: types, argument checks, exact sums, random numbers, files and the runtime."""
