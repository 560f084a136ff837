"""WebDataset shards, local and remote: reading, indexing and writing them."""
