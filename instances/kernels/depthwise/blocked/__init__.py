"""Depthwise convolutions of any rank, filter and dilation, without the matrix units."""
