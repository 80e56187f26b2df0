"""Implicit GEMM in portable Triton. `gemm`, `gemm_large` and `merged_groups` are presets of one
kernel for each direction. `gemm_packed` and `gemm_dual` read their activations as views."""
