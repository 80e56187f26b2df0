"""The backend of `torch.compile`: winners in the graphs that Inductor then compiles."""
