"""Portable implicit GEMM in Triton: every warp both loads and multiplies."""
