"""Several devices: local GPUs, or a Ray cluster."""
