"""The values that every other folder shares, and the means to write them as text."""
