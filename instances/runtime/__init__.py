"""Compiling and launching kernels, and all that depends on Triton's release or CUDA's driver."""
