"""The recipe that reads text in images."""
