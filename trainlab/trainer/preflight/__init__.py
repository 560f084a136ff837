"""The checks that come before training."""
