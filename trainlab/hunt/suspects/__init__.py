"""Ranking the samples that may be at fault."""
