"""Exporting and saving trained models."""
