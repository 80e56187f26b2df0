"""The kernel families. Each has its knobs and rules in `algorithm`, and its entry in `calls`."""
