"""Finding concepts that nobody listed, and showing where concepts lie."""
