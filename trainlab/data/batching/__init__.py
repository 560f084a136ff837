"""What a batch is made of: its containers, its rows, its padding and the model's inputs."""
