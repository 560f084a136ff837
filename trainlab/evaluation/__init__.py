"""Validation and tests, and waiting for data that has gone away."""
