"""The recipe that classifies sounds or images."""
