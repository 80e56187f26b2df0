"""Depthwise convolutions with the filter in registers, in portable Triton."""
