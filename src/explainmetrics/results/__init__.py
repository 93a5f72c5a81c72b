"""What `evaluate` returns: per-sample records, their statistics, slices, comparisons, files and pages."""
