"""The recipe for a spectral mesh autoencoder."""
