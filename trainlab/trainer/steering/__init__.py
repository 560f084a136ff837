"""Training in the background, and the commands that steer it."""
