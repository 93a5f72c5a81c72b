"""Architectures that the tests do not have, against plain torch. `tox -e sweep` runs it."""
