"""Convolutions that use no matrix units, in portable Triton."""
