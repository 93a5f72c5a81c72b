"""The metric classes: state, sync and plots around the functions."""
