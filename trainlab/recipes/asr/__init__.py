"""The recipe that fine-tunes a speech recogniser."""
