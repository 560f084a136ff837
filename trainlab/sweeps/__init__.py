"""Training one run for each set of options."""
