"""The Python interface: trace a model, profile its convolutions, and call the winners."""
