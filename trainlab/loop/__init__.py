"""The training step, its state, plugins and validation."""
