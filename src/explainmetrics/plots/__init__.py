"""Figures, LaTeX tables and HTML pages. These modules take plain arrays, and import matplotlib lazily."""
