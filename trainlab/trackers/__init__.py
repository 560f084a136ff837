"""Sending a run to W&B, TensorBoard or Comet."""
