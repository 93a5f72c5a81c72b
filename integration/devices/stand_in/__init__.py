"""A stand-in accelerator, for testing device code without one. It shows nothing about a GPU's speed or rounding.

Importing its modules registers a torch backend for the life of the process, so they need a process of their own.
"""
