"""What a recipe is, and how one is found by its name."""
