"""The commands of the trainlab program."""
