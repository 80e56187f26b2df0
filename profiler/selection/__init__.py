"""Which instances compete on a problem, and the code that they come from."""
