"""The built-in recipes, which use only public names."""
