"""Depthwise convolutions with large filters, on the matrix units."""
