"""WAVELET for Hopper, in Gluon: load waves feed math waves through a shared-memory ring."""
