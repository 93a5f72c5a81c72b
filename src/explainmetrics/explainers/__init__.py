"""The attribution methods, which all implement the ``Explainer`` interface."""
