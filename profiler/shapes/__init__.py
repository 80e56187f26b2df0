"""Reading lists of convolutions."""
