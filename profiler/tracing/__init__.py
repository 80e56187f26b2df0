"""What `trace` is made of: watching a model's convolutions, and undoing what its run changed."""
