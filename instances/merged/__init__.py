"""Several small groups in one block-diagonal matrix tile, in portable Triton."""
