"""The recipe for speech denoising, and the use of its models."""
