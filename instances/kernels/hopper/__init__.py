"""One warp-specialised kernel for Hopper. `wavelet` and `fitted` are presets of its policies."""
