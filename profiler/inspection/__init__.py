"""`ckprof inspect`: the kernels of one launch, and what limits each."""
