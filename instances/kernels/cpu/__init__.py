"""Instances for a machine with no GPU, made of torch's matrix and element-wise primitives."""
