"""The callbacks inside real frameworks, each compared with plain torch. Run it with `tox -e frameworks`."""
