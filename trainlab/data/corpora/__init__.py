"""Recordings as a corpus lists them: manifests, clips, mixing and augmentation."""
