"""The Trainer, its engine and their collaborators."""
