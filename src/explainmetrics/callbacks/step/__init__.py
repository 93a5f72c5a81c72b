"""Following the validation step: watching what it calls, and reading each batch as that call."""
