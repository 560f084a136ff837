"""What a step minimises: losses by sample, and the results of a step function."""
