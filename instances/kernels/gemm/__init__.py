"""Implicit GEMM in portable Triton. `gemm`, `gemm_large` and `merged_groups` are its presets."""
