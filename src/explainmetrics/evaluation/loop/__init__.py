"""The loop over batches that `evaluate`, `run_tcav` and the callbacks share."""
