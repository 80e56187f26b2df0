"""The preset `wavelet_fitted`: tiles in multiples of 8, halos, teams and merged groups."""
