"""The preset `wavelet`: tiles in powers of two, in every direction, layout and matrix type."""
