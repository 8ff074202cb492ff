"""Compares back ends with the reference. `ehat check` and the test suite both use it."""
