"""The run folder: its history, checkpoints and options."""
