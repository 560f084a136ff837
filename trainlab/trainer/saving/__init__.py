"""Checkpoints: starting from them, writing them, and checking a resume against them."""
