"""WAVELET with tiles of any multiple of 16, fitted to the sizes and to the device."""
