"""Fitting CAVs, the significance test, and the study that joins them."""
